"""Rules for convolutions and pools."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jpulse import _tuning
from jpulse._convert.graph.nodes import Type, Wire
from jpulse._convert.graph.operations import operation
from jpulse._convert.graph.ops import identity
from jpulse._convert.graph.windows import Convolution, Convolution1D, Pool
from jpulse._convert.jaxprs import Contents
from jpulse._convert.refusal import Refusal, needs_whole_signal, no_rule
from jpulse._convert.rules import sampling
from jpulse._convert.rules.builder import replaced, shape_of
from jpulse._convert.rules.framewise import each_frame
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.values import Equation, constant

_COMBINERS: dict[str, Any] = {
    **{"add": lax.add, "mul": lax.mul, "max": lax.max, "min": lax.min},
    **{"and": lax.bitwise_and, "or": lax.bitwise_or},
}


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
        and taps <= _tuning.MOST_TAPS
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
        lowering.each_frame(_by_phase, [ordered], shape, up),
    ]
    kind = Type((x.shape[batch], 1, kernel.shape[outputs]), out.dtype, 1)
    result = lowering.signal(Convolution1D(*geometry, groups, params["precision"]), operands, kind, sizes)
    return [lowering.transpose(result, np.argsort([numbers.out_spec[i] for i in (0, 2, 1)]).tolist())]


def _by_phase(kernel: Any, shape: Sequence[int], up: int) -> Any:
    """`[taps, in, out]` as `Convolution1D` takes it."""
    steps, (size, inputs, outputs) = shape[0], kernel.shape
    if up == 1:
        return kernel.reshape(shape)
    padded = lax.pad(kernel, np.zeros((), kernel.dtype), [(steps * up - size, 0, 0), (0, 0, 0), (0, 0, 0)])
    return padded.reshape(steps, up, inputs, outputs)[:, ::-1].transpose(0, 2, 1, 3)


def _absorbs_repeats(equation: Equation, initial: np.ndarray | None) -> bool:
    """Whether a pool gives the same however often its initial value enters, which JAX leaves open."""
    body = equation.params["jaxpr"]
    if _combiner(equation) in ("max", "min", "and", "or"):
        return True
    if initial is None or body.consts:
        return False
    with jax.core.eval_context():
        return Contents(np.asarray(jaxpr_as_fun(body)(initial, initial)[0])) == Contents(initial)


def pool(lowering: Lowering, equation: Equation) -> Sequence[Wire]:
    (x, *initial), (out, *more) = equation.inputs, equation.outputs
    if more:
        raise no_rule("a pool over several arrays at once")
    axis = x.axis
    fold = lowering.fold_of(x)
    if len(set(map(tuple, equation.each("window_dimensions")))) > 1 or not out.axes:
        repair = "give the window a fixed length"
        raise needs_whole_signal("its window grows with the signal", repair, provisional=not out.axes)
    keys = ("window_dimensions", "window_strides", "window_dilation", "base_dilation")
    settings = [_setting(equation, key) for key in keys]
    (size, stride, dilation, up), (before, after, padding) = (
        (s[axis] for s in settings),
        _padding(equation, axis),
    )
    if fold > 1 and (size, stride, up, before, after) == (1, 1, 1, 0, 0):
        return each_frame(lowering, equation)
    fill = sampling.scalar(initial[0]) if initial else identity(equation.name, x.dtype)
    if up > 1:
        raise no_rule("a pool with a dilated base")
    is_padded = any(max(pads[axis]) > 0 for pads in equation.each("padding"))
    if initial and is_padded and not _absorbs_repeats(equation, fill):
        raise Refusal(
            "its initial value is not neutral, and JAX leaves open how often that enters a padded window",
            "start from the neutral value, and combine the result with the other",
        )
    wire, extra = lowering.stream(lowering.wire(x)), list(map(lowering.wire, initial))
    if fill is None:
        # A read can only fill in a constant, so an initial value that is an argument is padded on.
        frame = lowering.reshape(extra[0], (1,) * len(x.shape))
        sizes = [size + before + pads[axis][1] for size, pads in zip(x.sizes(axis), equation.each("padding"))]
        wire = lowering.prefix(wire, before, frame) if before > 0 else lowering.shift(wire, -before)
        wire, before, after, fill = lowering.resize(wire, sizes, frame), 0, 0, np.zeros((), x.dtype)
    reduce = operation([eqn.replace(params={**eqn.params, "padding": padding}) for eqn in equation.eqns])
    op = Pool(size, stride, dilation, 1, before, after, reduce, Contents(fill))
    name = _combiner(equation)
    if name is None or (sampling.scalar(initial[0]) == identity(name, x.dtype)):
        return [lowering.signal(op, [wire, *extra], out.type(), out.sizes(axis))]
    # On a chunk as short as the window, XLA may take the initial value for neutral and drop it.
    neutral = lowering.constant(identity(name, x.dtype))
    pooled = lowering.signal(op, [wire, neutral], out.type(), out.sizes(axis))
    return [lowering.each_frame(_combined, [pooled, *extra], shape_of(pooled), name)]


def _combiner(equation: Equation) -> str | None:
    """The one primitive that a general pool's body applies to its two operands, if it is a usual one."""
    body = equation.params.get("jaxpr")
    if (
        body is None
        or len(body.eqns) != 1
        or list(body.eqns[0].invars) not in (body.invars, body.invars[::-1])
    ):
        return None
    return name if (name := body.eqns[0].primitive.name) in _COMBINERS else None


def _combined(x: Any, initial: Any, shape: Any, name: str) -> Any:
    return _COMBINERS[name](x, initial)
