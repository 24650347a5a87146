"""Joins the graphs of two families of traces into one.

JAX and users alike leave out a pad or a crop that would change nothing, so the graphs may differ in those.
"""

import functools
from collections.abc import Callable, Sequence

from jpulse._convert.graph import Node, Wire
from jpulse._convert.nodes.edges import Resize
from jpulse._convert.refusal import Refusal, varies
from jpulse._convert.tracing import branches

Pair = tuple[Node, Node]
Absent = Callable[[Wire], Node]


def merge(ours: Sequence[Wire], theirs: Sequence[Wire]) -> list[Wire]:
    """The outputs of a graph that is each of the two at its own lengths."""

    @functools.cache
    def absent(wire: Wire) -> Node:
        """A resize that changes nothing, to stand where only the other graph has one."""
        if not wire.node.is_signal or wire.node.generated:
            raise _mismatch(wire.node)
        return Node(Resize(), [wire], [wire.type], wire.node.sizes, None)

    merged: dict[Pair, Node] = {}
    roots = [_pair(a, b, absent) for a, b in zip(ours, theirs)]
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
        sizes = dict(sorted((a.sizes | b.sizes).items())) if model.is_signal else None
        wires = [Wire(merged[needed], output) for needed, output in inputs]
        merged[pair] = Node(model.op, wires, model.types, sizes, model.site)
    return [Wire(merged[pair], output) for pair, output in roots]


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
    return 1 + _depth(node.inputs[0].node) if _is_optional(node) else 0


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
    refusal = branches(node.site)
    refusal.provisional = True
    return refusal
