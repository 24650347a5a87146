"""Rules for slices, pads and concatenation."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jpulse._convert.graph.nodes import Wire
from jpulse._convert.graph.pieces import TIME
from jpulse._convert.graph.windows import Resample
from jpulse._convert.jaxprs import Contents
from jpulse._convert.refusal import Refusal, needs_whole_signal, varies
from jpulse._convert.rules import concrete, sampling
from jpulse._convert.rules.builder import replaced
from jpulse._convert.rules.framewise import each_frame, each_frame_or_fixed, only_frame
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.values import Equation, Value, constant

_MOST_REPEATS = 2**20


def require_signal(x: Value) -> None:
    """Refuses a value of fixed size where the result's size follows the signal's."""
    if not x.axes:
        raise Refusal(
            f"it takes ever more of an array of shape {x.shape}, and a stream has no greatest length",
            "index a table of positions with jnp.arange(length), which stops at its last row",
            provisional=True,
        )


def require_same_axis(x: Value, out: Value) -> None:
    if out.axes not in ((), x.axes):
        raise varies("the size of an axis other than time")


def static_slice(lowering: Lowering, equation: Equation) -> list[Wire]:
    (x,), (out,) = equation.inputs, equation.outputs
    require_signal(x)
    require_same_axis(x, out)
    starts, limits = (np.array(equation.each(key)) for key in ("start_indices", "limit_indices"))
    strides = tuple(map(int, equation.params["strides"] or [1] * len(x.shape)))
    axis, stride = x.axis, strides[x.axis]
    if lowering.fold_of(x) > 1 and out.shape[axis] == x.shape[axis]:
        return each_frame(lowering, equation)
    wire = lowering.wire(x)
    if replaced(out.shape, axis, 0) != replaced(x.shape, axis, 0):
        bounds = [
            constant([replaced(row.tolist(), axis, 0) for row in rows], "where the slice lies")
            for rows in (starts, limits)
        ]
        wire = lowering.each_frame(
            _slice, [wire], replaced(out.shape, axis, TIME), *bounds, replaced(strides, axis, 1), axis
        )
    if stride == 1 or not out.axes:
        stops = starts[:, axis] + np.maximum(np.array(out.sizes(axis)) - 1, 0) * stride + 1
        wire = lowering.cut(wire, starts[:, axis].tolist(), np.minimum(stops, limits[:, axis]).tolist())
        return [wire if stride == 1 else lowering.take(wire, axis, range(0, wire.type.shape[axis], stride))]
    wire = lowering.shift(lowering.stream(wire), constant(starts[:, axis].tolist(), "where the slice starts"))
    return [lowering.signal(Resample(stride=stride), [wire], out.type(), out.sizes(axis))]


def _slice(x: Any, shape: Any, starts: Any, limits: Any, strides: Any, axis: int) -> Any:
    return lax.slice(x, starts, replaced(limits, axis, shape[axis]), strides)


def known_starts(x: Value, index: Value, sizes: Sequence[int]) -> list[int]:
    """Where a dynamic slice of `sizes` frames starts in each trace, moved in to fit as XLA moves it."""
    if not index.known:
        raise Refusal(
            "where it lies in time depends on the data", "use an offset that is fixed while tracing"
        )
    rooms = [size - taken for size, taken in zip(x.sizes(x.axis), sizes)]
    starts = dict(sampling.samples(index))
    if len(starts) < len(rooms):
        raise varies("where it lies in time")
    return [int(np.clip(starts[trace], 0, room)) for trace, room in enumerate(rooms)]


def from_start(lowering: Lowering, indices: Sequence[Value], axis: int) -> tuple[Value, ...]:
    """The start indices of a dynamic slice, with 0 along time."""
    return replaced(indices, axis, lowering.value(lowering.constant(np.zeros((), indices[axis].dtype))))


def dynamic_slice(lowering: Lowering, equation: Equation) -> list[Wire]:
    (x, *indices), (out,) = equation.inputs, equation.outputs
    require_signal(x)
    require_same_axis(x, out)
    sizes = out.sizes(x.axis)
    if sizes != x.sizes(x.axis):
        starts = known_starts(x, indices[x.axis], sizes)
        piece = lowering.value(lowering.cut(lowering.wire(x), starts, np.add(starts, sizes).tolist()))
    else:
        piece = x
    return each_frame_or_fixed(lowering, equation, [piece, *from_start(lowering, indices, x.axis)])


def split(lowering: Lowering, equation: Equation) -> list[Wire | Refusal]:
    (x,) = equation.inputs
    if equation.params["axis"] != x.axis:
        return list(each_frame(lowering, equation))
    wire, edges = lowering.wire(x), np.cumsum([[0, *sizes] for sizes in equation.each("sizes")], 1).T.tolist()
    pieces: list[Wire | Refusal] = []
    for starts, limits in itertools.pairwise(edges):
        try:
            pieces.append(lowering.cut(wire, starts, limits))
        except Refusal as refusal:
            pieces.append(refusal)
    return pieces


def pad(lowering: Lowering, equation: Equation) -> list[Wire]:
    (x, value), (out,) = equation.inputs, equation.outputs
    require_signal(x)
    require_same_axis(x, out)
    axis, sizes = x.axis, out.sizes(x.axis)
    configs = [
        tuple(tuple(map(int, entry)) for entry in config) for config in equation.each("padding_config")
    ]
    if lowering.fold_of(x) > 1 and all(config[axis] == (0, 0, 0) for config in configs):
        return each_frame(lowering, equation)
    wire, fill = lowering.wire(x), sampling.scalar(value)
    before, between = (
        constant([config[axis][i] for config in configs], "the padding in front") for i in (0, 2)
    )
    others = constant(
        [replaced(config, axis, (0, 0, 0)) for config in configs], "the padding of another axis"
    )
    if np.any(others):
        wire = lowering.each_frame(
            _pad, [wire, lowering.wire(value)], replaced(out.shape, axis, TIME), others
        )
    if not out.axes:
        raise varies("the padding")
    if between:
        if fill is None:
            raise Refusal("the value between frames is not a constant", "pad with zeros, then add the value")
        spread = Resample(up=between + 1, before=before, value=Contents(fill))
        return [lowering.signal(spread, [lowering.stream(wire)], out.type(), sizes)]
    frame = lowering.reshape(lowering.wire(value), (1,) * len(x.shape)) if fill is None else fill
    wire = lowering.prefix(wire, before, frame) if before > 0 else lowering.shift(wire, -before)
    return [lowering.resize(wire, sizes, frame)]


def _pad(x: Any, value: Any, shape: Any, config: Any) -> Any:
    return lax.pad(x, value, config)


def concatenate(lowering: Lowering, equation: Equation) -> Sequence[Wire | Value]:
    (out,) = equation.outputs
    if whole := [x for x in equation.inputs if x.shapes == out.shapes]:
        return whole[:1]
    if not out.axes:
        raise varies("where it cuts the signal")
    if equation.params["dimension"] != out.axis:
        return each_frame(lowering, equation)
    return [join(lowering, equation.inputs, out.axis)]


def join(lowering: Lowering, pieces: Sequence[Value], axis: int) -> Wire:
    """One signal, with pieces of bounded size before and after it."""
    pieces = [piece for piece in pieces if any(piece.sizes(axis))]
    growth = [piece.sizes(axis)[-1] - piece.sizes(axis)[0] for piece in pieces]
    place = next((i for i, grown in enumerate(growth) if 2 * grown >= max(growth)), 0)
    if any(piece.axes for piece in pieces[:place]):
        raise varies("the padding in front")
    main = pieces[place]
    wire = lowering.wire(main)
    for piece in reversed(pieces[:place]):
        wire = lowering.prefix(wire, piece.shape[axis], _filling(lowering, piece))
    for position, piece in enumerate(pieces[place + 1 :]):
        fill = (not position and _repeated_frames(piece, main)) or _filling(lowering, piece)
        wire = lowering.resize(wire, np.add(lowering.sizes(wire), piece.sizes(axis)).tolist(), fill)
    return wire


def _filling(lowering: Lowering, piece: Value) -> Any:
    if (scalar := sampling.scalar(piece)) is not None:
        return scalar
    wire = lowering.wire(piece)
    if frames := only_frame(lowering, wire) if piece.axes else wire:
        return frames
    raise needs_whole_signal("it puts one signal after another", "join them along another axis")


def _repeated_frames(piece: Value, main: Value) -> tuple[int, ...] | None:
    """How far back from the end of `main` lies each frame that a piece repeats, as in a reflect pad."""
    source, nearest = piece, None
    while source is not main and (equation := source.made_by(*concrete.MOVES)):
        source, nearest = equation.inputs[0], equation.name
    if source is not main or nearest not in ("slice", "rev"):
        return None
    found: tuple[int, ...] = ()
    for trace, shape in enumerate(main.shapes):
        if piece.shapes[trace][main.axis] > _MOST_REPEATS:
            return None
        frame = replaced(shape, main.axis, 1)
        entries = np.arange(np.prod(frame)).reshape(frame)
        distances = np.arange(shape[main.axis], 0, -1, dtype=np.int32).reshape(
            replaced((1,) * len(shape), main.axis, -1)
        )
        moved = [
            concrete.evaluate(piece, trace, {main: np.broadcast_to(x, shape)}) for x in (entries, distances)
        ]
        back = tuple(np.moveaxis(moved[1], main.axis, -1)[(0,) * (len(shape) - 1)].tolist())
        whole_frames = (moved[0] == entries).all() and (
            moved[1] == np.reshape(back, replaced((1,) * len(shape), main.axis, len(back)))
        ).all()
        if not whole_frames or back[: len(found)] != found[: len(back)]:
            return None
        found = max(found, back, key=len)
    return found
