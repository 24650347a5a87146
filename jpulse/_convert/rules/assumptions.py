"""Checks, as a stream runs, that the scores under a finite mask stay out of its reach.

A stream never computes the scores outside its band. It bounds them from the greatest queries and keys so far.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.graph.nodes import Type, Wire
from jpulse._convert.graph.ops import Assume
from jpulse._convert.graph.pieces import TIME
from jpulse._convert.graph.primitives import LAYOUT
from jpulse._convert.refusal import Refusal, quoted
from jpulse._convert.rules import concrete, sampling
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.operands import Operand
from jpulse._convert.rules.values import Value

Term = tuple[Value, float]  # A value, and the factor with which it is added to a masked score.
Bound = list[tuple[float, tuple[Wire, ...]]]  # A sum of products of factors and running maxima.

_UNCHANGED = (*LAYOUT, "convert_element_type", "copy", "stop_gradient", "reduce_max", "reduce_min", "slice")
_ROUNDING = 2**-6  # Sums as large as the mask may be this far off, in bfloat16.
_WITHIN_ONE = ("tanh", "logistic", "sin", "cos", "erf", "sign")


class Assumption(NamedTuple):
    """Outside the band, `mask` plus the terms is at most `-margin`."""

    mask: float
    margin: float
    terms: tuple[Term, ...]


def check(
    lowering: Lowering,
    result: Wire,
    assumptions: Sequence[Assumption],
    bounds: Mapping[Value, Bound] | None = None,
) -> None:
    """Has a stream that needs `result` stop once an assumption fails. Some terms' `bounds` may be given."""
    for assumption in assumptions:
        key = ("check", assumption, tuple(bounds or ()))
        facts = assumption.terms[0][0].facts if assumption.terms else {}
        if key not in facts:
            facts[key] = _check(lowering, assumption, bounds or {})
        lowering.checks.setdefault(result.node, []).extend(facts[key])


def _check(lowering: Lowering, assumption: Assumption, given: Mapping[Value, Bound]) -> list[Wire]:
    total: Bound = []
    for value, factor in assumption.terms:
        total += times(
            abs(factor), given[value] if value in given else above(lowering, value, int(np.sign(factor)))
        )
    fixed = sum(factor for factor, wires in total if not wires)
    limit = -assumption.mask * (1 - _ROUNDING) - assumption.margin - fixed
    repair = "mask with -inf, or with a lower value, and let each frame see at least one key"
    if not limit >= 0:
        raise Refusal(f"its scores come within reach of the mask's value, {assumption.mask:g}", repair)
    inputs = list(dict.fromkeys(wire for _, wires in total for wire in wires))
    if not inputs:
        return []
    terms = tuple((float(factor), tuple(map(inputs.index, wires))) for factor, wires in total if wires)
    message = (
        f"The stream has stopped: under a mask of {assumption.mask:g}, a frame has no visible key or the "
        "scores come within reach of that value, so the result would depend on frames outside the window."
        f"{quoted(lowering.site.line() if lowering.site else None)}\n  Repair: {repair}."
    )
    return [lowering.fixed(Assume(float(limit), terms, message), inputs, Type((), np.dtype(bool)))]


def times(factor: float, bound: Bound) -> Bound:
    return [(factor * own, wires) for own, wires in bound if factor * own]


def peak(lowering: Lowering, wire: Wire, sign: int, over: Sequence[int] = ()) -> Bound:
    """The greatest of `sign * x` so far, or with a sign of 0 of its norm `over` some axes, and at least 0."""
    shape, wire = [TIME] * wire.node.is_signal, lowering.stream(wire)
    settings = int(sign), tuple(over), wire.type.axis
    return [(1.0, (lowering.each_frame(_peak, [wire], shape, *settings, dtype=np.dtype(np.float32)),))]


def _peak(x: Any, shape: Any, sign: int, over: tuple[int, ...], time: int | None) -> Any:
    x = lax.stop_gradient(x)
    x = (x if sign else jnp.abs(x)).astype(np.float32)
    x = sign * x if sign else jnp.sqrt(jnp.square(x).sum(over, keepdims=True)) if over else x
    return x.max([axis for axis in range(x.ndim) if axis != time], initial=0)


def above(lowering: Lowering, value: Value, sign: int) -> Bound:
    """A bound, at least 0, on `sign * value` over all frames so far. With a sign of 0, on its magnitude."""
    if (key := ("above", sign)) not in value.facts:
        value.facts[key] = _above(lowering, value, sign)
    return value.facts[key]


def _above(lowering: Lowering, value: Value, sign: int) -> Bound:
    greatest = lambda x: float((sign * x.astype(float) if sign else np.abs(x)).max(initial=0))
    if value.dtype == np.bool_:
        return [(1.0, ())] if sign >= 0 else []
    if (number := sampling.scalar(value)) is not None:
        return times(greatest(number), [(1.0, ())])
    if value.known and (not value.axes or (len(value.axes) > 1 and value.arrays is not None)):
        return times(max(greatest(concrete.compact(x)) for _, x in sampling.samples(value)), [(1.0, ())])
    if len(value.axes) < 2:
        return peak(lowering, lowering.wire(value), sign)
    name, inputs = (value.equation.name, value.equation.inputs) if value.equation else ("", ())
    of = lambda place, sign=sign: above(lowering, inputs[place], sign)
    product = lambda a, b: [(x * y, xs + ys) for x, xs in a for y, ys in b]
    if name in _UNCHANGED or (name == "gather" and not inputs[0].axes):
        return of(0)
    if name in ("add", "sub", "neg"):
        return of(0, -sign) if name == "neg" else of(0) + of(1, -sign if name == "sub" else sign)
    if name in ("select_n", "max", "min", "clamp", "concatenate", "stack"):
        return [term for place in range(name == "select_n", len(inputs)) for term in of(place)]
    if name in _WITHIN_ONE:
        return [(1.0, ())]
    if name in ("abs", "square", "integer_pow", "sqrt"):
        power = 1 if name in ("abs", "sqrt") else value.equation.params.get("y", 2)  # type: ignore[union-attr]
        if sign < 0 and (name != "integer_pow" or power % 2 == 0):
            return []
        bound: Bound = [(1.0, ())]
        for _ in range(power):
            bound = product(bound, of(0, 0))
        if power >= 0:
            return bound + [(1.0, ())] * (name == "sqrt")
    if name == "mul":
        return product(of(0, 1), of(1)) + product(of(0, -1), of(1, -sign)) if sign else product(of(0), of(1))
    if name == "div":
        number = sampling.scalar(inputs[1])
        if number:
            return times(1 / abs(float(number)), of(0, sign * int(np.sign(number))))
        return product(of(0, 0), _inverse(lowering, inputs[1]))
    if name == "reduce_sum":
        return times(math.prod(inputs[0].shape) / math.prod(value.shape), of(0))
    if name == "dot_general" and value.equation and all(len(x.axes) < 2 for x in inputs):
        sides = [Operand(value.equation, side) for side in (0, 1)]
        return product(*(peak(lowering, lowering.wire(x.value), 0, x.contracted) for x in sides))
    raise _unbounded()


def _inverse(lowering: Lowering, value: Value) -> Bound:
    """A bound on the magnitude of `1 / value`."""
    if len(value.axes) < 2:
        wire = lowering.wire(value)
        shape = [TIME if axis == wire.type.axis else n for axis, n in enumerate(wire.type.shape)]
        return peak(lowering, lowering.each_frame(_reciprocal, [wire], shape), 0)
    if equation := value.made_by(*LAYOUT, "convert_element_type"):
        return _inverse(lowering, equation.inputs[0])
    if equation := value.made_by("mul"):
        a, b = (_inverse(lowering, x) for x in equation.inputs)
        return [(x * y, xs + ys) for x, xs in a for y, ys in b]
    raise _unbounded()


def _reciprocal(x: Any, shape: Any) -> Any:
    return 1 / lax.stop_gradient(x)


def _unbounded() -> Refusal:
    return Refusal(
        "a finite mask is added to scores that have no known bound, so it may not hide them",
        "add -inf, or apply the mask with jnp.where",
    )
