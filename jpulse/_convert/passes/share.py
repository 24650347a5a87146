"""Computes once what the function computes several times, such as the norm before each of q, k and v."""

from typing import Any

from jpulse._convert.graph.nodes import Graph, Node, Wire
from jpulse._convert.graph.operations import Primitive
from jpulse._convert.graph.ops import Apply, Constant, Framewise
from jpulse._convert.graph.primitives import MIXED_AXES


def share_repeats(graph: Graph) -> Graph:
    """The graph without the nodes that do just what an earlier one does, and hold no state."""
    first: dict[Any, Node] = {}

    def shared(node: Node, inputs: tuple[Wire, ...]) -> Node:
        node = node.but(inputs=inputs)
        if node.histories or node.timing.name or not _is_pure(node):
            return node
        reads = tuple(read[:3] for read in node.timing.reads)
        timing = node.pulse, node.ends, node.timing.delay, node.timing.ready, reads
        return first.setdefault((node.op, inputs, node.types, timing), node)

    return graph.rewrite(shared)


def _is_pure(node: Node) -> bool:
    """Whether equal ops do the same. Bodies that are equal may still have other derivatives."""
    if isinstance(node.op, Apply | Framewise):
        operation = node.op.operation
        return isinstance(operation, Primitive) and operation.name in (*MIXED_AXES, "reshape")
    return isinstance(node.op, Constant) and not node.types[0].shape and _is_positive(node)


def _is_positive(constant: Node) -> bool:
    """Zeros compare equal whatever their sign."""
    return str(constant.op.contents.array)[0] != "-"
