"""Chooses the lengths to trace at, until a graph explains them all and nothing is left in doubt."""

import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jpulse._convert import tracing
from jpulse._convert.graph import Wire
from jpulse._convert.lengths import Length, divisors
from jpulse._convert.lowering import Lowering
from jpulse._convert.measuring import Measures
from jpulse._convert.merging import merge
from jpulse._convert.refusal import Refusal
from jpulse._convert.rules import rule_for
from jpulse._convert.tracing import Trace, Tracer

_LONG = 4096  # One trace has at least this many frames, and 64 pulses.
FARTHEST = 2**24  # One more is this long, if NumPy-built constants allow.
_SPECIAL = 16  # Signals of up to this many frames may be a special case in any function.
_MOST_CONSTANT_BYTES = 2**27
_MOST_SECONDS_TO_FIND_A_LENGTH = 10


@dataclasses.dataclass
class NoLength(Exception):
    """The function raised at every length that was tried."""

    error: Exception
    may_be_too_short: bool


class Search:
    """One attempt, from traces of `shortest` frames on.

    Attributes:
        base: the first trace. Lengths that differ from its own by a multiple of `grid` are accepted too.
        cost: the most time axes on any array, and the bytes that constants gain by the long trace.
        traces: all that the graph has to explain.
        multiple: the function insists, by raising, on lengths that differ from the base's by this.
    """

    measures: Measures
    min_length: int

    def __init__(self, tracer: Tracer, shortest: int) -> None:
        self.tracer, self.shortest, self.frames = tracer, shortest, tracer.signature.frames
        self.traces: dict[int, Trace] = {}
        self.tried: set[int] = set()
        self.multiple = 1
        self.cost: tuple[int, int] | None = None

    def run(self) -> "Search":
        self.base, self.grid = self._first_trace()
        start, frames = self.base.length, self.frames
        self.long = self._required(self._on_grid(max(_LONG, 64 * frames, 2 * start)) + self.grid)
        self.cost = tracing.growth(self.base, self.long)
        if self.base.structure != self.long.structure:
            self._check_for_loop()
        step = self.tracer.signature.pulses[0].multiple
        self._add(
            start, self.long.length, start + self.grid, start + 1, start + step + 1, start + frames - step
        )
        self._explain()
        self._look_far()
        self._look_near()
        self._check_min_length()
        return self

    def next_shortest(self) -> int | None:
        """Where the next attempt starts, if one is affordable."""
        if self.cost is None:
            return None
        rank, gain = self.cost
        if rank > 1:
            longer = 4 * self.shortest if self.shortest >= 1024 else 1024
            return longer if longer <= max(_LONG, 8 * self.frames) else None
        longer = 32 * self.shortest
        affordable = gain * 2 * longer / self.long.length <= _MOST_CONSTANT_BYTES
        return longer if affordable and longer <= FARTHEST // 4 else None

    def _first_trace(self) -> tuple[Trace, int]:
        unit = math.lcm(self.frames, self.tracer.signature.pulses[0].multiple)
        deadline, errors = time.monotonic() + _MOST_SECONDS_TO_FIND_A_LENGTH, []
        for length, grid in _candidates(self.shortest, unit):
            if trace := self.tracer(length):
                grids = (unit * n for n in (*range(1, 9), *(2**n for n in range(4, 13))))
                found = next((g for g in itertools.chain(grids, [grid]) if self.tracer(length + g)), None)
                if found is None:
                    raise self._cannot_go_on(length + grid)
                return trace, found
            errors.append(self.tracer.error(length))
            errors[-1].add_note(self.tracer.signature.spell(length))
            # An error that neither mentions a size nor comes from a check has nothing to do with the length.
            unrelated = len(errors) == 3 and len(set(map(str, errors))) == 1
            if (
                unrelated and not isinstance(errors[0], AssertionError | ValueError)
            ) or time.monotonic() > deadline:
                raise NoLength(errors[0], False)
        raise NoLength(errors[0], self.shortest < 2**16)

    def _on_grid(self, length: int) -> int:
        return length + (self.base.length - length) % self.grid

    def _required(self, length: int) -> Trace:
        if trace := self.tracer(length):
            return trace
        raise self._cannot_go_on(length)

    def _cannot_go_on(self, length: int) -> Refusal:
        repair = (
            "make it accept signals of any great length; for a table of positions, index it with jnp.arange"
        )
        return tracing.failure(self.tracer.error(length), length, repair)

    def _check_for_loop(self) -> None:
        """A Python loop over frames is refused before it is traced at greater lengths still."""
        short, long = (sum(len(eqn.invars) for eqn in t.jaxpr.eqns) for t in (self.base, self.long))
        if long > 1.5 * short:
            tracing.check_same_arithmetic(self.base, self.long)
            if long > short + 100:
                raise tracing.branches()

    def _add(self, *lengths: int) -> None:
        """Takes in the traces at these lengths, each with another of its structure for comparison."""
        self.tried.update(lengths)
        for trace in filter(None, map(self.tracer, lengths)):
            self.traces.setdefault(trace.length, trace)
        for family in self._families():
            first = family[0].length
            if family[-1].length - first >= min(self.shortest, self.long.length - self.base.length):
                continue
            reach, round_step = self.long.length - self.base.length, math.lcm(self.grid, 2**6)
            nearby = (reach + n * self.grid for n in range(8))
            for distance in (*nearby, -(-reach // round_step) * round_step, self.base.length, self.grid):
                twin = self.tracer(first + distance // self.grid * self.grid)
                if twin and twin.structure == family[0].structure:
                    self.traces[twin.length] = twin
                    break
            else:
                tracing.check_same_arithmetic(family[0], self.long)
                refusal = tracing.branches()
                refusal.provisional = True
                raise refusal

    def _families(self) -> list[list[Trace]]:
        families = collections.defaultdict(list)
        for length in sorted(self.traces):
            families[self.traces[length].structure].append(self.traces[length])
        return sorted(families.values(), key=lambda family: family[0].structure != self.long.structure)

    def _measure(self) -> Measures:
        outputs: list[Wire] = []
        for family in self._families():
            if family[0].out_tree != self.base.out_tree:
                raise tracing.branches()
            lowered = Lowering(family, self.tracer.signature, rule_for).outputs()
            outputs = merge(outputs, lowered) if outputs else lowered
        if not outputs:
            raise Refusal("it returns no array", "return a value for every frame")
        return Measures(outputs, self.tracer.signature)

    def _explain(self) -> None:
        """Traces wherever the graph leaves a doubt, until it leaves none."""
        for _ in range(40):
            self.measures = self._measure()
            self._explain_rejections()
            wanted = self._wanted()
            if not wanted:
                self._find_padding()
                return
            self._add(*wanted)
        raise tracing.branches()

    def _accepts(self, lengths: Any) -> np.ndarray:
        lengths = np.asarray(lengths, np.int64)
        return self.measures.accepts(lengths) & ((lengths - self.base.length) % self.multiple == 0)

    def _explain_rejections(self) -> None:
        """The function may raise where its shapes would fit, as an `assert` on the length does."""
        rejected = [n for n in sorted(self.tried) if n >= self.base.length and not self.tracer(n)]
        if not self._accepts(rejected).any():
            return
        self.multiple = next(m for m in divisors(self.grid) if self.tracer(self.base.length + m))
        self.traces.setdefault(
            self.base.length + self.multiple, self._required(self.base.length + self.multiple)
        )
        unexplained = [n for n in rejected if self._accepts(n)] + [
            n for n in self.traces if not self._accepts(n)
        ]
        if unexplained:
            repair = "accept every length, or every multiple of some number"
            raise tracing.failure(self.tracer.error(rejected[0]), rejected[0], repair)

    def _wanted(self) -> list[int]:
        """Few lengths that put every rounding at both its extremes."""
        lengths = self.base.length + np.arange(2 * math.lcm(self.measures.cycle, self.multiple))
        accepted, seen, wishes = self._accepts(lengths), np.array(list(self.traces)), {}
        for phase in self.measures.phases:
            phases = phase(lengths)
            telling = (
                set(phases[accepted]) if phase.every else {phases[accepted].min(), phases[accepted].max()}
            )
            for extreme in telling - set(phase(seen)):
                wish = accepted & (phases == extreme)
                wishes[wish.tobytes()] = wish
            # A length that seems not to fit may yet be cropped or padded to fit.
            wish = ~accepted & (phases == phases.max())
            if wish.any() and phases.max() not in phase(np.array(list(self.tried))):
                wishes[wish.tobytes()] = wish
        untried, wanted = ~np.isin(lengths, list(self.tried)), []
        pending = [wish & untried for wish in wishes.values() if (wish & untried).any()]
        while pending:
            best = int(np.argmax(np.sum(pending, axis=0)))
            wanted.append(int(lengths[best]))
            pending = [wish for wish in pending if not wish[best]]
        return wanted

    def _find_padding(self) -> None:
        cycle = math.lcm(self.measures.cycle, self.multiple)
        accepted = np.flatnonzero(self._accepts(np.arange(2 * cycle)))
        self.padded = accepted[np.searchsorted(accepted, np.arange(cycle))]

    def _pad(self, length: Any) -> Any:
        return length - length % len(self.padded) + self.padded[length % len(self.padded)]

    def _look_far(self) -> None:
        """Looks for anything that changes at a much greater length."""
        (rank, gain), fastest = self.cost or (0, 0), max(x.rate for x in self.measures.lengths.values())
        reach = min(FARTHEST, int(2**29 / fastest))
        if gain:
            reach = 0 if rank > 1 else min(reach, self.long.length * _MOST_CONSTANT_BYTES // (8 * gain))
        if reach > 4 * self.long.length and (far := self.tracer(self._on_grid(reach))):
            if far.structure != self.long.structure:
                tracing.check_same_arithmetic(self.long, far)
            self._add(far.length)
            self.traces[far.length] = dataclasses.replace(far, far=True)
        self.tracer.check_no_branch_beyond(max(self.traces), math.lcm(self.grid, len(self.padded)))

    def _least(self, needs: Sequence[tuple[Length, int]], or_empty: bool = False) -> int:
        """The least length from which each signal has the frames asked of it, or every output has none."""
        distinct = {(id(length), frames): (length, frames) for length, frames in needs if not length.endless}
        lengths = np.arange(1, self.base.length + len(self.padded))
        padded, short = self._pad(lengths), np.zeros(len(lengths), bool)
        for length, frames in distinct.values():
            if length.table.min() < frames:
                short |= length(padded) < frames
        if or_empty:
            short &= np.any([self.measures.lengths[x.node](padded) > 0 for x in self.measures.outputs], 0)
        return int(lengths[short].max(initial=0)) + 1

    def _look_near(self) -> None:
        """Finds `min_length`, and checks that short signals are no special case."""
        needs, every = self.measures.needs(), self.measures.lengths.values()
        least = max(self._least(needs), self._least([(length, 0) for length in every], or_empty=True))
        short = np.arange(least, self.base.length)
        stretched = (int(n) for n in short[self.measures.may_broadcast(short)][::-1] if self.tracer(int(n)))
        least = next(stretched, least - 1) + 1
        self.min_length = _first_true(self._has_predicted_shape, least, self.base.length)
        # With no frame to spare, JAX takes short cuts that leave nothing to compare.
        spare = [*((length, 2) for length in every), *((length, frames + 1) for length, frames in needs)]
        regular = max(self.min_length, self._least(spare))
        middle = math.isqrt(regular * self.base.length)
        lengths = sorted({int(self._pad(n)) for n in (regular, middle) if n < self.base.length})
        for trace in filter(None, map(self.tracer, lengths)):
            if trace.structure not in {other.structure for other in self.traces.values()}:
                tracing.check_same_arithmetic(trace, self.long)
        if self._explains(lengths):
            return
        self._explain()
        for trace in filter(None, map(self.tracer, lengths)):
            tracing.check_same_arithmetic(trace, self.long)
        self.min_length = _first_true(
            lambda n: self._explains([int(self._pad(n))]), regular, self.base.length
        )

    def _check_min_length(self) -> None:
        """Signals shorter than a window or a pad are often special. If longer ones are, that is a branch."""
        if self.min_length > 2 * self.measures.widest() + _SPECIAL and self.tracer(self.min_length - 1):
            raise tracing.branches()

    def _has_predicted_shape(self, length: int) -> bool:
        padded = int(self._pad(length))
        trace = self.tracer(padded)
        frames = lambda wire: max(0, int(self.measures.lengths[wire.node](padded)))
        predicted = [wire.type.of(frames(wire)).shape for wire in self.measures.outputs]
        return trace is not None and [aval.shape for aval in trace.jaxpr.out_avals] == predicted

    def _explains(self, lengths: Sequence[int]) -> bool:
        """Whether one graph serves for these lengths too. They are not kept."""
        kept = dict(self.traces), set(self.tried)
        try:
            self._add(*lengths)
            self._measure()
        except Refusal:
            return False
        finally:
            self.traces, self.tried = kept
        return all(map(self._has_predicted_shape, lengths))


def _candidates(shortest: int, unit: int) -> Iterator[tuple[int, int]]:
    """Lengths that a choosy function might accept, each with the step to the next such."""
    up_to = lambda grid: -(-shortest // grid) * grid
    yield up_to(unit), unit
    yield from ((up_to(unit) + extra, unit) for extra in range(1, 9))
    for factor in (2**6, 2**9, 3 * 5 * 7, 2**7 * 3 * 5, 2**12, 2**7 * 3**2 * 5**2, 2 * 3**2 * 5 * 7**2):
        yield up_to(grid := math.lcm(unit, factor)), grid
    yield from ((up_to(unit) + extra, unit) for extra in range(9, min(unit, 1024)))


def _first_true(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The least number from `low` on at which `holds` does. It is known to at `high`, and likely at `low`."""
    reach = 1
    while low + reach - 1 < high and not holds(low + reach - 1):
        low, reach = low + reach, 2 * reach
    high = min(high, low + reach - 1)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return low
