"""Finds the rounding that gives a signal's length from an earlier signal's."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from jpulse._convert.graph.lengths import Length, Phase

_COARSEST_ROUNDING = 2**18
_LONGEST_PATTERN = 12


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
    """A table for padding with a short period, as two roundings give. Traces must cover two periods."""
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
