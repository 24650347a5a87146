"""Replaces each run of nodes that one launch can do with a `Fused` node."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jpulse._convert.graph.nodes import Graph, History, Node, Read, Source, Timing, Type, Wire
from jpulse._convert.graph.ops import Framewise, Fused, Pick
from jpulse._convert.graph.timing import back, delay_of, lead
from jpulse._convert.graph.windows import Convolution1D
from jpulse._convert.passes.regions import Run, Window
from jpulse._convert.passes.rows import is_row, on_rows, width_of
from jpulse._convert.passes.runs import find_runs
from jpulse.pallas.fused import region as limits

Readers = Mapping[Wire, list[Node]]

_MOST_NODES = 128


def fuse(graph: Graph, *, filters: bool, is_link: Callable[[Node], bool] = lambda node: False) -> Graph:
    """With `filters`, a run may take in a depthwise convolution. It then serves only steps of one pulse.

    A run that XLA would do as well is left alone, unless a node beside it `is_link` of a chain.
    """
    readers = graph.readers()
    candidates = [node for node in graph.nodes if isinstance(node.op, Framewise) and is_plain(node)]
    forms = {node: form for node in candidates if (form := on_rows(node))}
    fitting = {*forms, *(node for node in graph.nodes if filters and _is_depthwise(node, readers))}
    traced: dict[Any, list[Any]] = collections.defaultdict(list)
    work: list[Any] = []
    for nodes in find_runs(graph.nodes, fitting, _MOST_NODES):
        beside = (x for node in nodes for x in (*(x.node for x in node.signals), *readers[node.wires[0]]))
        is_linked = nodes[0] in forms and any(map(is_link, beside))
        run = (
            Run(nodes, {x: forms[x] for x in nodes if x in forms}, readers)
            if len(nodes) > 1 or is_linked
            else None
        )
        if run and run.outputs:
            key, alike = run.key(), traced[len(nodes)]
            if not (found := next((region for other, region in alike if other == key), None)):
                alike.append((key, found := run.region()))
            if found[0].is_storable and ((pays := run.pays(*found)) or is_linked):
                work.append((run, *found, pays))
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
        run, region, places, pays = item
        fused = _fused(run, region, places, pays, new)
        for wire, place in zip(run.outputs, places):
            new[wire] = picked(wire, Wire(fused, place), histories(wire.node).get(wire.output))
    return graph.rewired(new)


def picked(wire: Wire, result: Wire, history: History | None) -> Wire:
    """The `Pick` of a result that stands for a wire."""
    changes = {"timing": Timing(wire.node.timing.delay), "histories": {0: history} if history else {}}
    return Wire(wire.node.but(op=Pick(), inputs=(result,), types=(wire.type,), **changes))


def _fused(
    run: Run, region: limits.Region, places: Sequence[int], pays: bool, new: Mapping[Wire, Wire]
) -> Node:
    source = run.filter and run.filter.inputs[0]
    op = Fused(region, tuple(run.masks), source.node.histories[source.output].name if source else None, pays)
    types = {place: wire.type for wire, place in zip(run.outputs, places)}
    return fused_node(op, run.nodes[0], run.rows, run.shared, tuple(types.values()), new)


def fused_node(
    op: Fused,
    first: Node,
    rows: Sequence[Window],
    shared: Sequence[Wire],
    types: tuple[Type, ...],
    new: Mapping[Wire, Wire],
) -> Node:
    """The node that stands for a run from `first` on, with the `new` wires for what that reads."""
    inputs = tuple(new[wire] for wire in (*(wire for wire, _ in rows), *shared))
    reads = tuple(Read(place, start, first.pulse) for place, (_, start) in enumerate(rows))
    return Node(op, inputs, types, {}, first.site, first.pulse, timing=Timing(reads=reads))


def is_plain(node: Node) -> bool:
    """Whether a signal's chunks are right from the first step, and its fixed inputs common to all lanes."""
    is_simple = not (node.generated or node.timing.ready or node.timing.state or lead(node))
    return is_simple and node.source == Source.WEIGHTS


def _is_depthwise(node: Node, readers: Readers) -> bool:
    """Whether it filters each channel by itself, from a short history that nothing else reads."""
    if not isinstance(op := node.op, Convolution1D) or not is_plain(node):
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
        and is_plain(x.node)
        and history.windows == {(read.frames - node.pulse, read.frames)}
        and not delay_of(x, "xla").is_ring(x.type.of(node.pulse))
        and all(_reads_only_chunk(reader, x) for reader in readers[x] if reader is not node)
    )


def _reads_only_chunk(reader: Node, wire: Wire) -> bool:
    reads = [read for read in reader.timing.reads if reader.inputs[read.input] == wire]
    return not reader.timing.is_view and all(back(reader, read) <= 0 for read in reads)
