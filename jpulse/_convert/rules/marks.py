"""Rules for jpulse's own whole-signal functions, and for those that users have given a rule."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from jpulse import _marks
from jpulse._convert.graph.nodes import Op, Wire
from jpulse._convert.graph.ops import Attention, LinearRecurrence, Rotary, UserRule
from jpulse._convert.jaxprs import structure
from jpulse._convert.refusal import Refusal
from jpulse._convert.rules.framewise import each_frame
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.values import Equation, Value, constant
from jpulse._jax_internals import types_of
from jpulse._ops.gather import Lookup
from jpulse._signal.attention import Attend
from jpulse._signal.custom import Custom
from jpulse._signal.recurrence import Recur
from jpulse._signal.rotary import Rotate


def marked(lowering: Lowering, equation: Equation) -> Sequence[Wire | Value]:
    inputs, (out,), (function, in_axes) = (
        equation.inputs,
        equation.outputs,
        _unmapped(equation.params["function"]),
    )
    axes = [x.axes for x in inputs]
    if len(out.axes) == 1 and equation.params["function"].leaves_alone(axes, out.axis, len(out.shape)):
        return each_frame(lowering, equation)
    if isinstance(function, Custom):
        return _custom(lowering, equation, function, in_axes)
    constant(equation.each("function"), "one of its settings")
    if isinstance(function, Lookup):
        take = lambda data, indices: jnp.take(data, indices, function.axis)
        return _inlined(lowering, equation, _mapped(take, in_axes))
    axis = len(out.shape) + (function.axis if isinstance(function, Recur) else -3)
    if out.axes != (axis,) or in_axes or any(x.axes not in ((), (axis,)) for x in inputs):
        raise Refusal(
            "time is not on the axis where it is expected, or its tables are mapped over",
            "pass signals as [..., time, heads, dim], and put a batch of tables into the heads",
        )
    ops: dict[type, Any] = {Attend: Attention, Rotate: Rotary, Recur: LinearRecurrence}
    return [_signal(lowering, equation, ops[type(function)](function))]


def _unmapped(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """A marked function, and the `in_axes` of each `vmap` around it, outermost first."""
    if not isinstance(function, _marks.Mapped):
        return function, ()
    inner, in_axes = _unmapped(function.function)
    return inner, (function.in_axes, *in_axes)


def _signal(lowering: Lowering, equation: Equation, op: Op) -> Wire:
    (out,), wires = equation.outputs, [lowering.stream(lowering.wire(x)) for x in equation.inputs]
    return lowering.signal(op, wires, out.type(), out.sizes(out.axis))


def _mapped(function: Any, in_axes: Sequence[Any]) -> Any:
    return functools.reduce(jax.vmap, reversed(in_axes), function)


def _inlined(lowering: Lowering, equation: Equation, function: Any) -> list[Value]:
    jaxprs = [jax.make_jaxpr(function)(*types_of(eqn.invars)) for eqn in equation.eqns]
    constant([structure(jaxpr) for jaxpr in jaxprs], "what it does")
    return lowering.call(jaxprs, equation.inputs, equation.site)


def _custom(lowering: Lowering, equation: Equation, rule: Custom, in_axes: Sequence[Any]) -> list[Wire]:
    (x, *others), (out,), axis = equation.inputs, equation.outputs, rule.axis + len(in_axes)
    if any(axes[0] is None for axes in in_axes):
        raise Refusal("a vmap around it leaves its signal unbatched", "broadcast the signal over that batch")
    if x.axes != (axis,) or out.axes != (axis,) or any(other.axes for other in others):
        raise Refusal(
            f"its rule is for time on axis {rule.axis} of its first argument and result, and nowhere else",
            "give custom_stream the right `axis`, and stack several signals into one",
        )
    constant(
        [_unmapped(function)[0].layout for function in equation.each("function")], "one of its arguments"
    )
    growth = lambda sizes: (
        (sizes[-1] - sizes[0]) * lowering.family.pulse / (lowering.lengths[-1] - lowering.lengths[0])
    )
    rate = Fraction(*(max(1, round(growth(value.sizes(axis)))) for value in (out, x)))
    op = UserRule(rule, tuple(in_axes), rate, getattr(rule.fn, "__name__", "custom rule"))
    return [_signal(lowering, equation, op)]
