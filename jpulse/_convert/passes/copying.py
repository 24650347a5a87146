"""Makes a graph independent of the NumPy arrays that the function closes over."""

from jpulse._convert.graph.nodes import Graph, Node, Wire
from jpulse._convert.graph.ops import Constant


def copy_constants(graph: Graph) -> Graph:
    """Steps are traced later, and would otherwise see what the arrays' owner has written to them since."""

    def copied(node: Node, inputs: tuple[Wire, ...]) -> Node:
        is_constant = isinstance(node.op, Constant)
        return node.but(inputs=inputs, op=Constant(node.op.contents.copied()) if is_constant else node.op)

    return graph.rewrite(copied)
