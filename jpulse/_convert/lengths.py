"""How many frames a signal inside the function has, for every length of the input."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

_COARSEST_ROUNDING = 2**18
_LONGEST_PATTERN = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Length:
    """`frames(T) = T // period * step + table[T % period]`, for `T` frames of the first streamed argument.

    An endless signal is padded so far that only a later crop decides its length.
    """

    table: np.ndarray
    step: int
    endless: bool = False

    @classmethod
    def of(cls, frames: Callable[[np.ndarray], np.ndarray], period: int) -> "Length":
        """Tabulates a function that grows by the same amount in every `period`."""
        table = np.asarray(frames(np.arange(period + 1)), np.int64)
        return cls(table[:-1], int(table[-1] - table[0]))

    @property
    def period(self) -> int:
        return len(self.table)

    @property
    def rate(self) -> Fraction:
        return Fraction(self.step, self.period)

    def __call__(self, length: Any) -> Any:
        return length // self.period * self.step + self.table[length % self.period]

    def plus(self, frames: int) -> "Length":
        return dataclasses.replace(self, table=self.table + frames)

    def floored(self, times: int, offset: int, over: int) -> "Length":
        """`times * ((frames + offset) // over)`."""
        period = self.period * over // math.gcd(self.step, over)
        scaled = Length.of(lambda length: times * ((self(length) + offset) // over), period)
        return dataclasses.replace(scaled, endless=self.endless)


@dataclasses.dataclass(frozen=True)
class Phase:
    """`(frames + offset) % over`. A rounding is pinned down by traces on both sides of its jump.

    A pattern that is no plain rounding needs them at `every` phase.
    """

    base: Length
    offset: int
    over: int
    every: bool = False

    def __call__(self, length: Any) -> Any:
        return (self.base(length) + self.offset) % self.over


def fit(
    sizes: Mapping[int, int], rate: Fraction, bases: Sequence[Length], offset: int | None = None
) -> tuple[Length, list[Phase]] | None:
    """The simplest rounding of one of `bases` that gives `sizes`, and the phases that would confirm it.

    Args:
        sizes: the frames seen at each traced length.
        rate: frames for each frame of input.
        bases: the likeliest first.
        offset: the likeliest offset of a rounding of the first base.
    """
    lengths, seen = np.array(list(sizes)), np.array(list(sizes.values()))
    for base in bases:
        # A change of rate may round before it multiplies, as blocks do, or after, as resampling does.
        for times in dict.fromkeys((1, (rate / base.rate).numerator)):
            scaled = dataclasses.replace(base, table=base.table * times, step=base.step * times)
            if found := list(_roundings(scaled, scaled(lengths), seen, rate / scaled.rate, offset)):
                return found[0][0], [phase for _, phase in found[:2] if phase.over > 1]
        offset = None
    same_rate = [base for base in bases if base.rate == rate]
    for other in same_rate[1:]:
        for pick in (np.minimum, np.maximum):
            if np.array_equal(pick(same_rate[0](lengths), other(lengths)), seen):
                period = math.lcm(same_rate[0].period, other.period)
                ends = pick(same_rate[0](np.arange(period)), other(np.arange(period)))
                return Length(ends, int(rate * period)), []
    return _short_pattern(bases[0], bases[0](lengths), seen) if bases[0].rate == rate else None


def _short_pattern(base: Length, given: np.ndarray, seen: np.ndarray) -> tuple[Length, list[Phase]] | None:
    """Any padding that soon repeats, as one rounding on top of another does. It must be seen twice over."""
    for over in range(2, _LONGEST_PATTERN + 1) if np.ptp(seen - given) < _LONGEST_PATTERN else ():
        added = np.zeros(over, np.int64)
        added[given % over] = seen - given
        if np.array_equal(given + added[given % over], seen):
            frames = base(np.arange(period := base.period * over))
            length = Length(frames + added[frames % over], int(base.rate * period))
            return length, [Phase(base, 0, 2 * over, every=True)]
    return None


def _roundings(
    base: Length, given: np.ndarray, seen: np.ndarray, ratio: Fraction, likely: int | None
) -> Iterator[tuple[Length, Phase]]:
    """Each way to write `seen` as `times * ((given + offset) // over) + constant`, finest first."""
    spread = int(np.gcd.reduce(seen - seen[0]))
    if not spread or spread % ratio.numerator:
        return
    for multiple in divisors(spread // ratio.numerator):
        times, over = multiple * ratio.numerator, multiple * ratio.denominator
        if over > _COARSEST_ROUNDING:
            return
        offsets = np.arange(over)
        constants = seen - times * ((given + offsets[:, None]) // over)
        fitting = offsets[(constants == constants[:, :1]).all(1)]
        if not len(fitting):
            continue
        # Offsets that fit lie on an arc. Its middle halves the doubt with each further trace.
        arc = np.roll(fitting, -1 - int(np.argmax(np.diff(fitting, append=fitting[0] + over))))
        offset = likely % over if likely is not None and likely % over in arc else int(arc[len(arc) // 2])
        yield base.floored(times, offset, over).plus(int(constants[offset, 0])), Phase(base, offset, over)


def divisors(n: int) -> list[int]:
    """In ascending order."""
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})
