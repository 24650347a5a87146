"""Keeps time first between the convolutions of a model that has it last.

A convolution runs with time before channels. If the work after it does so too, XLA cancels the transposes.
"""

import dataclasses
import math

from jpulse._convert.graph.nodes import Graph, Node, Type
from jpulse._convert.graph.ops import Framewise, Input
from jpulse._convert.graph.primitives import ELEMENTWISE
from jpulse._convert.graph.timing import origin
from jpulse._convert.graph.windows import Convolution1D


def turn_time_first(graph: Graph) -> Graph:
    """Marks the nodes that are to be computed, or stored, with time first."""
    last = [node for node in graph.nodes if node.is_signal and node.fed and _has_time_last(node.types[0])]
    if not any(map(_follows_convolution, last)):
        return graph
    stored = {origin(result.node.inputs[0]).node for result in graph.outputs}
    transposes = [node.inputs[0].node for node in graph.nodes if isinstance(node.op, Convolution1D)]
    stored |= {wire.node for node in transposes for wire in node.signals}
    turned: dict[Node, Input | Framewise] = {}
    for node in last:
        if isinstance(node.op, Input):
            turned[node] = dataclasses.replace(node.op, time_first=True)
        elif _follows_convolution(node):
            turned[node] = dataclasses.replace(node.op, time_first=node in stored)
        elif any(x.node in turned for x in node.signals) and _takes_any_layout(node):
            turned[node] = dataclasses.replace(node.op, turned=True, time_first=node in stored)
    return graph.rewrite(lambda node, inputs: node.but(inputs=inputs, op=turned.get(node, node.op)))


def _has_time_last(kind: Type) -> bool:
    return kind.axis == len(kind.shape) - 1


def _follows_convolution(node: Node) -> bool:
    return isinstance(node.op, Framewise) and isinstance(node.signals[0].node.op, Convolution1D)


def _takes_any_layout(node: Node) -> bool:
    """Whether it is elementwise or only adds or drops axes of size 1, with time last throughout."""
    given = [wire.type for wire in node.signals]
    if not isinstance(node.op, Framewise) or len(node.types) > 1 or not all(map(_has_time_last, given)):
        return False
    name, same_size = node.op.operation.name, math.prod(node.types[0].shape) == math.prod(given[0].shape)
    return name in ELEMENTWISE or (name in ("squeeze", "broadcast_in_dim") and same_size)
