"""Works out the rate and length of every signal in a graph, and which traces would confirm them."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jpulse._convert.graph.lengths import Length, Phase
from jpulse._convert.graph.nodes import Fit, Graph, Node, Wire
from jpulse._convert.graph.ops import BandProduct, Framewise, Gate, Input, Prefix, Resize, Shift
from jpulse._convert.graph.windows import Regroup
from jpulse._convert.passes.fitting import fit
from jpulse._convert.refusal import Refusal, varies
from jpulse._stream.arguments import Signature

_LONGEST_CYCLE = 2**22


def measure(graph: Graph, signature: Signature) -> Graph:
    """Gives each signal that is not generated its pulse, and its length as a function of the input's."""
    found = _Measures(graph, signature)

    def measured(node: Node, inputs: tuple[Wire, ...]) -> Node:
        if node not in found.lengths:
            return node.but(inputs=inputs)
        return node.but(
            inputs=inputs, pulse=int(found.rates[node] * signature.frames), length=found.lengths[node]
        )

    return dataclasses.replace(graph, fit=found.fit).rewrite(measured)


class _Measures:
    def __init__(self, graph: Graph, signature: Signature) -> None:
        self.outputs, self.signature = graph.outputs, signature
        self.lengths: dict[Node, Length] = {}
        self.rates: dict[Node, Fraction] = {}
        self.phases: list[Phase] = []
        self._equal: list[tuple[Length, Length]] = []
        self._divisible: list[Phase] = []
        self._bases: dict[tuple[Fraction, bytes], Length] = {}
        signals = [node for node in graph.nodes if node.is_signal and not node.generated]
        period = self._find_rates(signals)
        self._remember(self._input_length(0))
        for node in sorted(signals, key=lambda node: not isinstance(node.op, Input)):
            try:
                self.lengths[node] = self._remember(self._length(node))
            except Refusal as refusal:
                raise refusal.at(node.site) from None
        for node in graph.nodes:
            self._check_ends(node)
        cycle = math.lcm(signature.frames, *(length.period for length in self._bases.values()))
        if cycle > max(_LONGEST_CYCLE, signature.frames):
            raise Refusal(f"its lengths repeat only every {cycle:,} frames", "pad to a smaller multiple")
        self.fit = Fit(period, cycle, self.phases, self._equal, self._divisible)

    def _find_rates(self, signals: Sequence[Node]) -> int:
        frames, period, culprit = self.signature.frames, 1, None
        for node in signals:
            given = _main_input(node)
            if isinstance(node.op, Input):
                rate = self._input_length(node.op.slot).rate
            elif given is not None:
                rate = self.rates[given] * node.op.rate()
            else:
                (short, few), *_, (long, many) = sorted((node.sizes or {}).items())
                rate = Fraction(max(1, round((many - few) * frames / (long - short))), frames)
            self.rates[node] = rate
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
        if found := fit(node.sizes or {}, self.rates[node], bases, node.op.likely_offset()):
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
        rates = [node.op.rate() ** -1] * len(others)
        if isinstance(node.op, BandProduct):
            rates[1] = Fraction(node.op.band.keys, node.op.band.queries)
        for other, rate in zip(others, rates):
            length = self.lengths[other]
            if self.rates[other] != rate * self.rates[node] or length.endless != given.endless:
                raise varies("how its operands line up")
            same = length.period == given.period and np.array_equal(length.table, given.table)
            if not same and other.fed and not isinstance(node.op, BandProduct) and not given.endless:
                self._equal.append((given, length))

    def _check_ends(self, node: Node) -> None:
        """A signal padded out of all proportion can only be moved about and cropped."""
        endless = [self.lengths[w.node].endless for w in node.signals if w.node in self.lengths]
        moves = isinstance(node.op, Framewise | Gate | Regroup | Shift | Prefix) or node.op == Resize()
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
    added = [size - (source.sizes or {})[length] for length, size in sorted((node.sizes or {}).items())]
    return node.op.extends and added[0] > 0 and added[-1] > 4 * added[0]
