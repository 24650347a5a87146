"""Keeps the past of a signal for all that read it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse import _clock
from jpulse._convert.emit import rings
from jpulse._convert.emit.cursor import Cursor
from jpulse._convert.graph.nodes import Wire
from jpulse._convert.graph.timing import delay_of
from jpulse._frames import by_pulse, joined, padded, window

Cut = Callable[[int, int], jax.Array]

_MOST_TAPS = 64


class Past:
    """A signal's history: a ring of chunks if it is long, and else its frames as they are."""

    def __init__(self, wire: Wire, implementation: Any) -> None:
        self.number, self._windows = wire.node.histories[wire.output]
        self.name = wire.node.histories[wire.output].name
        self.axis, self.pulse, self.chunk = wire.axis, wire.node.pulse, wire.type.of(wire.node.pulse)
        self.op = delay_of(wire, implementation)
        self.is_ring, self.frames = self.op.is_ring(self.chunk), wire.type.of(self.op.history)

    def advance(self, buffer: jax.Array, chunk: jax.Array, at: Cursor) -> tuple[jax.Array, Cut]:
        """The next buffer, and `cut(back, frames)` for the windows that start before the chunk."""
        op, axis, pulse = self.op, self.axis, self.pulse
        if not at.is_single:
            return self._advance_wide(buffer, chunk, at)
        starts = [(op.history - back, frames) for back, frames in self._windows]
        taps = sorted(
            {min(start + i, op.overlap) for start, frames in starts for i in range(0, frames, pulse)}
        )
        if not self.is_ring or len(taps) * pulse >= op.overlap or len(taps) > _MOST_TAPS:
            buffer, whole = op.advance(buffer, at.clock, chunk)
            return buffer, lambda back, frames: window(whole, op.history - back, frames, axis)
        buffer, pieces = op.taps(buffer, at.clock, chunk, taps)
        tapped = dict(zip(taps, pieces))

        def cut(back: int, frames: int) -> jax.Array:
            start, parts = op.history - back, []
            for first in range(start, start + frames, pulse):
                tap = min(first, op.overlap)
                parts.append(window(tapped[tap], first - tap, min(pulse, start + frames - first), axis))
            return lax.concatenate(parts, axis)

        return buffer, cut

    def oldest_first(self, buffer: jax.Array, clock: jax.Array) -> jax.Array:
        """The history, with time first."""
        frames = self._from_ring(buffer, clock, self.op.history, self.op.history) if self.is_ring else buffer
        return jnp.moveaxis(frames, self.axis, 0)

    def restored(self, frames: jax.Array, clock: jax.Array) -> jax.Array:
        """The inverse of `oldest_first`."""
        frames = jnp.moveaxis(frames, 0, self.axis)
        if not self.is_ring:
            return frames
        empty, whole = self.op.buffer(self.chunk), padded(frames, self.axis, -self.op.history % self.pulse, 0)
        return rings.filled(empty, _clock.modulo(clock, len(empty)), self._slots(whole, empty), 0)

    def _advance_wide(self, buffer: jax.Array, chunk: jax.Array, at: Cursor) -> tuple[jax.Array, Cut]:
        axis, history = self.axis, self.op.history

        def cut(back: int, frames: int) -> jax.Array:
            count = min(back, frames)
            past = (
                self._from_ring(buffer, at.clock, back, count)
                if self.is_ring
                else window(buffer, history - back, count, axis)
            )
            return lax.concatenate([past, window(chunk, 0, frames - count, axis)], axis)

        if self.is_ring:
            head = _clock.modulo(at.clock, len(buffer))
            return rings.write(buffer, head, self._slots(chunk, buffer), at.pulses, 0), cut
        return window(lax.concatenate([buffer, chunk], axis), at.pulses * self.pulse, history, axis), cut

    def _from_ring(self, ring: jax.Array, clock: jax.Array, back: int, frames: int) -> jax.Array:
        slots_back, skip = -(-back // self.pulse), -back % self.pulse
        count = -(-(skip + frames) // self.pulse)
        chunks = rings.read(ring, _clock.modulo(clock, len(ring)), slots_back, count, 0)
        return window(joined(chunks.reshape(count, *self.chunk.shape), self.axis), skip, frames, self.axis)

    def _slots(self, frames: jax.Array, ring: jax.Array) -> jax.Array:
        count = frames.shape[self.axis] // self.pulse
        return by_pulse(frames, count, self.axis).reshape(count, *ring.shape[1:])
