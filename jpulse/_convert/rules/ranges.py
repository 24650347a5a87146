"""Arithmetic on what is known of an expression of position, over a whole region of positions at once.

Time is counted in frames of the first streamed argument. A pair of positions in a signal is three numbers:
the earlier position, the distance to the later one, and the distance from there to the end.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jpulse._convert.rules import concrete

INF = math.inf
FLAT = (Fraction(0),) * 3

# Rounding in floats is bounded up to this many frames. An array with two such axes has 2**36 entries.
_FLOAT_REACH = 2**18
_STEEPEST = 2**7  # An int32 that grows faster overflows within 2**24 frames.
_RISING = frozenset("atan cbrt erf exp exp2 expm1 log log1p log2 logistic sinh sqrt tanh".split())


class Range(NamedTuple):
    """Every entry is `slopes . (position, distance, rest)` plus something from `low` to `high`.

    Attributes:
        period: that something repeats after so many frames, if this is known.
        exact: no rounding has entered it.
        crosses: it compares numbers that pass one another somewhere in the region.
        sampled: it rests on contents that were seen in traces, and not proved.
    """

    slopes: tuple[Fraction, ...] = FLAT
    low: float = -INF
    high: float = INF
    period: int | None = None
    exact: bool = True
    crosses: bool = False
    sampled: bool = False

    @property
    def is_invariant(self) -> bool:
        """Whether it has no trend along time, at any one distance."""
        return not self.slopes[0] and not self.slopes[2]

    @property
    def point(self) -> float | None:
        return self.low if self.low == self.high and self.slopes == FLAT else None


def constant(low: float, high: float | None = None) -> Range:
    high = low if high is None else high
    is_coarse = all(abs(x) < 2**24 and float(x * 64).is_integer() for x in (low, high))
    return Range(FLAT, low, high, 1, is_coarse) if low <= high else Range(period=1, exact=False)


def derived(
    operands: Sequence[Range], slopes: Sequence[Fraction], low: float, high: float, repeats: Any = True
) -> Range:
    """The result of an op on these operands. It repeats if they all do, unless told otherwise."""
    periods = [x.period for x in operands]
    return Range(
        tuple(slopes),
        -INF if math.isnan(low) else low,
        INF if math.isnan(high) else high,
        math.lcm(*periods) if repeats and None not in periods else None,  # type: ignore[arg-type]
        all(x.exact for x in operands),
        any(x.crosses for x in operands),
        any(x.sampled for x in operands),
    )


def add(a: Range, b: Range) -> Range:
    return derived([a, b], [x + y for x, y in zip(a.slopes, b.slopes)], a.low + b.low, a.high + b.high)


def scaled(x: Range, factor: Fraction) -> Range:
    low, high = sorted((x.low * factor, x.high * factor)) if factor else (0, 0)
    return x._replace(slopes=tuple(slope * factor for slope in x.slopes), low=low, high=high)


def rounded(x: Range, down: float, up: float) -> Range:
    """`x`, moved to a whole number by at most so much each way."""
    period = x.period and math.lcm(x.period, x.slopes[0].denominator) if x.exact or x.is_invariant else None
    low, high = x.low - down, x.high + up
    if x.slopes == FLAT:
        low, high = float(np.ceil(low)), float(np.floor(high))
    return x._replace(low=low, high=high, period=period, exact=True)


def simplest(number: float) -> Fraction:
    """The number, or a plain fraction from which it differs only by rounding."""
    plain = Fraction(number).limit_denominator(2**12)
    return plain if abs(plain - Fraction(number)) <= abs(number) * 2**-21 else Fraction(number)


class Region(NamedTuple):
    """The least position, the least and greatest distance, and the least rest."""

    position: float
    near: float
    far: float
    rest: float

    def interval(self, x: Range) -> tuple[float, float]:
        low, high = x.low, x.high
        for slope, ends in zip(x.slopes, ((self.position, INF), (self.near, self.far), (self.rest, INF))):
            if slope:
                low, high = low + min(slope * end for end in ends), high + max(slope * end for end in ends)
        return -INF if math.isnan(low) else low, INF if math.isnan(high) else high

    def pointwise(self, operands: Sequence[Range], low: float, high: float) -> Range:
        """Any function of these operands, with values in this interval."""
        result = derived(operands, FLAT, low, high, all(x.is_invariant for x in operands))
        return (
            result._replace(period=1, exact=constant(low).exact)
            if low == high
            else result._replace(exact=False)
        )

    def either(self, options: Sequence[Range], choice: Range) -> Range:
        """One of the options, whichever `choice` picks."""
        if len({x.slopes for x in options}) == 1:
            lows, highs = [x.low for x in options], [x.high for x in options]
            return derived([*options, choice], options[0].slopes, min(lows), max(highs))
        lows, highs = zip(*map(self.interval, options))  # type: ignore[assignment]
        return self.pointwise([*options, choice], min(lows), max(highs))

    def compare(self, name: str, a: Range, b: Range) -> Range:
        difference = add(a, scaled(b, Fraction(-1)))
        low, high = self.interval(difference)
        signs = [sign for sign, occurs in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if occurs]
        outcomes = [float(concrete.ELEMENTWISE[name](sign, 0)) for sign in signs]
        result = self.pointwise([difference], min(outcomes), max(outcomes))._replace(exact=True)
        offset, (early, _, late) = max(-difference.low, difference.high), difference.slopes
        # They may pass at a fixed share of the length, as every trace then shows.
        is_shown = early * late < 0 and offset < min(abs(early), abs(late)) * self.position
        passes = result.point is None and not difference.is_invariant and offset < INF and not is_shown
        return result._replace(crosses=result.crosses or passes)

    def greater(self, a: Range, b: Range) -> Range:
        for x, other in ((a, b), (b, a)):
            if (choice := self.compare("ge", x, other)).point:
                return x._replace(sampled=choice.sampled)
        if a.slopes == b.slopes:
            return derived([a, b], a.slopes, max(a.low, b.low), max(a.high, b.high))
        low, high = map(max, self.interval(a), self.interval(b))
        return self.pointwise([a, b, choice], low, high)

    def lesser(self, a: Range, b: Range) -> Range:
        negated = lambda x: scaled(x, Fraction(-1))
        return negated(self.greater(negated(a), negated(b)))

    def apply(self, eqn: Any, operands: Sequence[Range]) -> Range:
        """An elementwise primitive."""
        name, dtype, points = eqn.primitive.name, eqn.outvars[0].aval.dtype, [x.point for x in operands]
        at = lambda *numbers: _evaluated(eqn, numbers)
        if dtype.kind == "c" or any(x.aval.dtype.kind == "c" for x in eqn.invars):
            return self.pointwise(operands, -INF, INF)
        if None not in points:
            return self.pointwise(operands, at(*points), at(*points))
        result = self._apply(name, eqn, operands, at)
        if result is None:
            return self.pointwise(operands, *((0, 1) if dtype == np.bool_ else (-INF, INF)))
        if jnp.issubdtype(dtype, jnp.floating):
            return (
                result
                if name not in ("add", "sub", "mul", "div", "convert_element_type")
                else _in_floats(result, dtype)
            )
        if dtype == np.bool_ or (
            dtype.itemsize >= 4 and dtype.kind == "i" and max(map(abs, result.slopes)) <= _STEEPEST
        ):
            return result
        low, high = self.interval(result)
        fits = jnp.iinfo(dtype).min <= low and (high <= jnp.iinfo(dtype).max or dtype.itemsize >= 4)
        return (
            result
            if fits and max(map(abs, result.slopes)) <= _STEEPEST
            else self.pointwise([result], -INF, INF)
        )

    def _apply(
        self, name: str, eqn: Any, operands: Sequence[Range], at: Callable[..., float]
    ) -> Range | None:
        (x, *others), dtype = operands, eqn.outvars[0].aval.dtype
        is_float = jnp.issubdtype(dtype, jnp.floating)
        negated = lambda y: scaled(y, Fraction(-1))
        if name in ("copy", "stop_gradient", "name"):
            return x
        if name == "convert_element_type":
            if dtype == np.bool_:
                return self.compare("ne", x, constant(0))
            return (
                x
                if is_float or not jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating)
                else self._truncated(x, 1)
            )
        if name in ("add", "add_any", "sub", "neg"):
            return negated(x) if name == "neg" else add(x, negated(others[0]) if name == "sub" else others[0])
        if name in ("eq", "ne", "lt", "le", "gt", "ge"):
            return self.compare(name, *operands)
        if name == "max" or (name == "or" and dtype == np.bool_):
            return self.greater(*operands)
        if name == "min" or (name == "and" and dtype == np.bool_):
            return self.lesser(*operands)
        if name == "not" and dtype == np.bool_:
            return add(constant(1), negated(x))
        if name == "clamp":
            return self.lesser(self.greater(others[0], x), others[1])
        if name == "abs":
            return self.greater(self.greater(x, negated(x)), constant(0))
        if name == "sign":
            return add(self.compare("gt", x, constant(0)), negated(self.compare("lt", x, constant(0))))
        if name == "select_n":
            chosen = None if x.point is None else others[int(x.point)]
            return (
                self.either(others, x)
                if chosen is None
                else chosen._replace(sampled=chosen.sampled or x.sampled)
            )
        if name in ("floor", "ceil", "round"):
            return rounded(x, *{"floor": (_BELOW_1, 0), "ceil": (0, _BELOW_1), "round": (0.5, 0.5)}[name])
        if name == "mul":
            return self._product(*operands)
        if name in ("div", "rem", "shift_right_arithmetic"):
            return self._divided(name, x, others[0], is_float)
        if name in _RISING or (name == "integer_pow" and eqn.params["y"] > 0 and eqn.params["y"] % 2):
            return self.pointwise([x], *map(at, self.interval(x))) if is_float else None
        if name == "square" or (name == "integer_pow" and eqn.params["y"] > 0):
            low, high = self.interval(x)
            power = eqn.params.get("y", 2)
            return self.pointwise([x], max(low, -high, 0) ** power, max(-low, high) ** power)
        return self.pointwise([x], -1, 1) if name in ("sin", "cos") else None

    def _product(self, a: Range, b: Range) -> Range:
        for x, factor in ((a, b), (b, a)):
            if factor.point is not None and math.isfinite(factor.point):
                plain = simplest(factor.point) if x.slopes != FLAT else Fraction(factor.point)
                return scaled(derived([x, factor], x.slopes, x.low, x.high), plain) if plain else factor
        corners = [x * y if x and y else 0 for x in self.interval(a) for y in self.interval(b)]
        return self.pointwise([a, b], min(corners), max(corners))

    def _truncated(self, x: Range, gap: float) -> Range:
        """Rounds towards zero a number whose fraction is less than `gap`."""
        low, high = self.interval(x)
        gap = min(gap, _BELOW_1)
        result = rounded(x, gap * (high > 0), gap * (low < 0))
        changes_sign = low < 0 < high and not x.is_invariant
        return result._replace(period=None, crosses=True) if changes_sign else result

    def _divided(self, name: str, x: Range, by: Range, is_float: bool) -> Range | None:
        divisor = 2**by.point if name == "shift_right_arithmetic" and by.point is not None else by.point
        if not divisor or not math.isfinite(divisor):
            return x if name == "div" and x.point == 0 else None
        quotient = scaled(derived([x, by], x.slopes, x.low, x.high), simplest(1 / divisor))
        if is_float:
            quotient = quotient._replace(exact=quotient.exact and constant(1 / divisor).exact)
            if name == "div":
                return quotient
        gap = 1 if is_float else 1 - 1 / abs(divisor)
        whole = (
            rounded(quotient, gap, 0) if name == "shift_right_arithmetic" else self._truncated(quotient, gap)
        )
        if name != "rem":
            return whole
        low, high = self.interval(x)
        return derived([whole], FLAT, -abs(divisor) * gap * (low < 0), abs(divisor) * gap * (high > 0))


_BELOW_1 = 1 - 2**-30


def _evaluated(eqn: Any, numbers: Sequence[Any]) -> float:
    with np.errstate(all="ignore"):
        operands = [np.asarray(number).astype(x.aval.dtype) for number, x in zip(numbers, eqn.invars)]
    return float(concrete.apply(eqn, operands)[0])


def _in_floats(x: Range, dtype: Any) -> Range:
    """`x` after an op that may round."""
    if x.exact and dtype.itemsize >= 4:
        return x
    size = float(sum(map(abs, x.slopes))) * _FLOAT_REACH
    widened = lambda end, way: (
        end + way * float(jnp.finfo(dtype).eps) * (size + abs(end)) if abs(end) < INF else end
    )
    period = x.period if x.is_invariant else None
    return x._replace(low=widened(x.low, -1), high=widened(x.high, 1), period=period, exact=False)
