"""Stops XLA from fusing a long chain of shifts into every link of it, which takes minutes to compile."""

import dataclasses

from jpulse import _tuning
from jpulse._convert.graph.nodes import Graph, Node, Wire
from jpulse._convert.graph.ops import Product, Recurrence
from jpulse._convert.graph.timing import back
from jpulse._convert.graph.windows import Convolution1D, Window


def place_barriers(graph: Graph) -> Graph:
    """Marks the first node after every few reads of a history that joins the past with the present."""
    depths: dict[Node, int] = {}

    def placed(node: Node, inputs: tuple[Wire, ...]) -> Node:
        depth = max((depths.get(wire.node, 0) for wire in inputs), default=0)
        depth += any(back(node, read) > 0 for read in node.timing.reads)
        joins = node.fed and (len(node.signals) > 1 or isinstance(node.op, Window))
        is_barrier = joins and depth >= _tuning.MOST_FUSED_SHIFTS
        is_stored = (
            is_barrier or isinstance(node.op, Product | Recurrence) or node.timing.ring or _is_dense(node)
        )
        node = node.but(inputs=inputs, timing=dataclasses.replace(node.timing, is_barrier=is_barrier))
        depths[node] = 0 if is_stored else depth
        return node

    return graph.rewrite(placed)


def _is_dense(node: Node) -> bool:
    return isinstance(node.op, Convolution1D) and node.inputs[1].type.shape[1] > 1
