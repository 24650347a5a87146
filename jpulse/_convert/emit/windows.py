"""Emits the ops in which each frame comes from a window of the input."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.emit import convolution
from jpulse._convert.emit.signals import Arrays, Signals, lead, step
from jpulse._convert.graph import windows as ops
from jpulse._convert.graph.evaluation import Call, evaluate
from jpulse._convert.graph.guard import guard
from jpulse._convert.graph.nodes import Node
from jpulse._convert.graph.operations import Primitive
from jpulse._frames import counting, window


@step.register
def _window(op: ops.Window, node: Node, signals: Signals, state: Any) -> Any:
    at = signals.at
    t = range(-node.timing.delay, at.frames(node) - node.timing.delay)
    reads = node.timing.reads if at.width == 1 else op.reads(t)
    windows = [signals.read(node.inputs[0], read.start, read.frames, read.fill) for read in reads]
    y = _compute(op, node, windows, t, list(map(signals.fixed, node.fixed)))
    if op.fill() is not None and not np.isfinite(op.fill()):
        y = guard(y, at.valid(node), node.types[0].axis)
    return state, [y]


@lead.register
def _window_lead(op: ops.Window, node: Node, signals: Signals, frames: int) -> Arrays:
    x = node.inputs[0]
    alike = signals.is_uniform(x) and op.grain() == 1 and op.hull(range(frames))[0] >= 0
    t = range(1 if alike else frames)
    windows = [signals.early(x, read.start, read.frames, read.fill) for read in op.reads(t)]
    return [_compute(op, node, windows, t, list(map(signals.fixed, node.fixed)))]


@functools.singledispatch
def _compute(op: ops.Window, node: Node, windows: Arrays, t: range, fixed: Arrays) -> jax.Array:
    """The outputs `t`, from what `op.reads(t)` takes."""
    raise NotImplementedError(op)


@_compute.register
def _regroup(op: ops.Regroup, node: Node, windows: Arrays, t: range, fixed: Arrays) -> jax.Array:
    given, (kind,) = node.inputs[0].type, node.types
    inner_in, inner_out = (math.prod(k.shape[k.axis or 0 :]) for k in (given, kind))
    flat = windows[0].reshape(math.prod(given.shape[: given.axis]), -1)
    start = t.start * inner_out - op.hull(t)[0] * inner_in
    return window(flat, start, len(t) * inner_out, 1).reshape(kind.of(len(t)).shape)


@_compute.register
def _sliding(op: ops.Sliding, node: Node, windows: Arrays, t: range, fixed: Arrays) -> jax.Array:
    axis, (first, last) = node.inputs[0].axis, op.hull(t)
    x, pads, dilation = lax.concatenate(windows, axis), (0, 0), windows[0].shape[axis]
    if len(windows) == 1:
        left = first * op.up - (t[0] * op.stride - op.before)
        pads, dilation = (left, t[-1] * op.stride - op.before + op.span - 1 - last * op.up), op.dilation
    if isinstance(op, ops.Convolution1D):
        is_wide = len(t) > node.pulse
        return convolution.along_one_axis(op, x, fixed[0], pads, dilation, node.types[0].dtype, is_wide)
    if isinstance(op, ops.Convolution):
        return convolution.general(op, x, fixed[0], pads, dilation, node.types[0].dtype)
    if isinstance(op, ops.Pool):
        dilations = [dilation if i == axis else d for i, d in enumerate(op.reduce.params["window_dilation"])]
        reduce = Primitive(op.reduce.primitive, {**op.reduce.params, "window_dilation": tuple(dilations)})
        return evaluate(reduce, Call(), [x, *fixed])[0]
    if op.fill() is None:
        return lax.slice_in_dim(x, 0, None, op.stride, axis)
    return lax.pad(x, op.fill(), [(*pads, op.up - 1) if i == axis else (0, 0, 0) for i in range(x.ndim)])


def _places(op: ops.Indexed, t: range, origin: int) -> Any:
    """`[len(t), entries]`: the frames that the rows `t` reach, counted from `origin`."""
    cycles, first = divmod(t.start, op.period)
    rows = (op.rows.array + (cycles * op.advance - origin)).astype(np.int32)
    is_small = len(t) * rows.shape[1] <= 2**14  # A larger constant would slow compilation.
    count = (
        np.arange(first, first + len(t), dtype=np.int32) if is_small else jnp.asarray(counting(first, len(t)))
    )
    if op.period == 1:
        return rows + (count * op.advance)[:, None]
    return (np if is_small else jnp).take(rows, count % op.period, 0, mode="clip") + (
        count // op.period * op.advance
    )[:, None]


def _indexed(indexing: ops.Indexing, operand: jax.Array, places: Any, *updates: jax.Array) -> jax.Array:
    one = np.moveaxis(indexing.indices.array, indexing.axis, 0)
    arrays: Any = np if isinstance(places, np.ndarray) else jnp
    is_time = (np.arange(one.shape[-1]) == indexing.component).reshape(*[1] * (one.ndim - 1), -1)
    indices = arrays.where(is_time, places.reshape(len(places), *one.shape[1:-1], 1).astype(one.dtype), one)
    return evaluate(indexing.primitive, Call(), [operand, jnp.moveaxis(indices, 0, indexing.axis), *updates])[
        0
    ]


@_compute.register
def _frames(op: ops.Frames, node: Node, windows: Arrays, t: range, fixed: Arrays) -> jax.Array:
    places = _places(op, t, op.hull(t)[0])
    if isinstance(op, ops.Gather):
        return _indexed(op.gather, windows[0], places)
    return jnp.take(windows[0], places, 0, mode="clip")


@_compute.register
def _scatter(op: ops.Scatter, node: Node, windows: Arrays, t: range, fixed: Arrays) -> jax.Array:
    (kind,), (first, last) = node.types, op.hull(t)
    low, high = op.reach(np.arange(first, last + 1))
    start, stop = min(int(low.min()), t.start), max(int(high.max()) + 1, t.stop)
    canvas = jnp.full(kind.of(stop - start).shape, op.neutral.array, kind.dtype)
    canvas = _indexed(op.scatter, canvas, _places(op, range(first, last + 1), start), windows[0])
    return window(canvas, t.start - start, len(t), kind.axis or 0)
