"""Finds the pattern that an array follows along its first axis."""

import dataclasses

import numpy as np

from jpulse._convert.refusal import Refusal


@dataclasses.dataclass(frozen=True)
class Staircase:
    """Row `t` is `rows[t % period] + t // period * step`."""

    rows: np.ndarray
    step: np.ndarray

    @property
    def period(self) -> int:
        return len(self.rows)

    def __call__(self, t: np.ndarray) -> np.ndarray:
        cycles = (t // self.period).reshape(-1, *[1] * (self.rows.ndim - 1))
        return self.rows[t % self.period] + cycles * self.step


def period_of(rows: np.ndarray) -> int | None:
    """The least shift that leaves `rows` as they are, if it fits in them three times."""
    if len(rows) < 3:
        return None
    flat = rows.reshape(len(rows), -1)
    periods = np.flatnonzero((flat[1 : len(rows) // 3 + 1] == flat[0]).all(1)) + 1
    while len(periods):
        period = int(periods[0])
        if (odd := _first_difference(flat, period)) is None:
            return period
        # A stretch with two periods, and as long as their sum, also has their common divisor for one.
        periods = periods[periods > max(period, odd)]
        for row in (odd, odd + period):  # One of the two stands out, and refutes most other periods.
            others = np.where(periods <= row, row - periods, row + periods)
            periods = periods[(flat[others] == flat[row]).all(1)]
    return None


def _first_difference(flat: np.ndarray, shift: int) -> int | None:
    """Most wrong shifts fail early on, so the stretch that is compared grows by steps."""
    for stop in (*(2**n for n in range(6, len(flat).bit_length(), 4)), len(flat)):
        count = min(stop, len(flat) - shift)
        if (differs := (flat[shift : shift + count] != flat[:count]).any(1)).any():
            return int(differs.argmax())
    return None


def staircase(rows: np.ndarray) -> Staircase | None:
    """The pattern that the middle of an integer array follows along its first axis."""
    begin = len(rows) // 3
    middle = rows[begin : len(rows) - begin].astype(np.int64)
    period = period_of(np.diff(middle, axis=0))
    if period is None:
        return None
    step = middle[period] - middle[0]
    return Staircase(Staircase(middle[:period], step)(np.arange(period) - begin), step)


def irregular(what: str) -> Refusal:
    """The refusal for contents that follow no pattern."""
    return Refusal(
        f"{what} follows no pattern that holds at every length",
        "compute it with jnp from jnp.arange(length), without using the length in any other way",
        provisional=True,
    )
