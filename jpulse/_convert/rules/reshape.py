"""Rules for reshapes, which may fold time into blocks, or batch axes into time."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from jax import lax

from jpulse._convert.graph.nodes import Op, Wire
from jpulse._convert.graph.ops import Framewise, Resize
from jpulse._convert.graph.pieces import TIME
from jpulse._convert.graph.windows import Regroup
from jpulse._convert.refusal import Refusal, varies
from jpulse._convert.rules.builder import replaced, shape_of
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.values import Equation, Value


def reshape(lowering: Lowering, equation: Equation) -> list[Wire]:
    (x,), (out,) = equation.inputs, equation.outputs
    cropping = x.made_by("slice")
    if cropping and isinstance(lowering.attempt(x), Refusal) and cropping.inputs[0].fold > 1:
        return [_skewed(lowering, cropping, out)]
    if not (x.axes and out.axes):
        raise varies("its shape")
    wire = lowering.wire(x, folded=True)
    if equation.params["dimensions"] is not None:
        wire = lowering.transpose(lowering.wire(x), equation.params["dimensions"])
    outer = math.prod(wire.type.shape[: wire.axis])
    out.fold, misfit = divmod(outer, math.prod(out.shape[: out.axis]))
    if misfit or not out.fold:
        out.fold = 1
        raise Refusal(
            "it cuts time into a fixed number of parts, so where each begins depends on the signal's length",
            "put the block size last, as in x.reshape(-1, block)",
        )
    return [_regrouped(lowering, wire, out, [size // out.fold for size in out.sizes(out.axis)])]


def _regrouped(lowering: Lowering, wire: Wire, out: Value, sizes: list[int]) -> Wire:
    kind = out.type()
    ratio = Fraction(math.prod(wire.type.shape[wire.axis :]), math.prod(kind.shape[kind.axis :]) or 1) or 1
    if ratio == 1:
        return lowering.reshape(wire, replaced(kind.shape, kind.axis or 0, TIME))
    return lowering.signal(Regroup(ratio.denominator, ratio.numerator), [lowering.stream(wire)], kind, sizes)


def _skewed(lowering: Lowering, cropping: Equation, out: Value) -> Wire:
    """Padded rows, laid end to end and cut up again a little shorter, each start later than the last.

    `jax.scipy.signal.istft` overlaps its frames this way.
    """
    (flat,), (cropped,) = cropping.inputs, cropping.outputs
    rows, axis = flat.fold, flat.axis
    wire = lowering.wire(flat, folded=True)
    padded = next(iter(wire.node.signals), wire)
    sizes, op = out.sizes(axis + 1) if out.axes == (axis + 1,) else [], padded.node.op
    lags = {had - size for had, size in zip(lowering.sizes(wire), sizes)}
    fits = (
        len(lags) == 1
        and out.shape == (*cropped.shape[:axis], rows, sizes[-1], *cropped.shape[axis + 1 :])
        and replaced(cropped.shape, axis, 0) == replaced(flat.shape, axis, 0)
        and not np.any(cropping.each("start_indices"))
        and _only_reshapes(wire.node.op)
    )
    if not fits or not isinstance(op, Resize) or op.value is None:
        raise Refusal(
            "a batch axis has been merged with time", "reshape them apart before working along time"
        )
    (lag,), source, rate = lags, padded.node.inputs[0], wire.node.op.rate()
    room = [(new - old) * rate for new, old in zip(lowering.sizes(padded), lowering.sizes(source))]
    if min(room) < (rows - 1) * lag:
        raise varies("how its rows overlap")
    data = _regrouped(lowering, source, flat, [int(size * rate) for size in lowering.sizes(source)])
    shifted = []
    for row in range(rows):
        late = lowering.prefix(lowering.take(data, axis, [row]), row * lag, op.value.array)
        shifted.append(lowering.resize(late, sizes, op.value.array))
    return lowering.each_frame(_concatenate, shifted, shape_of(data), axis)


def _only_reshapes(op: Op) -> bool:
    return isinstance(op, Regroup) or (isinstance(op, Framewise) and op.operation.name == "reshape")


def _concatenate(*operands: Any) -> Any:
    *arrays, _, axis = operands
    return lax.concatenate(arrays, axis)
