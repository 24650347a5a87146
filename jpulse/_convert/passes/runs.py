"""Finds the groups of nodes that one launch could do."""

import collections
from collections.abc import Sequence

from jpulse._convert.graph.nodes import Node
from jpulse._convert.graph.ops import Fused, Pick
from jpulse._convert.graph.timing import back
from jpulse._convert.graph.windows import Convolution1D


def find_runs(nodes: Sequence[Node], fitting: set[Node], most: int) -> list[list[Node]]:
    """Groups of about `most` nodes at most, with one history at most, inputs first. Other nodes stand alone.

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
        if not isinstance(node.op, Pick) and (len(joined) > most or sum(map(_has_history, joined)) > 1):
            stages[node], joined = stages[node] + 1, [node]
        groups.update(dict.fromkeys(joined, sorted(joined, key=lambda x: x.order)))
    runs = [*alone, *(group for node, group in groups.items() if node is group[0])]
    return sorted(runs, key=lambda run: (stages[run[0]], run[0] in groups, run[0].order))


def _has_history(node: Node) -> bool:
    return isinstance(node.op, Convolution1D) or (isinstance(node.op, Fused) and bool(node.op.history))


def _direct_inputs(node: Node) -> list[Node]:
    """Those of which a node that can be fused takes this step's chunk."""
    if isinstance(node.op, Convolution1D | Pick):
        return [node.inputs[0].node]
    sources = [(node.inputs[read.input].node, back(node, read)) for read in node.timing.reads]
    late = {x for x, frames in sources if frames}
    return [x for x, _ in sources if not x.generated and x not in late]
