"""Finds the runs of nodes that one launch can do, and the order of a step's work."""

import collections
from collections.abc import Sequence

from jpulse._convert.fusion import Fusion, Readers
from jpulse._convert.graph import Node, Source, Wire
from jpulse._convert.instructions import is_row, spell, width_of
from jpulse._convert.nodes.convolution import TapProducts
from jpulse._convert.nodes.framewise import Framewise
from jpulse._convert.plan import Plan
from jpulse.pallas import fused

_MOST_NODES = 128


def work_of(plan: Plan, prepared: set[Node]) -> list[Node | Fusion]:
    """What a step runs, in order. `prepared` nodes were computed with the weights."""
    running = [node for node in plan.nodes if node not in prepared]
    work: list[Node | Fusion] = list(running)
    if plan.implementation != "xla":
        readers: Readers = collections.defaultdict(list)
        for node in running:
            for wire in node.inputs:
                readers[wire].append(node)
        for read in plan.results:
            readers[read.wire].append(None)
        work = []
        for nodes in _runs(plan, running, readers):
            fusion = Fusion(plan, nodes, readers, prepared) if len(nodes) > 1 else None
            work += [fusion] if fusion and fusion.pays() else nodes
    idle = lambda node: node.generated or plan.schedules[node].same_chunks
    return [item for item in work if isinstance(item, Fusion) or not idle(item)]


def _runs(plan: Plan, nodes: Sequence[Node], readers: Readers) -> list[list[Node]]:
    """Groups of nodes, inputs first.

    A node's stage rises with every edge that cannot be fused, so no path leaves a group and comes back to it.
    """
    stages: dict[Node, int] = collections.defaultdict(int)
    groups: dict[Node, list[Node]] = {}
    alone: list[list[Node]] = []
    for node in nodes:
        fits = _is_depthwise(plan, node, readers) or _is_framewise(plan, node)
        direct = {wire.node for wire in _direct_inputs(plan, node)} & groups.keys() if fits else set()
        after = lambda x, direct=direct: stages[x] + (x in groups and x not in direct)
        stages[node] = max((after(wire.node) for wire in node.inputs), default=0)
        stages[node] += not fits and bool(node.signals)
        if not fits:
            alone.append([node])
            continue
        joined = [*{member for x in direct if stages[x] == stages[node] for member in groups[x]}, node]
        if len(joined) > _MOST_NODES or sum(isinstance(x.op, TapProducts) for x in joined) > 1:
            stages[node], joined = stages[node] + 1, [node]
        groups.update(dict.fromkeys(joined, sorted(joined, key=lambda x: x.order)))
    runs = [*alone, *(group for node, group in groups.items() if node is group[0])]
    return sorted(runs, key=lambda run: (stages[run[0]], run[0] in groups, run[0].order))


def _is_plain(plan: Plan, node: Node) -> bool:
    """Whether a signal's chunks are right from the first step, and its fixed inputs common to all lanes."""
    own = plan.schedules[node]
    return node.source == Source.WEIGHTS and not (
        node.generated or own.ready or own.state or plan.lead_of(node)
    )


def _is_framewise(plan: Plan, node: Node) -> bool:
    return isinstance(node.op, Framewise) and _is_plain(plan, node) and spell(node) is not None


def _is_depthwise(plan: Plan, node: Node, readers: Readers) -> bool:
    """Whether it filters each channel by itself, from a short history that nothing else reads."""
    if not isinstance(op := node.op, TapProducts) or not _is_plain(plan, node):
        return False
    (x, taps), (read, *more), (kind,) = node.inputs, plan.schedules[node].reads, node.types
    history, pulse = plan.histories.get(x), plan.pulse(node)
    return (
        history is not None
        and not more
        and x.type == kind
        and is_row(kind)
        and op.groups == width_of(kind) > 1
        and op.stride == op.up == 1
        and pulse <= fused.LONGEST_PULSE
        and width_of(taps.type) <= fused.LARGEST_FILTER
        and _is_plain(plan, x.node)
        and history.windows == {(read.frames - pulse, read.frames)}
        and not history.op.is_ring(history.chunk)
        and all(_reads_only_chunk(plan, reader, x) for reader in readers[x] if reader is not node)
    )


def _reads_only_chunk(plan: Plan, reader: Node | None, wire: Wire) -> bool:
    if reader is not None and plan.schedules[reader].same_chunks:
        return False
    reads = plan.results if reader is None else plan.schedules[reader].reads
    return all(plan.back(read) <= 0 for read in reads if read.wire == wire)


def _direct_inputs(plan: Plan, node: Node) -> list[Wire]:
    """Those of which a node that can be fused takes this step's chunk."""
    if isinstance(node.op, TapProducts):
        return [node.inputs[0]]
    reads = [read for read in plan.schedules[node].reads if not read.wire.node.generated]
    late = {read.wire.node for read in reads if plan.back(read)}
    return [read.wire for read in reads if read.wire.node not in late]
