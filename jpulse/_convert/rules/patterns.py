"""Builds a known signal from its contents, if they go on for ever in a regular way."""

import numpy as np

from jpulse._convert.graph.nodes import Type, Wire
from jpulse._convert.graph.ops import Periodic, Position
from jpulse._convert.graph.pieces import TIME
from jpulse._convert.jaxprs import Contents
from jpulse._convert.rules import sampling
from jpulse._convert.rules.builder import Builder, replaced
from jpulse._convert.rules.staircase import Staircase, irregular, period_of, staircase
from jpulse._convert.rules.values import Value


def signal(lowering: Builder, value: Value) -> Wire:
    """A known signal that counts evenly, or repeats between a fixed beginning and a fixed end."""
    axis, sizes = value.axis, value.sizes(value.axis)
    samples = [np.moveaxis(array, axis, 0) for _, array in sampling.samples(value)]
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
            or Contents(x[:head]) != Contents(first)
            or Contents(x[len(x) - tail :]) != Contents(last)
        ):
            raise irregular("a constant")
    cycle = Periodic(Contents(frames(np.roll(table, -head, 0))))
    wire = lowering.signal(cycle, [], value.type(), [size - head - tail for size in sizes])
    wire = lowering.prefix(wire, head, lowering.constant(frames(first)))
    return lowering.resize(wire, sizes, lowering.constant(frames(last)))


def _counting(lowering: Builder, value: Value, samples: list[np.ndarray]) -> Wire:
    """A staircase, such as `np.arange(n) // 2`, or an even count in floats, such as `np.arange(n) / rate`."""
    axis, sizes = value.axis, value.sizes(value.axis)
    # Far out, floats are too coarse to read the pattern from, so they only have to agree with it.
    shown = sizes[value.family.lengths.index(sampling.shown(value))]
    longest = next(x for x in samples if len(x) <= shown)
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
        peak, eps = np.abs(expected).max(initial=0), np.finfo(x.dtype).eps if x.dtype.kind == "f" else 0
        rounding = 0 if exact and peak * eps <= 2 else 4 * eps * peak
        # The part that two traces share must be identical, or else the step depends on the length.
        if Contents(x) != Contents(samples[0][: len(x)]) or np.any(np.abs(x - expected) > rounding):
            raise irregular("a constant")
    ones = (1,) * len(value.shape)
    shape = replaced(value.shape, axis, TIME)
    if stairs.period == 1 and exact and np.ptp(stairs.rows) == np.ptp(stairs.step) == 0:
        count = Position(int(stairs.rows.flat[0]), int(stairs.step.flat[0]))
        return lowering.signal(count, [], value.type(), sizes)
    cycles = lowering.signal(Position(over=stairs.period), [], Type(ones, value.dtype, axis), sizes)
    rows = lowering.signal(Periodic(Contents(frames(stairs.rows))), [], value.type(), sizes)
    return lowering.each_frame(_climb, [rows, cycles, lowering.constant(frames(stairs.step[None]))], shape)


def _climb(rows: np.ndarray, cycles: np.ndarray, step: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return rows + cycles * step
