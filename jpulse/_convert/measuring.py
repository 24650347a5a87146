"""Works out the rate and length of every signal in a graph, and which traces would confirm them."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jpulse._convert.arguments import Signature
from jpulse._convert.graph import Node, Wire, upstream
from jpulse._convert.lengths import Length, Phase, fit
from jpulse._convert.nodes.attention import BandProduct
from jpulse._convert.nodes.edges import Prefix, Resize, Shift
from jpulse._convert.nodes.framewise import Framewise, Input
from jpulse._convert.nodes.windows import Regroup, Window
from jpulse._convert.refusal import Refusal, varies

_LONGEST_CYCLE = 2**22


class Measures:
    """The lengths of a graph's signals, as functions of the first streamed argument's.

    Attributes:
        nodes: the graph, inputs first.
        lengths: of each signal that is not generated.
        period: the least pulse that fits all strides.
        phases: roundings that traces must confirm on both sides.
        cycle: a multiple of the pulse, after which all lengths repeat their pattern.
    """

    def __init__(self, outputs: Sequence[Wire], signature: Signature) -> None:
        self.outputs, self.signature, self.nodes = outputs, signature, upstream(outputs)
        self.lengths: dict[Node, Length] = {}
        self.phases: list[Phase] = []
        self._rates: dict[Node, Fraction] = {}
        self._equal: list[tuple[Length, Length]] = []
        self._divisible: list[Phase] = []
        self._bases: dict[tuple[Fraction, bytes], Length] = {}
        signals = [node for node in self.nodes if node.is_signal and not node.generated]
        self.period = self._find_rates(signals)
        self._remember(self._input_length(0))
        for node in sorted(signals, key=lambda node: not isinstance(node.op, Input)):
            try:
                self.lengths[node] = self._remember(self._length(node))
            except Refusal as refusal:
                raise refusal.at(node.site) from None
        for node in self.nodes:
            self._check_ends(node)
        self.cycle = math.lcm(signature.frames, *(length.period for length in self._bases.values()))
        if self.cycle > max(_LONGEST_CYCLE, signature.frames):
            raise Refusal(f"its lengths repeat only every {self.cycle:,} frames", "pad to a smaller multiple")

    def pulse(self, node: Node) -> int:
        """A signal's frames in each step."""
        return int(self._rates[node] * self.signature.frames)

    def accepts(self, lengths: np.ndarray) -> np.ndarray:
        """Whether the shapes inside the function fit together at each length."""
        fits = [a(lengths) == b(lengths) for a, b in self._equal] + [p(lengths) == 0 for p in self._divisible]
        return np.all([np.ones(lengths.shape, bool), *fits], axis=0)

    def may_broadcast(self, lengths: np.ndarray) -> np.ndarray:
        """Whether signals of unequal length meet at each length, one of them with a single frame."""
        pairs = [(a(lengths), b(lengths)) for a, b in self._equal]
        return np.any([lengths < 0, *((a != b) & ((a == 1) | (b == 1)) for a, b in pairs)], axis=0)

    def widest(self) -> int:
        """The widest window, pad or crop in the graph, in frames of input."""
        spans = [(abs(int(length(0))) + 1) / length.rate for length in self.lengths.values()]
        spans += [frames / length.rate for length, frames in self.needs()]
        for node in self.lengths:
            if isinstance(node.op, Window):
                first, last = node.op.hull(range(node.op.grain()))
                spans.append((last + 1 - first) / self._rates[node.inputs[0].node])
        return math.ceil(max(spans))

    def needs(self) -> list[tuple[Length, int]]:
        """Signals whose first or last frames are used, each with how many it must have."""
        needs = []
        for node in self.nodes:
            if least := node.op.least_input():
                needs.append((self.lengths[node.inputs[0].node], least))
            if isinstance(node.op, Resize) and node.op.repeats:
                needs.append((self.lengths[node.op.repeated(node).node], max(node.op.repeats)))
        return [(length, least) for length, least in needs if not length.endless]

    def _find_rates(self, signals: Sequence[Node]) -> int:
        frames, period, culprit = self.signature.frames, 1, None
        for node in signals:
            given = _main_input(node)
            if isinstance(node.op, Input):
                rate = self._input_length(node.op.slot).rate
            elif given is not None:
                rate = self._rates[given] * node.op.rate()
            else:
                (short, few), *_, (long, many) = sorted(node.sizes.items())
                rate = Fraction(max(1, round((many - few) * frames / (long - short))), frames)
            self._rates[node] = rate
            if (needed := (rate / node.op.grain()).denominator) > 1 and (node.fed or frames % needed):
                period = math.lcm(period, needed) if node.fed or culprit is None else period
                culprit = culprit or (node if frames % needed else None)
        if culprit is not None:
            below = frames // period * period
            nearest = (
                f"pulses that do are {below} and {below + period}"
                if below
                else f"pulse that does is {period}"
            )
            raise Refusal(
                f"a pulse of {frames} frames does not fit its strides and blocks",
                f"use a multiple of {period}: the nearest {nearest}",
                culprit.site,
                provisional=not culprit.fed,
            )
        return period

    def _input_length(self, slot: int) -> Length:
        pulses, frames = self.signature.pulses, self.signature.frames
        pulse = self.signature.slots[slot].pulse or pulses[0]
        period = frames // math.gcd(frames, pulse.frames) * pulses[0].multiple
        period *= pulse.multiple // math.gcd(pulse.multiple, period * pulse.frames // frames)
        return Length.of(lambda length: self.signature.frames_of(pulse, length), period)

    def _remember(self, length: Length) -> Length:
        if not length.endless:
            self._bases.setdefault(_kind(length), length)
        return length

    def _length(self, node: Node) -> Length:
        if isinstance(node.op, Input):
            return self._input_length(node.op.slot)
        main = _main_input(node)
        given = self.lengths[main] if main else None
        if given and (length := node.op.length(given)):
            self._constrain(node, given)
            return length
        bases = [*([given] if given and not given.endless else []), *self._bases.values()]
        if found := fit(node.sizes, self._rates[node], bases, node.op.likely_offset()):
            self.phases += found[1]
            return found[0]
        if given and _is_endless(node):
            return Length(given.table, given.step, endless=True)
        raise Refusal(
            "the length of its result does not keep pace with the signal's in any regular way",
            "keep it a fixed number of frames, or a rounding, away from the signal's length",
            provisional=True,
        )

    def _constrain(self, node: Node, given: Length) -> None:
        if isinstance(node.op, Regroup) and node.op.into > 1 and not given.endless:
            self._divisible.append(Phase(given, 0, node.op.into))
            self.phases.append(self._divisible[-1])
        others = [wire.node for wire in node.signals if not wire.node.generated]
        rates = node.op.rates() if isinstance(node.op, BandProduct) else [node.op.rate() ** -1] * len(others)
        for other, rate in zip(others, rates):
            length = self.lengths[other]
            if self._rates[other] != rate * self._rates[node] or length.endless != given.endless:
                raise varies("how its operands line up")
            same = length.period == given.period and np.array_equal(length.table, given.table)
            if not same and other.fed and not isinstance(node.op, BandProduct) and not given.endless:
                self._equal.append((given, length))

    def _check_ends(self, node: Node) -> None:
        """A signal padded out of all proportion can only be moved about and cropped."""
        endless = [self.lengths[w.node].endless for w in node.signals if w.node in self.lengths]
        moves = isinstance(node.op, Framewise | Regroup | Shift | Prefix) or node.op == Resize()
        is_output = any(wire.node is node for wire in self.outputs)
        if (any(endless) and not moves) or (is_output and self.lengths[node].endless):
            raise varies("the amount of padding", node.site)


def _kind(length: Length) -> tuple[Fraction, bytes]:
    """Equal for lengths that differ by a constant."""
    return length.rate, (length.table - length.table[0]).tobytes()


def _main_input(node: Node) -> Node | None:
    """The input that a signal takes its rate from. One that a streamed argument feeds is known exactly."""
    flowing = [wire.node for wire in node.signals if not wire.node.generated]
    if isinstance(node.op, BandProduct):
        return flowing[0]
    return next((x for x in flowing if x.fed), flowing[0] if flowing else None)


def _is_endless(node: Node) -> bool:
    """Whether a resize leaves padding that grows with the signal."""
    if not isinstance(node.op, Resize) or node.op.repeats or node.op.given:
        return False
    source = node.inputs[0].node
    added = [size - source.sizes[length] for length, size in sorted(node.sizes.items())]
    return node.op.extends and added[0] > 0 and added[-1] > 4 * added[0]
