"""Proves, from its expression, that a known mask or index goes on as the traces show it.

An expression is followed back through data movement to the `iota`s in it. What it cannot be followed through,
such as a NumPy array, is judged by its contents in every trace, and the result counts as sampled.
"""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jpulse._convert.graph.primitives import ELEMENTWISE, REDUCTIONS
from jpulse._convert.rules import concrete, ranges
from jpulse._convert.rules.memo import memoized
from jpulse._convert.rules.ranges import FLAT, INF, Range, Region, add, constant, derived, scaled
from jpulse._convert.rules.staircase import staircase
from jpulse._convert.rules.values import Equation, Value

Positions = tuple[Range, ...]  # The index along each of a value's time axes.


def steady(value: Value, length: int) -> Range:
    """What is known of a value away from the signal's ends, and near the diagonal if it has two time axes.

    If that has a period, a trace of this length shows all that the value ever holds there.
    """
    attempts = []
    for margin, reach in _margins(length) if len(value.axes) > 1 else [(length / 3, 0)]:
        region = Region(margin, 0, reach, margin)
        sides = [_in(value, region, later) for later in range(max(len(value.axes), 1))]
        found = derived(sides, sides[0].slopes, min(x.low for x in sides), max(x.high for x in sides))
        if found.period and found.period * 8 <= length and (len(value.axes) < 2 or found.is_invariant):
            return found
        attempts.append(found._replace(period=None))
    return attempts[-1]


def settles(value: Value, later: int, length: int) -> bool:
    """Whether a trace of this length shows the one number that a value holds far to one side of the diagonal.

    That is the side on which time axis number `later` has the later position.
    """
    for margin, reach in _margins(length):
        near = [_in(value, Region(margin, 0, reach, margin), side) for side in (0, 1)]
        repeats = all(x.period and x.period * 8 <= length and x.is_invariant for x in near)
        if repeats and _far(value, later, reach, length).point is not None:
            return True
    return False


def reach(value: Value, later: int, length: int) -> tuple[float, Fraction] | None:
    """The number that a value holds far to one side, and the least distance from which it provably does."""
    if (number := _far(value, later, length / 2, length).point) is None:
        return None
    rates = [rate_of(value, axis) for axis in value.axes]
    step = Fraction(math.gcd(*(x.denominator for x in rates)), math.lcm(*(x.numerator for x in rates)))
    steps = range(-math.ceil(length / 2 / step), math.ceil(length / 2 / step) + 1)
    holds = lambda count: _far(value, later, count * step, length).point == number
    return number, steps[bisect.bisect_left(steps, True, key=holds)] * step


def is_table(value: Value) -> bool:
    """Whether only its contents can tell what a known value holds."""
    return value.equation is None or not _can_follow(value.equation)


def rate_of(value: Value, axis: int) -> Fraction:
    """An axis's frames for each frame of the first streamed argument."""
    sizes, family = value.sizes(axis), value.family
    slope = Fraction(sizes[-1] - sizes[0], family.lengths[-1] - family.lengths[0])
    return Fraction(round(slope * family.pulse), family.pulse) or slope


def _margins(length: int) -> list[tuple[float, float]]:
    """Distances from the ends and from the diagonal that one trace covers together."""
    return [(length / 8, length / 2), (length / 3, length / 4)]


def _far(value: Value, later: int, distance: float | Fraction, length: int) -> Range:
    return _in(value, Region(0, distance, INF, -length / 8), later)  # type: ignore[arg-type]


def _in(value: Value, region: Region, later: int) -> Range:
    def position(number: int, rate: Fraction) -> Range:
        return Range(
            (rate, rate * (number == later and len(value.axes) > 1), Fraction(0)), 0, 0, rate.denominator
        )

    return _range(
        value, region, tuple(position(i, rate_of(value, axis)) for i, axis in enumerate(value.axes))
    )


def _range(value: Value, region: Region, at: Positions) -> Range:
    key = ("range", region, at) if value.varies else "range"
    return memoized(value.facts, key, lambda: _compute(value, region, at))


def _compute(value: Value, region: Region, at: Positions) -> Range:
    if not value.varies:
        return _of_contents(concrete.evaluate(value, 0))
    equation = value.equation
    if equation is None or not _can_follow(equation):
        return _of_table(value, region, at)
    name, inputs = equation.name, equation.inputs
    place = lambda axis: (
        at[value.axes.index(axis)] if axis in value.axes else constant(0, value.shape[axis] - 1)
    )
    if name == "iota":
        return place(equation.params["dimension"])
    if name in ELEMENTWISE:
        return region.apply(equation.eqns[0], [_range(x, region, tuple(map(place, x.axes))) for x in inputs])
    if name in ("concatenate", "pad"):
        return _of_pieces(value, equation, region, at)
    if name == "stack":
        return region.either([_range(x, region, at) for x in inputs], constant(0))
    x = inputs[0]
    if name == "gather":
        indices = _range(inputs[1], region, at)
        table = _range(x, region, ())
        # An index that has run off the table stays on its last row.
        is_past = region.interval(indices)[0] >= max(x.shape) - 1
        looked_up = region.pointwise([table] if is_past else [table, indices], table.low, table.high)
        return looked_up._replace(
            exact=table.exact, crosses=indices.crosses or not (is_past or indices.is_invariant)
        )
    moved = _range(x, region, _moved(value, equation, at))
    if name in ("reshape", "tile"):
        # Entries that were told apart by another axis now take turns along time.
        turns = [
            ranges.rounded(scaled(p, Fraction(1, max(_merged(value, x, i), 1))), 1, 0)
            for i, p in enumerate(at)
        ]
        return derived([moved, *turns], moved.slopes, moved.low, moved.high)
    if name == "reduce_sum":
        return scaled(moved, Fraction(math.prod(x.shape[axis] for axis in equation.params["axes"])))
    return moved


def _can_follow(equation: Equation) -> bool:
    name, (out, *more) = equation.name, equation.outputs
    x = equation.inputs[0] if equation.inputs else out
    if more:
        return False
    if name in ELEMENTWISE or name in ("iota", "broadcast_in_dim", "transpose", "squeeze", "stack", "rev"):
        return name != "squeeze" or len(x.axes) == len(out.axes)
    if name == "gather":
        return not x.axes and len(equation.inputs[1].axes) == len(out.axes)
    if name == "concatenate":
        return all(set(piece.axes) <= set(out.axes) for piece in equation.inputs)
    if name == "tile":
        return not x.axes
    if len(x.axes) != len(out.axes):
        return False
    if name == "reshape":
        before = lambda y: [math.prod(y.shape[:axis]) for axis in y.axes]
        return equation.params["dimensions"] is None and before(x) == before(out)
    if name == "pad":
        return x.axes == out.axes and not any(equation.params["padding_config"][axis][2] for axis in x.axes)
    return (name == "slice" and x.axes == out.axes) or (
        name in REDUCTIONS and name not in ("reduce_prod", "reduce_xor")
    )


def _merged(out: Value, x: Value, number: int) -> int:
    """How many frames of a reshape's or a tile's result make a whole number of its operand's."""
    if not x.axes:
        return x.shape[out.axes[number]]
    return (rate_of(out, out.axes[number]) / rate_of(x, x.axes[number])).numerator


def _moved(out: Value, equation: Equation, at: Positions) -> Positions:
    """Where an entry of a result lies in the first operand."""
    name, params, x = equation.name, equation.params, equation.inputs[0]
    where = dict(zip(out.axes, at))
    if name == "broadcast_in_dim":
        return tuple(where[params["broadcast_dimensions"][axis]] for axis in x.axes)
    if name == "transpose":
        return tuple(where[params["permutation"].index(axis)] for axis in x.axes)
    if name == "slice":
        start = lambda axis: _of_numbers(out, [starts[axis] for starts in equation.each("start_indices")])
        stride = lambda axis: Fraction(int(params["strides"][axis]) if params["strides"] else 1)
        return tuple(add(scaled(where[axis], stride(axis)), start(axis)) for axis in x.axes)
    if name == "rev":
        last = lambda axis: _of_numbers(out, [size - 1 for size in x.sizes(axis)])
        flipped = lambda axis: add(last(axis), scaled(where[axis], Fraction(-1)))
        return tuple(flipped(axis) if axis in params["dimensions"] else where[axis] for axis in x.axes)
    if name == "reshape":
        ratios = [rate_of(x, a) / rate_of(out, b) for a, b in zip(x.axes, out.axes)]
        spread = lambda p, ratio: ranges.rounded(
            scaled(p, ratio),
            1 - 1 / ratio.denominator,
            max(math.ceil(ratio) - 1, ratio.denominator > 1 and ratio.numerator > 1),
        )
        return tuple(p if ratio == 1 else spread(p, ratio) for p, ratio in zip(at, ratios))
    return at if x.axes else ()


def _of_pieces(out: Value, equation: Equation, region: Region, at: Positions) -> Range:
    """A pad or a concatenation: whichever pieces the positions can lie in."""
    options, tests, where = [], [constant(1)], dict(zip(out.axes, at))

    def piece(x: Value, starts: dict[int, Sequence[int]]) -> Range:
        """Adds it to the options if it may be meant, and tells whether it is."""
        inside, shifted = constant(1), dict(where)
        for axis in starts.keys() & where.keys():
            shifted[axis] = add(where[axis], scaled(_of_numbers(out, starts[axis]), Fraction(-1)))
            begun = region.compare("ge", shifted[axis], constant(0))
            inside = region.lesser(
                inside,
                region.lesser(begun, region.compare("lt", shifted[axis], _of_numbers(out, x.sizes(axis)))),
            )
        if inside.point != 0:
            options.append(_range(x, region, tuple(shifted[axis] for axis in x.axes)))
        tests.append(inside)
        return inside

    if equation.name == "pad":
        configs = equation.each("padding_config")
        inside = piece(
            equation.inputs[0], {axis: [config[axis][0] for config in configs] for axis in out.axes}
        )
        if inside.point != 1 or any(
            any(pads) for axis, pads in enumerate(configs[-1]) if axis not in out.axes
        ):
            options.append(_range(equation.inputs[1], region, ()))
    else:
        axis = equation.params["dimension"]
        starts = np.cumsum(
            [[0] * len(out.shapes), *(x.sizes(axis) for x in equation.inputs)], axis=0
        ).tolist()
        for x, start in zip(equation.inputs, starts):
            piece(x, {axis: start})
    return region.either(options or [Range()], derived(tests, FLAT, 0, 1))


def _of_contents(array: np.ndarray) -> Range:
    array = concrete.compact(array)
    if array.dtype.kind == "c" or not array.size:
        return Range(period=1, exact=False)
    found = constant(float(array.min()), float(array.max()))
    return found._replace(exact=found.exact and bool((array.astype(float) * 64 % 1 == 0).all()))


def _of_numbers(like: Value, numbers: Sequence[float], traces: Sequence[int] | None = None) -> Range:
    """A size or a scalar in each trace, which Python has worked out from the length."""
    if len(set(numbers)) == 1:
        return constant(float(numbers[0]))
    lengths, pulse = np.array(like.family.lengths)[traces or slice(None)], like.family.pulse
    slope = Fraction(round((numbers[-1] - numbers[0]) / (lengths[-1] - lengths[0]) * pulse), pulse)
    rest = np.array(numbers, float) - float(slope) * lengths
    if not np.isfinite(rest).all() or np.ptp(rest) > max(float(abs(slope)), 1) * lengths[-1] / 8:
        return Range(period=1, exact=False)
    return Range((slope,) * 3, float(rest.min()), float(rest.max()), 1, bool((rest * 64 % 1 == 0).all()))


def _of_table(value: Value, region: Region, at: Positions) -> Range:
    traces = concrete.affordable(value)
    length = value.family.lengths[traces[-1]]
    operands = {x: steady(x, length) for x in (value.equation.inputs if value.equation else ()) if x.varies}
    crosses = any(found.crosses or (len(x.axes) > 1 and not found.period) for x, found in operands.items())
    if not value.axes:
        extremes = [_of_contents(concrete.evaluate(value, trace)) for trace in traces]
        if not all(math.isfinite(x.low) and math.isfinite(x.high) for x in extremes):
            return Range(period=1, exact=False, crosses=crosses)
        ends = [x.low for x in extremes], [x.high for x in extremes]
        found = region.either([_of_numbers(value, numbers, traces) for numbers in ends], constant(0))
        return found._replace(crosses=crosses, sampled=value.equation is not None)
    if len(value.axes) > 1 or crosses:
        return Range(period=None if crosses else 1, crosses=crosses, sampled=True)
    slope, rest = memoized(value.facts, "trend", lambda: _trend(value, traces))
    trend = scaled(at[0], slope)
    if rest.period:
        trend = derived([trend, ranges.rounded(scaled(at[0], Fraction(1, rest.period)), 0, 0)], *trend[:3])
    return add(trend, rest._replace(period=rest.period and 1, sampled=True))


def _trend(value: Value, traces: Sequence[int]) -> tuple[Fraction, Range]:
    """A signal's slope by its own frames, and what is left over, with its period in those frames."""
    samples = [np.moveaxis(concrete.evaluate(value, trace), value.axis, 0) for trace in traces]
    samples = [x.reshape(len(x), -1) for x in samples if x.size]
    if value.dtype.kind == "c" or not samples or len(longest := samples[-1]) < 2:
        return Fraction(0), Range()
    is_whole = value.dtype.kind in "biu" or np.array_equal(longest, np.round(longest))
    stairs = staircase(longest) if is_whole else None
    if stairs is not None and not np.ptp(stairs.step):
        slope, period = Fraction(int(stairs.step[0]), stairs.period), stairs.period
    else:
        growth = (float(longest[-1, 0]) - float(longest[0, 0])) / (len(longest) - 1)
        slope, period = ranges.simplest(growth) if math.isfinite(growth) else Fraction(0), None
    rests = [x - float(slope) * np.arange(len(x))[:, None] for x in samples]
    middle = lambda x: slice(len(x) // 3, len(x) - len(x) // 3)
    if (
        stairs is not None
        and period
        and not np.array_equal(stairs(np.arange(len(longest))[middle(longest)]), longest[middle(longest)])
    ):
        period = None
    low, high = min(float(x.min()) for x in rests), max(float(x.max()) for x in rests)
    return slope, Range(FLAT, low, high, period, bool(is_whole)) if low <= high else Range()
