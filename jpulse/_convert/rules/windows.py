"""Rules for convolutions and pools."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jpulse._convert import concrete
from jpulse._convert.build import replaced
from jpulse._convert.graph import Same, Type, Wire
from jpulse._convert.lowering import Lowering
from jpulse._convert.nodes.convolution import MOST_TAPS, Convolution, TapProducts, phases
from jpulse._convert.nodes.recurrences import identity
from jpulse._convert.nodes.windows import Pool
from jpulse._convert.refusal import Refusal, needs_whole_signal, no_rule
from jpulse._convert.rules.framewise import each_frame
from jpulse._convert.values import Equation, constant


def _padding(equation: Equation, place: int) -> tuple[int, int, tuple[Any, ...]]:
    """Before and after along time, and the padding with none there."""
    paddings = [tuple(tuple(map(int, pair)) for pair in padding) for padding in equation.each("padding")]
    before = constant([padding[place][0] for padding in paddings], "the padding in front")
    others = constant(
        [replaced(padding, place, (0, 0)) for padding in paddings], "the padding of another axis"
    )
    return before, paddings[-1][place][1], others


def _setting(equation: Equation, key: str) -> tuple[int, ...]:
    return constant([tuple(map(int, values)) for values in equation.each(key)], f"its parameter `{key}`")


def convolution(lowering: Lowering, equation: Equation) -> list[Wire]:
    (x, kernel), (out,), params = equation.inputs, equation.outputs, equation.params
    numbers, groups = params["dimension_numbers"], params["feature_group_count"]
    if kernel.axes:
        lowering.wire(kernel)
        why = "its kernel grows with the signal"
        raise Refusal(why, "give the kernel a fixed length", provisional=x.axes == ())
    if x.axis == numbers.lhs_spec[0] and params["batch_group_count"] == 1:
        return each_frame(lowering, equation)
    wire = lowering.stream(lowering.wire(x))
    if x.axis not in numbers.lhs_spec[2:]:
        raise needs_whole_signal("it takes time as its channels", "make time a spatial axis")
    spatial = numbers.lhs_spec[2:].index(x.axis)
    if not out.axes:
        raise Refusal(
            "its result does not grow with the signal", "use a shorter kernel or stride", provisional=True
        )
    before, after, padding = _padding(equation, spatial)
    stride, dilation, up = (
        _setting(equation, key)[spatial] for key in ("window_strides", "rhs_dilation", "lhs_dilation")
    )
    size = kernel.shape[numbers.rhs_spec[2 + spatial]]
    geometry, sizes = (size, stride, dilation, up, before, after), out.sizes(out.axis)
    taps = size // stride if dilation == groups == 1 and size % stride == 0 else -(-size // up)
    as_products = (
        len(x.shape) == 3
        and params["batch_group_count"] == 1
        and jnp.issubdtype(x.dtype, jnp.inexact)
        and taps <= MOST_TAPS
        and (up == 1 or stride == dilation == 1)
    )
    if not as_products:
        op = Convolution(*geometry, {**params, "padding": padding}, spatial)
        return [lowering.signal(op, [wire, lowering.wire(kernel)], out.type(), sizes)]
    (batch, channel, time), (outputs, inputs, tap) = numbers.lhs_spec, numbers.rhs_spec
    ordered = lowering.transpose(lowering.wire(kernel), (tap, inputs, outputs))
    shape = (-(-size // up), kernel.shape[inputs], up, kernel.shape[outputs])
    operands = [
        lowering.transpose(wire, (batch, time, channel)),
        lowering.each_frame(phases, [ordered], shape, up),
    ]
    kind = Type((x.shape[batch], 1, kernel.shape[outputs]), out.dtype, 1)
    result = lowering.signal(TapProducts(*geometry, groups, params["precision"]), operands, kind, sizes)
    return [lowering.transpose(result, np.argsort([numbers.out_spec[i] for i in (0, 2, 1)]).tolist())]


def pool(lowering: Lowering, equation: Equation) -> Sequence[Wire]:
    (x, *initial), (out, *more), params = equation.inputs, equation.outputs, equation.params
    if more:
        raise no_rule("a pool over several arrays at once")
    axis = x.axis
    lowering.wire(x, folded=True)
    if len(set(map(tuple, equation.each("window_dimensions")))) > 1 or not out.axes:
        refusal = needs_whole_signal("its window grows with the signal", "give the window a fixed length")
        refusal.provisional = not out.axes
        raise refusal
    keys = ("window_dimensions", "window_strides", "window_dilation", "base_dilation")
    settings = [_setting(equation, key) for key in keys]
    (size, stride, dilation, up), (before, after, padding) = (
        (s[axis] for s in settings),
        _padding(equation, axis),
    )
    if x.fold > 1 and (size, stride, up, before, after) == (1, 1, 1, 0, 0):
        return each_frame(lowering, equation)
    fill = concrete.scalar(initial[0]) if initial else identity(equation.name, x.dtype)
    if up > 1:
        raise no_rule("a pool with a dilated base")
    wire, extra = lowering.stream(lowering.wire(x)), list(map(lowering.wire, initial))
    if fill is None:
        # A read can only fill in a constant, so an initial value that is an argument is padded on.
        frame = lowering.reshape(extra[0], (1,) * len(x.shape))
        sizes = [size + before + pads[axis][1] for size, pads in zip(x.sizes(axis), equation.each("padding"))]
        wire = lowering.prefix(wire, before, frame) if before > 0 else lowering.shift(wire, -before)
        wire, before, after, fill = lowering.resize(wire, sizes, frame), 0, 0, np.zeros((), x.dtype)
    geometry = (settings, padding, str(params.get("jaxpr")))
    primitive, own = equation.eqns[0].primitive, {**params, "padding": padding}
    op = Pool(size, stride, dilation, 1, before, after, primitive, own, geometry, Same(fill))
    return [lowering.signal(op, [wire, *extra], out.type(), out.sizes(axis))]
