"""Which lengths of the input a measured graph accepts, and the least that gives it all its frames."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jpulse._convert.graph.lengths import Length
from jpulse._convert.graph.nodes import Fit, Graph, Node
from jpulse._convert.graph.ops import Resize, repeated
from jpulse._convert.graph.windows import Window

Need = tuple[Length, int]  # A signal's length, and the fewest frames that it must have.


class Domain:
    """Attributes:
    multiple: the function insists, by raising, on lengths that differ from `anchor` by a multiple of this.
    cycle: a multiple of the pulse, after which lengths repeat their pattern.
    padded: for each length in a cycle, the next that is accepted.
    needs: of the signals whose first or last frames are used.
    """

    def __init__(self, graph: Graph, anchor: int, multiple: int) -> None:
        assert graph.fit is not None
        self.graph, self.anchor, self.multiple = graph, anchor, multiple
        self.fit: Fit = graph.fit
        self.cycle = math.lcm(self.fit.cycle, multiple)
        accepted = np.flatnonzero(self.accepts(np.arange(2 * self.cycle)))
        self.padded = accepted[np.searchsorted(accepted, np.arange(self.cycle)).clip(max=len(accepted) - 1)]
        self.lengths = list({id(node.length): node.length for node in graph.nodes if node.length}.values())
        needs = [need for node in graph.nodes for need in _needs(node)]
        self.needs = [(length, frames) for length, frames in needs if not length.endless]

    def accepts(self, lengths: Any) -> np.ndarray:
        """Whether the shapes inside the function fit together at each length."""
        lengths = np.asarray(lengths, np.int64)
        fits = [a(lengths) == b(lengths) for a, b in self.fit.equal] + [
            p(lengths) == 0 for p in self.fit.divisible
        ]
        return np.all([(lengths - self.anchor) % self.multiple == 0, *fits], axis=0)

    def pad(self, length: Any) -> Any:
        """The next length that is accepted."""
        return length - length % self.cycle + self.padded[length % self.cycle]

    def output_lengths(self, length: int) -> list[int]:
        return [max(0, int(_length(wire.node)(self.pad(length)))) for wire in self.graph.outputs]

    def may_broadcast(self, lengths: np.ndarray) -> np.ndarray:
        """Whether signals of unequal length meet at each length, one of them with a single frame."""
        pairs = [(a(lengths), b(lengths)) for a, b in self.fit.equal]
        return np.any([lengths < 0, *((a != b) & ((a == 1) | (b == 1)) for a, b in pairs)], axis=0)

    def widest(self) -> int:
        """The widest window, pad or crop in the graph, in frames of input."""
        spans: list[Fraction] = [(abs(int(length(0))) + 1) / length.rate for length in self.lengths]
        spans += [frames / length.rate for length, frames in self.needs]
        for node in self.graph.nodes:
            if isinstance(node.op, Window):
                first, last = node.op.hull(range(node.op.grain()))
                spans.append((last + 1 - first) / _length(node.inputs[0].node).rate)
        return math.ceil(max(spans))

    def least(self, needs: Sequence[Need], or_empty: bool = False) -> int:
        """The least length from which each signal has the frames asked of it, or every output has none."""
        distinct = {(id(length), frames): (length, frames) for length, frames in needs if not length.endless}
        lengths = np.arange(1, self.anchor + self.cycle)
        padded, short = self.pad(lengths), np.zeros(len(lengths), bool)
        for length, frames in distinct.values():
            if length.table.min() < frames:
                short |= length(padded) < frames
        if or_empty:
            short &= np.any([_length(wire.node)(padded) > 0 for wire in self.graph.outputs], 0)
        return int(lengths[short].max(initial=0)) + 1


def _length(node: Node) -> Length:
    assert node.length is not None
    return node.length


def _needs(node: Node) -> list[Need]:
    needs = [(_length(node.inputs[0].node), least)] if (least := node.op.least_input()) else []
    if isinstance(node.op, Resize) and node.op.repeats:
        needs.append((_length(repeated(node).node), max(node.op.repeats)))
    return needs
