"""Joins the graphs of two families of traces into one.

JAX and users alike leave out a pad or a crop that would change nothing, so the graphs may differ in those.
"""

import functools
from collections.abc import Callable

from jpulse._convert.graph.nodes import Graph, Node, Wire
from jpulse._convert.graph.ops import Resize
from jpulse._convert.refusal import Refusal, branches, varies

Pair = tuple[Node, Node]
Absent = Callable[[Wire], Node]


def merge(ours: Graph, theirs: Graph) -> Graph:
    """A graph that is each of the two at its own lengths."""
    return _merged(ours, theirs)[0]


def confirm(measured: Graph, other: Graph) -> None:
    """Refuses unless a measured graph already is the other, with its lengths, at the other's traces."""
    for (ours, theirs), node in _merged(measured, other)[1].items():
        if node.op != ours.op and ours.site is not None:
            raise _mismatch(theirs)
        sizes = theirs.sizes.items() if ours.length and not ours.length.endless and theirs.sizes else ()
        if any(size != ours.length(length) for length, size in sizes):  # type: ignore[misc]
            raise varies("the length of its result, in a way that shorter signals do not show,", theirs.site)


def _merged(ours: Graph, theirs: Graph) -> tuple[Graph, dict[Pair, Node]]:
    @functools.cache
    def absent(wire: Wire) -> Node:
        """A resize that changes nothing, to stand where only the other graph has one."""
        if not wire.node.is_signal or wire.node.generated:
            raise _mismatch(wire.node)
        return Node(Resize(), (wire,), (wire.type,), wire.node.sizes, length=wire.node.length)

    if len(ours.checks) != len(theirs.checks):
        raise branches(provisional=True)
    merged: dict[Pair, Node] = {}
    # Stored snapshots number a stream's state in the order in which this walk makes the nodes.
    roots = [_pair(a, b, absent) for a, b in zip(ours.checks + ours.outputs, theirs.checks + theirs.outputs)]
    pending = [pair for pair, _ in roots]
    while pending:
        a, b = pair = pending[-1]
        if pair in merged:
            pending.pop()
            continue
        model, inputs = _match(a, b, absent)
        if missing := [needed for needed, _ in inputs if needed not in merged]:
            pending += missing
            continue
        sizes = None if a.sizes is None or b.sizes is None else dict(sorted({**a.sizes, **b.sizes}.items()))
        wires = tuple(Wire(merged[needed], output) for needed, output in inputs)
        merged[pair] = Node(model.op, wires, model.types, sizes, model.site)
    ends = tuple(Wire(merged[pair], output) for pair, output in roots)
    return Graph(ends[len(ours.checks) :], ends[: len(ours.checks)]), merged


def _pair(a: Wire, b: Wire, absent: Absent) -> tuple[Pair, int]:
    """The nodes to merge, and which result of the merged one is meant."""
    if _is_optional(a.node) != _is_optional(b.node):
        return ((a.node, absent(b)) if _is_optional(a.node) else (absent(a), b.node)), 0
    if a.output != b.output:
        raise _mismatch(a.node)
    return (a.node, b.node), a.output


def _is_optional(node: Node) -> bool:
    return isinstance(node.op, Resize) and not node.op.given and not node.inputs[0].node.generated


def _depth(node: Node) -> int:
    depth = 0
    while _is_optional(node):
        node, depth = node.inputs[0].node, depth + 1
    return depth


def _match(a: Node, b: Node, absent: Absent) -> tuple[Node, list[tuple[Pair, int]]]:
    """The node that stands for both, and what its inputs are merged from."""
    if a.is_signal != b.is_signal or a.types != b.types:
        raise varies("the shape of its result", a.site or b.site) if a.op == b.op else _mismatch(a)
    if _is_optional(a) and _is_optional(b):
        model = _covering(a, b)
        elsewhere = a.site and b.site and _depth(a) != _depth(b) and a.site.frames() != b.site.frames()
        if model is not None and not elsewhere:
            return model, [_pair(a.inputs[0], b.inputs[0], absent)]
        if _depth(a) >= _depth(b):
            return a, [_pair(a.inputs[0], Wire(b), absent)]
        return b, [_pair(Wire(a), b.inputs[0], absent)]
    if a.op != b.op or len(a.inputs) != len(b.inputs):
        raise _mismatch(a)
    return a, [_pair(x, y, absent) for x, y in zip(a.inputs, b.inputs)]


def _covering(a: Node, b: Node) -> Node | None:
    """The one of two resizes whose padding serves for the other's as well."""
    for wide, narrow in ((a, b), (b, a)):
        x, y = wide.op, narrow.op
        assert isinstance(x, Resize) and isinstance(y, Resize)
        if x == y or y == Resize() or (y.repeats and x.repeats[: len(y.repeats)] == y.repeats):
            return wide
    return None


def _mismatch(node: Node) -> Refusal:
    return branches(node.site, provisional=True)
