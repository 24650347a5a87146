"""The part of a graph that depends on the shared arguments alone, which `prepare` does once."""

import functools
import math
import re
import zlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jpulse._convert.graph import Node, Source, Wire, upstream
from jpulse._convert.nodes.fixed import Apply, Argument, Constant


class Weights:
    """Attributes:
    nodes: those that `prepare` stands in for.
    kept: their results that a step needs.
    """

    def __init__(self, graph: Sequence[Node]) -> None:
        self.nodes: set[Node] = set()
        worth_keeping: set[Node] = set()
        for node in graph:
            is_shared = not node.is_signal and node.source == Source.WEIGHTS
            if is_shared and all(wire.node in self.nodes for wire in node.inputs):
                self.nodes.add(node)
                if (
                    isinstance(node.op, Argument)
                    or _is_costly(node)
                    or any(x in worth_keeping for x, _ in node.inputs)
                ):
                    worth_keeping.add(node)
        # Small constants and broadcasts are better left to the step, where XLA folds or fuses them.
        needed = {wire for node in graph if node not in self.nodes for wire in node.inputs}
        for node in reversed(graph):
            used = any(Wire(node, output) in needed for output in range(len(node.types)))
            if node in self.nodes and used and (node not in worth_keeping or _only_grows(node)):
                self.nodes.remove(node)
                needed.update(node.inputs)
        self.kept = sorted(
            (w for w in needed if w.node in self.nodes), key=lambda w: (w.node.order, w.output)
        )

    @functools.cached_property
    def recipe(self) -> int:
        """A checksum of how the kept values are made, so that another stream's are not mistaken for them."""
        places = {node: place for place, node in enumerate(upstream(self.kept))}
        wiring = lambda wires: [(places[node], output) for node, output in wires]
        text = repr([*((node.op, node.types, wiring(node.inputs)) for node in places), wiring(self.kept)])
        return zlib.crc32(re.sub(r" at 0x\w+", "", text).encode())

    def compute(self, arguments: Mapping[int, jax.Array]) -> tuple[jax.Array, ...]:
        """The kept values that are not arguments, from the array in each shared slot."""
        results: dict[Node, Sequence[jax.Array]] = {}
        for node in upstream(self.kept):
            if isinstance(node.op, Apply):
                results[node] = node.op.operation.function(0, *(results[x][i] for x, i in node.inputs))
            elif isinstance(node.op, Argument):
                results[node] = [arguments[node.op.slot]]
            elif isinstance(node.op, Constant):
                results[node] = [jnp.asarray(node.op.contents.array)]
        return tuple(results[node][output] for node, output in self.kept if not isinstance(node.op, Argument))


def _size(node: Node) -> int:
    return sum(math.prod(kind.shape) for kind in node.types)


def _is_costly(node: Node) -> bool:
    return isinstance(node.op, Constant) and _size(node) > 2**12


def _only_grows(node: Node) -> bool:
    """Whether a node merely spreads its input out, so that keeping it would make a step read more."""
    if not isinstance(node.op, Apply):
        return False
    name, (kind, *_), given = node.op.operation.name, node.types, [wire.type for wire in node.inputs]
    widens = name == "convert_element_type" and kind.dtype.itemsize > given[0].dtype.itemsize
    return widens or (name == "broadcast_in_dim" and math.prod(kind.shape) > math.prod(given[0].shape))
