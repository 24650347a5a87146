"""Replaces each run of nodes that one launch can do with a `Fused` node."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from jpulse._convert.graph.nodes import Graph, Node, Read, Source, Timing, Wire
from jpulse._convert.graph.ops import Framewise, Fused, Pick
from jpulse._convert.graph.timing import back, delay_of, lead
from jpulse._convert.graph.windows import Convolution1D
from jpulse._convert.passes.regions import Run
from jpulse._convert.passes.rows import is_row, on_rows, width_of
from jpulse.pallas.fused import region as limits

Readers = Mapping[Wire, list[Node]]

_MOST_NODES = 128


def fuse(graph: Graph, *, filters: bool) -> Graph:
    """With `filters`, a run may take in a depthwise convolution. It then serves only steps of one pulse."""
    readers = graph.readers()
    candidates = [node for node in graph.nodes if isinstance(node.op, Framewise) and _is_plain(node)]
    forms = {node: form for node in candidates if (form := on_rows(node))}
    fitting = {*forms, *(node for node in graph.nodes if filters and _is_depthwise(node, readers))}
    traced: dict[Any, list[Any]] = collections.defaultdict(list)
    work: list[Any] = []
    for nodes in _runs(graph.nodes, fitting):
        run = Run(nodes, {x: forms[x] for x in nodes if x in forms}, readers) if len(nodes) > 1 else None
        if run and run.outputs:
            key, alike = run.key(), traced[len(nodes)]
            if not (found := next((region for other, region in alike if other == key), None)):
                alike.append((key, found := run.region()))
            if run.pays(*found):
                work.append((run, *found))
                continue
        work += nodes
    taken_over = {item[0].filter.inputs[0] for item in work if isinstance(item, tuple) and item[0].filter}
    histories = lambda node: {i: x for i, x in node.histories.items() if Wire(node, i) not in taken_over}

    new: dict[Wire, Wire] = {}
    for item in work:
        if isinstance(item, Node):
            node = item.but(inputs=tuple(new[wire] for wire in item.inputs), histories=histories(item))
            new.update(zip(item.wires, node.wires))
            continue
        run, region, places = item
        fused = _fused(run, region, places, new)
        for wire, place in zip(run.outputs, places):
            node, own = wire.node, histories(wire.node).get(wire.output)
            changes = {"timing": Timing(node.timing.delay), "histories": {0: own} if own else {}}
            new[wire] = Wire(node.but(op=Pick(), inputs=(Wire(fused, place),), types=(wire.type,), **changes))
    return graph.rewired(new)


def _fused(run: Run, region: limits.Region, places: Sequence[int], new: Mapping[Wire, Wire]) -> Node:
    first, source = run.nodes[0], run.filter and run.filter.inputs[0]
    op = Fused(region, tuple(run.masks), source.node.histories[source.output].name if source else None)
    inputs = tuple(new[wire] for wire in (*(wire for wire, _ in run.rows), *run.shared))
    types = {place: wire.type for wire, place in zip(run.outputs, places)}
    reads = tuple(Read(place, start, first.pulse) for place, (_, start) in enumerate(run.rows))
    return Node(op, inputs, tuple(types.values()), {}, first.site, first.pulse, timing=Timing(reads=reads))


def _runs(nodes: Sequence[Node], fitting: set[Node]) -> list[list[Node]]:
    """Groups of nodes, inputs first.

    A node's stage rises with every edge that cannot be fused, so no path leaves a group and comes back to it.
    """
    stages: dict[Node, int] = collections.defaultdict(int)
    groups: dict[Node, list[Node]] = {}
    alone: list[list[Node]] = []
    for node in nodes:
        fits = node in fitting
        direct = {x for x in _direct_inputs(node) if x in groups} if fits else set()
        after = lambda x, direct=direct: stages[x] + (x in groups and x not in direct)
        stages[node] = max((after(wire.node) for wire in node.inputs), default=0)
        stages[node] += not fits and bool(node.signals)
        if not fits:
            alone.append([node])
            continue
        joined = [*{member for x in direct if stages[x] == stages[node] for member in groups[x]}, node]
        if len(joined) > _MOST_NODES or sum(isinstance(x.op, Convolution1D) for x in joined) > 1:
            stages[node], joined = stages[node] + 1, [node]
        groups.update(dict.fromkeys(joined, sorted(joined, key=lambda x: x.order)))
    runs = [*alone, *(group for node, group in groups.items() if node is group[0])]
    return sorted(runs, key=lambda run: (stages[run[0]], run[0] in groups, run[0].order))


def _is_plain(node: Node) -> bool:
    """Whether a signal's chunks are right from the first step, and its fixed inputs common to all lanes."""
    is_simple = not (node.generated or node.timing.ready or node.timing.state or lead(node))
    return is_simple and node.source == Source.WEIGHTS


def _is_depthwise(node: Node, readers: Readers) -> bool:
    """Whether it filters each channel by itself, from a short history that nothing else reads."""
    if not isinstance(op := node.op, Convolution1D) or not _is_plain(node):
        return False
    (x, taps), (read, *more), (kind,) = node.inputs, node.timing.reads, node.types
    history = x.node.histories.get(x.output)
    return (
        history is not None
        and not more
        and x.type == kind
        and is_row(kind)
        and op.groups == width_of(kind) > 1
        and op.stride == op.up == 1
        and node.pulse <= limits.LONGEST_PULSE
        and width_of(taps.type) <= limits.LARGEST_FILTER
        and _is_plain(x.node)
        and history.windows == {(read.frames - node.pulse, read.frames)}
        and not delay_of(x, "xla").is_ring(x.type.of(node.pulse))
        and all(_reads_only_chunk(reader, x) for reader in readers[x] if reader is not node)
    )


def _reads_only_chunk(reader: Node, wire: Wire) -> bool:
    reads = [read for read in reader.timing.reads if reader.inputs[read.input] == wire]
    return not reader.timing.is_view and all(back(reader, read) <= 0 for read in reads)


def _direct_inputs(node: Node) -> list[Node]:
    """Those of which a node that can be fused takes this step's chunk."""
    if isinstance(node.op, Convolution1D):
        return [node.inputs[0].node]
    sources = [(node.inputs[read.input].node, back(node, read)) for read in node.timing.reads]
    late = {x for x, frames in sources if frames}
    return [x for x, _ in sources if not x.generated and x not in late]
