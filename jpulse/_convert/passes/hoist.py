"""Moves the work that depends on the shared arguments alone out of the step, and into `prepare`."""

import dataclasses
import math

import jax

from jpulse._convert.graph.nodes import Graph, Node, Source, Wire
from jpulse._convert.graph.ops import Apply, Argument, Constant, Weight

_MOST_INLINE_VALUES = 2**12


def hoist(graph: Graph) -> Graph:
    """The graph with a `Weight` for each value that `prepare` gives, and their graph as its `weights`."""
    hoisted: set[Node] = set()
    worth_keeping: set[Node] = set()
    for node in graph.nodes:
        if not node.is_signal and node.source == Source.WEIGHTS and all(x in hoisted for x, _ in node.inputs):
            hoisted.add(node)
            if (
                isinstance(node.op, Argument)
                or _is_costly(node)
                or any(x in worth_keeping for x, _ in node.inputs)
            ):
                worth_keeping.add(node)
    # Small constants and broadcasts are better left to the step, where XLA folds or fuses them.
    needed = {wire for node in graph.nodes if node not in hoisted for wire in node.inputs}
    for node in reversed(graph.nodes):
        if (
            node in hoisted
            and not needed.isdisjoint(node.wires)
            and (node not in worth_keeping or _only_grows(node))
        ):
            hoisted.remove(node)
            needed.update(node.inputs)
    kept = [wire for node in graph.nodes if node in hoisted for wire in node.wires if wire in needed]
    numbers = {wire: number for number, wire in enumerate(kept)}

    def replaced(node: Node, inputs: tuple[Wire, ...]) -> Node | list[Wire]:
        if node not in hoisted:
            return node.but(inputs=inputs)
        return [Wire(Node(Weight(numbers[x]), (), (x.type,))) if x in numbers else x for x in node.wires]

    return dataclasses.replace(graph, weights=Graph(tuple(kept))).rewrite(replaced)


def _is_costly(node: Node) -> bool:
    """A traced constant is passed in too, so that a step closes over nothing that has a derivative."""
    if not isinstance(node.op, Constant):
        return False
    return math.prod(node.types[0].shape) > _MOST_INLINE_VALUES or isinstance(
        node.op.contents.array, jax.core.Tracer
    )


def _only_grows(node: Node) -> bool:
    """Whether a node merely spreads its input out, so that keeping it would make a step read more."""
    if not isinstance(node.op, Apply):
        return False
    name, (kind, *_), given = node.op.operation.name, node.types, [wire.type for wire in node.inputs]
    widens = name == "convert_element_type" and kind.dtype.itemsize > given[0].dtype.itemsize
    return widens or (name == "broadcast_in_dim" and math.prod(kind.shape) > math.prod(given[0].shape))
