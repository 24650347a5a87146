"""Chooses the lengths to trace at, until one graph explains them all and nothing is left in doubt."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jpulse._convert.domain import Domain
from jpulse._convert.evidence import Evidence
from jpulse._convert.passes.fitting import divisors
from jpulse._convert.refusal import Refusal, Site, branches
from jpulse._convert.rules import landmarks
from jpulse._convert.trace.comparison import Growth, check_same_arithmetic, growth, special_case
from jpulse._convert.trace.tracer import Trace, Tracer

_LONG = 4096  # One trace has at least this many frames, and 64 pulses.
FARTHEST = 2**24  # The ladder of lengths ends here, if NumPy-built constants allow.
_SPECIAL = 16  # On signals of up to this many frames, any function may take another route.
_MOST_SIGNAL_BYTES, _MOST_SQUARE_ENTRIES, _MOST_CONSTANT_BYTES = 5 * 2**24, 5 * 2**24, 2**30
# With two time axes the function itself soon cannot run, so the ladder takes longer strides and then ends.
_MANY_PAIRS, _MOST_PAIRS = 2**27, 2**41
_MOST_WASTED_EQUATIONS = 50_000  # In the search for a length that the function accepts.


@dataclasses.dataclass
class NoLength(Exception):
    """The function raised at every length that was tried."""

    error: Exception
    may_be_too_short: bool


class Search:
    """One attempt, from traces of `shortest` frames on.

    Attributes:
        evidence: the traces that explain the function.
        domain: their graph, with the lengths that it accepts.
        min_length: the least from which the function is that graph.
        longest: the greatest length at which that was checked.
    """

    evidence: Evidence
    domain: Domain
    min_length: int
    longest: int

    def __init__(self, tracer: Tracer, shortest: int) -> None:
        self.tracer, self._shortest, self._frames = tracer, shortest, tracer.signature.frames
        self._tried: set[int] = set()
        self._earlier = tracer.accepted()  # What refuted an earlier attempt must not refute this one.
        self._multiple = 1
        self._growth: Growth | None = None

    def run(self) -> "Search":
        base, grid = self._first_trace()
        start, frames = base.length, self._frames
        long = self._required(_on_grid(max(_LONG, 64 * frames, 2 * start), start, grid) + grid)
        self.evidence = Evidence(self.tracer, base, long, grid, self._shortest)
        self._growth = (
            growth(base, long) if base.structure == long.structure else self._growth_near(base, grid)
        )
        if base.structure != long.structure:
            _check_for_loop(base, long)
        step = self.tracer.signature.pulses[0].multiple
        self._add([start, long.length, start + grid, start + 1, start + step + 1, start + frames - step])
        self._explain()
        ladder, short = self._ladder(), self._short_lengths()
        self.tracer.check_no_branch_beyond(self.longest, math.lcm(grid, self.domain.cycle))
        if not self._agrees([*short, *ladder]):
            self.evidence.confirm(self.domain.graph, ladder)
            self._raise_min_length(short)
        # Signals shorter than a window or a pad are often special. If longer ones are, that is a branch.
        if (excess := self.min_length - 2 * self.domain.widest() + 1) > 0:
            below = self.tracer(self.min_length - 1)
            looks_alike = (
                below and below.structure == long.structure and self._has_predicted_shape(below.length)
            )
            if below and (excess > _SPECIAL or looks_alike):
                raise branches()
        return self

    def next_shortest(self) -> int | None:
        """Where the next attempt starts, if one is affordable."""
        if self._growth is None:
            return None
        if self._growth.rank > 1:
            longer = 4 * self._shortest if self._shortest >= 1024 else 1024
            return longer if longer <= max(_LONG, 8 * self._frames) else None
        longer = 32 * self._shortest
        return longer if self.can_afford(longer) and longer <= FARTHEST // 4 else None

    def can_afford(self, length: int) -> bool:
        """Whether the NumPy arrays that the function builds at a length are small enough to trace it."""
        assert self._growth is not None
        return (
            self._growth.constants.get(1, 0) * length <= _MOST_SIGNAL_BYTES
            and self._growth.square * length**2 <= _MOST_SQUARE_ENTRIES
            and self._growth.bytes_at(length) <= _MOST_CONSTANT_BYTES
        )

    def check_length(self, length: int) -> None:
        """Refuses unless the function is the graph at this one length, which is at least `min_length`."""
        padded = int(self.domain.pad(length))
        if padded in self._tried or not self.can_afford(padded):
            return
        trace = self.tracer(padded)
        if trace is None:
            raise self.tracer.failure(padded, "accept every length, or every multiple of some number")
        if padded >= self._regular:
            self._check_structure(trace)
            self.evidence.confirm(self.domain.graph, [padded])
        elif not self._is_plausible(length):
            raise branches(self._special_case(trace))

    def _first_trace(self) -> tuple[Trace, int]:
        unit, errors = math.lcm(self._frames, self.tracer.signature.pulses[0].multiple), []
        for length, grid in _candidates(self._shortest, unit):
            if trace := self.tracer(length):
                grids = (unit * n for n in (*range(1, 9), *(2**n for n in range(4, 13))))
                found = next((g for g in itertools.chain(grids, [grid]) if self.tracer(length + g)), None)
                if found is None:
                    raise self._cannot_go_on(length + grid)
                return trace, found
            errors.append(self.tracer.error(length))
            errors[-1].add_note(self.tracer.signature.spell(length))
            # An error that neither mentions a size nor comes from a check has nothing to do with the length.
            is_same = len(errors) == 3 and len(set(map(str, errors))) == 1
            is_unrelated = is_same and not isinstance(errors[0], AssertionError | ValueError)
            if is_unrelated or self.tracer.wasted > _MOST_WASTED_EQUATIONS:
                raise NoLength(errors[0], False)
        raise NoLength(errors[0], self._shortest < 2**16)

    def _growth_near(self, base: Trace, grid: int) -> Growth:
        """From the nearest trace of the same structure. To assume none would let traces fill the memory."""
        nearby = filter(None, (self.tracer(base.length + n * grid) for n in (*range(1, 9), 64)))
        if other := next((trace for trace in nearby if trace.structure == base.structure), None):
            return growth(base, other)
        check_same_arithmetic(base, self.evidence.long)
        raise branches(provisional=True)

    def _required(self, length: int) -> Trace:
        if trace := self.tracer(length):
            return trace
        raise self._cannot_go_on(length)

    def _cannot_go_on(self, length: int) -> Refusal:
        repair = (
            "make it accept signals of any great length; for a table of positions, index it with jnp.arange"
        )
        return self.tracer.failure(length, repair)

    def _add(self, lengths: Sequence[int]) -> None:
        self._tried.update(lengths)
        self.evidence.add(lengths)

    def _explain(self) -> None:
        """Traces wherever the graph leaves a doubt, until it leaves none."""
        for _ in range(40):
            self.domain = Domain(self.evidence.graph(), self.evidence.base.length, self._multiple)
            self._explain_rejections()
            if not (wanted := self._telling_lengths()):
                return
            self._add(wanted)
        raise branches()

    def _explain_rejections(self) -> None:
        """The function may raise where its shapes would fit, as an `assert` on the length does."""
        evidence, start = self.evidence, self.evidence.base.length
        rejected = [n for n in sorted(self._tried) if n >= start and not self.tracer(n)]
        if not self.domain.accepts(rejected).any():
            return
        self._multiple = next(m for m in divisors(evidence.grid) if self.tracer(start + m))
        evidence.add([start + self._multiple])
        self.domain = Domain(self.domain.graph, start, self._multiple)
        if self.domain.accepts(rejected).any() or not self.domain.accepts(list(evidence.traces)).all():
            raise self.tracer.failure(rejected[0], "accept every length, or every multiple of some number")

    def _telling_lengths(self) -> list[int]:
        """Lengths to trace next, so that each rounding is seen at its least and greatest remainder."""
        lengths = self.evidence.base.length + np.arange(2 * self.domain.cycle)
        accepted, seen, wishes = self.domain.accepts(lengths), np.array(list(self.evidence.traces)), {}
        for phase in self.domain.fit.roundings:
            phases = phase(lengths)
            telling = (
                set(phases[accepted]) if phase.every else {phases[accepted].min(), phases[accepted].max()}
            )
            for extreme in telling - set(phase(seen)):
                wish = accepted & (phases == extreme)
                wishes[wish.tobytes()] = wish
            # A length that seems not to fit may yet be cropped or padded to fit.
            wish = ~accepted & (phases == phases.max())
            if wish.any() and phases.max() not in phase(np.array(list(self._tried))):
                wishes[wish.tobytes()] = wish
        untried, wanted = ~np.isin(lengths, list(self._tried)), []
        pending = [wish & untried for wish in wishes.values() if (wish & untried).any()]
        while pending:
            best = int(np.argmax(np.sum(pending, axis=0)))
            wanted.append(int(lengths[best]))
            pending = [wish for wish in pending if not wish[best]]
        return wanted

    def _ladder(self) -> list[int]:
        """Lengths above the first trace's, each about twice the last.

        They take the remainders of the traces in turn, an odd number of cycles on, so that a rounding that
        differs from one cycle to the next shows as well.
        """
        evidence, cycle = self.evidence, math.lcm(self.domain.cycle, self.evidence.grid)
        reach = min(FARTHEST, int(2**29 / max(length.rate for length in self.domain.lengths)))
        remainders = {length % cycle: length for length in sorted(evidence.traces, reverse=True)}
        anchors, ladder = itertools.cycle(sorted(remainders.values(), reverse=True)), []
        assert self._growth is not None
        for power in range(reach.bit_length()):
            target, pairs = 2**power, self._growth.pairs * 4**power
            if pairs > _MOST_PAIRS or (pairs > _MANY_PAIRS and power % 4 and 4 * pairs <= _MOST_PAIRS):
                continue
            is_covered = target < 1.2 * evidence.base.length or 0.8 < target / evidence.long.length < 1.25
            if not is_covered and self.can_afford(target):
                ladder.append(_on_grid(target, next(anchors) + cycle, 2 * cycle))
                if trace := self.tracer(ladder[-1]):
                    self._check_structure(trace)
        self.longest = max(evidence.long.length, *filter(self.tracer, ladder), 0)
        return [*ladder, *(n for n in self._earlier if n > evidence.base.length)]

    def _check_structure(self, trace: Trace) -> None:
        if not self.evidence.has_structure_of(trace):
            check_same_arithmetic(trace, self.evidence.long)
            _check_for_loop(self.evidence.long, trace)

    def _short_lengths(self) -> list[int]:
        """Sets `min_length` as the graph has it, and gives the ladder from there up to the first trace."""
        domain, start = self.domain, self.evidence.base.length
        least = max(domain.least(domain.needs), domain.least([(x, 0) for x in domain.lengths], or_empty=True))
        short = np.arange(least, start)
        stretched = (int(n) for n in short[domain.may_broadcast(short)][::-1] if self.tracer(int(n)))
        self.min_length = _first_true(self._has_predicted_shape, next(stretched, least - 1) + 1, start)
        # With no frame to spare, JAX takes short cuts that leave nothing to compare.
        spare = [*((x, 2) for x in domain.lengths), *((x, frames + 1) for x, frames in domain.needs)]
        self._regular = max(self.min_length, domain.least(spare))
        tiny = [self.min_length << n for n in range(((self._regular - 1) // self.min_length).bit_length())]
        if special := [n for n in tiny if not self._is_plausible(n)]:
            self.min_length = _first_true(self._is_plausible, special[-1] + 1, self._regular)
        rungs = (self._regular << n for n in range(start.bit_length()))
        own = {int(domain.pad(n)) for n in rungs if n == self._regular < start or 1.2 * n < start}
        lengths = sorted(own | {n for n in self._earlier if self._regular <= n < start})
        for trace in filter(None, map(self.tracer, lengths)):
            if not self.evidence.has_structure_of(trace):
                check_same_arithmetic(trace, self.evidence.long)
        return lengths

    def _raise_min_length(self, lengths: Sequence[int]) -> None:
        """Short signals are a special case, which may move data but must do the same arithmetic."""
        for trace in filter(None, map(self.tracer, lengths)):
            check_same_arithmetic(trace, self.evidence.long)
        agrees = lambda n: self._agrees([int(self.domain.pad(n))])
        last = next((n for n in reversed(lengths) if not agrees(n)), None)
        if last is not None:
            self.min_length = self._regular = _first_true(agrees, last + 1, self.evidence.base.length)

    def _has_predicted_shape(self, length: int) -> bool:
        trace, outputs = self.tracer(int(self.domain.pad(length))), self.domain.graph.outputs
        predicted = [
            wire.type.of(frames).shape for wire, frames in zip(outputs, self.domain.output_lengths(length))
        ]
        return trace is not None and [aval.shape for aval in trace.jaxpr.out_avals] == predicted

    def _is_plausible(self, length: int) -> bool:
        """All that can be asked of a signal so short that JAX takes short cuts."""
        trace = self.tracer(int(self.domain.pad(length)))
        if trace is None or not self._has_predicted_shape(length):
            return False
        if not any(self.domain.output_lengths(length)):
            return True
        return not self._special_case(trace) and landmarks.agree(
            landmarks.landmarks(trace.jaxpr), *self._landmarks
        )

    @functools.cached_property
    def _landmarks(self) -> list[dict[Any, list[np.ndarray]]]:
        return [landmarks.landmarks(trace.jaxpr) for trace in (self.evidence.base, self.evidence.long)]

    def _special_case(self, trace: Trace) -> Site | None:
        has_empty = any(length(trace.length) <= 0 for length in self.domain.lengths)
        return special_case(trace, self.evidence.long, has_empty)

    def _agrees(self, lengths: Sequence[int]) -> bool:
        try:
            self.evidence.confirm(self.domain.graph, lengths)
        except Refusal:
            return False
        return all(self._has_predicted_shape(n) for n in lengths if n < self.evidence.base.length)


def _on_grid(least: int, anchor: int, grid: int) -> int:
    """The first length from `least` on that differs from `anchor` by a multiple of `grid`."""
    return least + (anchor - least) % grid


def _check_for_loop(short: Trace, long: Trace) -> None:
    """A Python loop over frames is refused before it is traced at greater lengths still."""
    few, many = (sum(len(eqn.invars) for eqn in trace.jaxpr.eqns) for trace in (short, long))
    if many > 1.5 * few:
        check_same_arithmetic(short, long)
        if many > few + 100:
            raise branches()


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
