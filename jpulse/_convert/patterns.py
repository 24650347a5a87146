"""Recognises, from their contents, known arrays that go on for ever in a regular way."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from jpulse._convert import concrete
from jpulse._convert.build import TIME, replaced
from jpulse._convert.graph import Same, Type, Wire
from jpulse._convert.nodes.positions import Periodic, Position
from jpulse._convert.refusal import Refusal
from jpulse._convert.values import Value

if TYPE_CHECKING:
    from jpulse._convert.lowering import Lowering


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
    ruled_out = 0
    for period in np.flatnonzero((flat[1 : len(rows) // 3 + 1] == flat[0]).all(1)) + 1:
        if period <= ruled_out:
            continue
        # Most wrong candidates fail early on, so the stretch that is compared grows by steps.
        for stop in (*(2**n for n in range(6, len(flat).bit_length(), 4)), len(flat)):
            count = min(stop, len(flat) - period)
            differs = (flat[period : period + count] != flat[:count]).any(1)
            if differs.any():
                # A stretch with two periods, and as long as their sum, also has their common divisor for one.
                ruled_out = max(ruled_out, int(differs.argmax()))
                break
        else:
            return int(period)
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


def signal(lowering: "Lowering", value: Value) -> Wire:
    """A known signal that counts evenly, or repeats between a fixed beginning and a fixed end."""
    axis, sizes = value.axis, value.sizes(value.axis)
    samples = [np.moveaxis(array, axis, 0) for _, array in concrete.samples(value)]
    frames = lambda rows: np.moveaxis(rows, 0, axis)
    longest = samples[0]
    begin = len(longest) // 3
    period = period_of(longest[begin : len(longest) - begin])
    if period is None:
        return _counting(lowering, value, samples)
    table = np.roll(longest[begin : begin + period], begin, 0)
    regular = lambda count: table[np.arange(count) % period]
    odd = [np.flatnonzero((x != regular(len(x))).reshape(len(x), -1).any(1)) for x in samples if len(x)]
    head = int(odd[0][odd[0] < begin].max(initial=-1)) + 1
    tail = max(len(x) - int(at[at >= head].min(initial=len(x))) for x, at in zip(samples, odd))
    first, last = longest[:head], longest[len(longest) - tail :]
    for x in samples:
        if (
            tail > begin
            or len(x) < head + tail
            or Same(x[:head]) != Same(first)
            or Same(x[len(x) - tail :]) != Same(last)
        ):
            raise irregular("a constant")
    cycle = Periodic(Same(frames(np.roll(table, -head, 0))))
    wire = lowering.signal(cycle, [], value.type(), [size - head - tail for size in sizes])
    wire = lowering.prefix(wire, head, lowering.constant(frames(first)))
    return lowering.resize(wire, sizes, lowering.constant(frames(last)))


def _counting(lowering: "Lowering", value: Value, samples: list[np.ndarray]) -> Wire:
    """A staircase, such as `np.arange(n) // 2`, or an even count in floats, such as `np.arange(n) / rate`."""
    axis, sizes, longest = value.axis, value.sizes(value.axis), samples[0]
    frames = lambda rows: np.moveaxis(rows, 0, axis).astype(value.dtype)
    if value.dtype.kind not in "iuf" or len(longest) < 2:
        raise irregular("a constant")
    stairs = staircase(longest) if np.array_equal(longest, np.round(longest)) else None
    exact = stairs is not None
    stairs = stairs or Staircase(
        longest[:1].astype(float), (longest[-1].astype(float) - longest[0]) / (len(longest) - 1)
    )
    for x in samples:
        expected = stairs(np.arange(len(x)))
        rounding = 0 if exact or value.dtype.kind != "f" else 2 * np.finfo(value.dtype).eps
        # The part that two traces share must be identical, or else the step depends on the length.
        if Same(x) != Same(longest[: len(x)]) or np.any(
            np.abs(x - expected) > rounding * np.abs(longest).max()
        ):
            raise irregular("a constant")
    ones = (1,) * len(value.shape)
    shape = replaced(value.shape, axis, TIME)
    if stairs.period == 1 and exact and np.ptp(stairs.rows) == np.ptp(stairs.step) == 0:
        count = Position(int(stairs.rows.flat[0]), int(stairs.step.flat[0]))
        return lowering.signal(count, [], value.type(), sizes)
    cycles = lowering.signal(Position(over=stairs.period), [], Type(ones, value.dtype, axis), sizes)
    rows = lowering.signal(Periodic(Same(frames(stairs.rows))), [], value.type(), sizes)
    return lowering.each_frame(_climb, [rows, cycles, lowering.constant(frames(stairs.step[None]))], shape)


def _climb(rows: np.ndarray, cycles: np.ndarray, step: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return rows + cycles * step
