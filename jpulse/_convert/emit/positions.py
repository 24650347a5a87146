"""Emits the signals that depend on a frame's index."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse import _clock
from jpulse._convert.emit.signals import Arrays, Signals, Span, generate, lead, step
from jpulse._convert.graph import ops
from jpulse._convert.graph.nodes import Node
from jpulse._frames import counting
from jpulse._signal.rotary import rotate


@generate.register
def _position(op: ops.Position, node: Node, signals: Signals, span: Span) -> Arrays:
    (kind,) = node.types
    first = _clock.scaled(signals.at.clock, span.pulse, span.start)
    low = first[0] + jnp.arange(span.frames, dtype=jnp.uint32)
    high = first[1] + (low < first[0]).astype(jnp.uint32)
    # Frames before the signal repeat its first, at which the function is known to be defined.
    low, high = (jnp.where(high < np.uint32(2**31), word, np.uint32(0)) for word in (low, high))
    wide: Any = np.int64 if jax.config.jax_enable_x64 else np.int32
    count = low.astype(wide) + (high.astype(wide) << 32 if wide == np.int64 else 0)
    exact = op.start + op.slope * (count // op.over)
    real = jnp.result_type(float)
    rough = op.start + op.slope * jnp.floor((high.astype(real) * 2.0**32 + low.astype(real)) / op.over)
    fits = (count >= 0) & ((high == 0) | (wide == np.int64)) & (jnp.abs(rough) < 0.999 * np.iinfo(wide).max)
    if jnp.issubdtype(kind.dtype, jnp.inexact):
        values = jnp.where(fits, exact.astype(kind.dtype), rough.astype(kind.dtype))
    elif op.saturate:
        limits = np.iinfo(kind.dtype)
        within = fits & (rough >= float(limits.min)) & (rough <= float(limits.max))
        bound = np.array(limits.max if op.slope > 0 else limits.min, kind.dtype)
        values = jnp.where(within, exact.astype(kind.dtype), bound)
    else:
        values = exact.astype(kind.dtype)
    return [lax.broadcast_in_dim(values, kind.of(span.frames).shape, (kind.axis or 0,))]


@generate.register
def _periodic(op: ops.Periodic, node: Node, signals: Signals, span: Span) -> Arrays:
    (kind,), table = node.types, op.table.array
    period = table.shape[kind.axis]
    if period > 1:
        rows = counting(span.start % period, span.frames)
        if span.pulse % period:
            rows = rows + _clock.modulo(signals.at.clock, period, span.pulse)
        table = (np if isinstance(rows, np.ndarray) else jnp).take(
            table, rows % period, kind.axis, mode="clip"
        )
    return [jnp.broadcast_to(table, kind.of(span.frames).shape)]


@step.register
def _first_frame(op: ops.FirstFrame, node: Node, signals: Signals, state: Any) -> Any:
    return state, [signals.generate(node.inputs[0], Span(0, 1, 0))]


@step.register
def _rotary(op: ops.Rotary, node: Node, signals: Signals, state: Any) -> Any:
    start = _clock.scaled(signals.at.clock, node.pulse, -node.timing.delay)
    return state, [rotate(signals.windows(node)[0], start, **dataclasses.asdict(op.settings))]


@lead.register
def _rotary_lead(op: ops.Rotary, node: Node, signals: Signals, frames: int) -> Arrays:
    return [op.settings(signals.early(node.inputs[0], 0, frames))]
