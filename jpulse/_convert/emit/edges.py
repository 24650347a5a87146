"""Emits the ops that add frames to the ends of a signal, take them away, or keep them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.emit.signals import Arrays, Signals, lead, pick, step
from jpulse._convert.graph import ops, timing
from jpulse._convert.graph.nodes import Node, Wire
from jpulse._frames import counting, keep, window


def latch_first(wire: Wire, signals: Signals, chunk: jax.Array, held: jax.Array, delay: int) -> jax.Array:
    """A signal's first frames so far, from those held and this step's chunk, which was read at `delay`."""
    axis, pulse, frames, at = wire.axis, wire.node.pulse, held.shape[wire.axis], signals.at
    place = counting(0, frames) - at.index(-delay, 1, pulse)
    held = keep(
        (place >= 0) & (place < at.pulses * pulse), jnp.take(chunk, place, axis, mode="clip"), held, axis
    )
    if count := timing.lead(wire.node):
        held = keep(counting(0, frames) >= count, held, signals.early(wire, 0, frames), axis)
    return held


def _latch_last(wire: Wire, signals: Signals, chunk: jax.Array, held: jax.Array) -> jax.Array:
    """The latest frames that exist, from this step's chunk and those held."""
    node, axis, at = wire.node, wire.axis, signals.at
    count = jnp.clip(-at.beyond(node, -timing.final(node), 1)[0], 0, at.pulses * node.pulse)
    return jnp.take(
        lax.concatenate([held, chunk], axis), count + counting(0, held.shape[axis]), axis, mode="clip"
    )


@step.register
def _first(op: ops.First, node: Node, signals: Signals, state: Any) -> Any:
    (x,), (chunk,) = node.inputs, signals.windows(node)
    return ([latch_first(x, signals, chunk, state[0], x.node.timing.delay)],) * 2


@step.register
def _last(op: ops.Last, node: Node, signals: Signals, state: Any) -> Any:
    return ([_latch_last(node.inputs[0], signals, signals.windows(node)[0], state[0])],) * 2


@step.register
def _result(op: ops.Result, node: Node, signals: Signals, state: Any) -> Any:
    return state, signals.windows(node)


def _early(wire: Wire, signals: Signals, start: int, frames: int) -> Arrays:
    return [signals.early(wire, start, 1 if signals.is_uniform(wire) else frames)]


@lead.register
def _shift_lead(op: ops.Shift, node: Node, signals: Signals, frames: int) -> Arrays:
    return _early(node.inputs[0], signals, op.frames, frames)


@step.register
def _prefix(op: ops.Prefix, node: Node, signals: Signals, state: Any) -> Any:
    (x, fill), (chunk,), at = node.inputs, signals.windows(node), signals.at
    if state:
        state = [latch_first(x, signals, chunk, state[0], x.node.timing.delay)]
    if x.node.timing.delay > node.timing.ready * node.pulse:  # Some of the padding lies in the chunks.
        index = at.index(-node.timing.delay, at.frames(node), node.pulse)
        chunk = keep(index >= op.frames, chunk, pick(signals.fixed(fill), index, x.axis), x.axis)
    return state, [chunk]


@lead.register
def _prefix_lead(op: ops.Prefix, node: Node, signals: Signals, frames: int) -> Arrays:
    x, fill, state = node.inputs[0], signals.fixed(node.inputs[1]), signals.states[node]
    if frames <= op.frames:
        fill = window(fill, 0, min(frames, fill.shape[x.axis]), x.axis)
        return [jnp.broadcast_to(fill, x.type.of(fill.shape[x.axis]).shape)]
    rest = state[0] if state else signals.early(x, 0, frames - op.frames)
    return [lax.concatenate([jnp.broadcast_to(fill, x.type.of(op.frames).shape), rest], x.axis)]


@step.register
def _resize(op: ops.Resize, node: Node, signals: Signals, state: Any) -> Any:
    x, (chunk, *watched) = node.inputs[0], signals.windows(node)
    if not op.extends:
        return state, [chunk]
    beyond = signals.at.beyond(x.node, -node.timing.delay, signals.at.frames(node))
    if op.repeats:
        state = [_latch_last(node.inputs[1], signals, watched[0], state[0])]
        rows = jnp.take(max(op.repeats) - np.array(op.repeats, np.int32), beyond, mode="clip")
        fill = pick(state[0], rows, x.axis)
    else:
        fill = op.value.array if op.value else pick(signals.fixed(node.inputs[1]), beyond, x.axis)
    return state, [keep(beyond < 0, chunk, fill, x.axis)]


@lead.register
def _resize_lead(op: ops.Resize, node: Node, signals: Signals, frames: int) -> Arrays:
    return _early(node.inputs[0], signals, 0, frames)
