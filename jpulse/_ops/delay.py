"""Lags a stream, and gives a windowed op its left context."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jpulse import _clock
from jpulse._ops import checks
from jpulse._types import array_type
from jpulse.pallas.delay import DELAY
from jpulse.pallas.primitive import Implementation, check_implementation

_MOST_SLOTS = 2**30  # Keeps the sum of two slot numbers inside an int32.


class DelayState(NamedTuple):
    """Attributes:
    buffer: the history. A short one is laid out like a chunk, a ring as a flat chunk in each slot.
    clock: steps taken, as the low and high words of a 64-bit count.
    """

    buffer: jax.Array
    clock: jax.Array


@dataclasses.dataclass(frozen=True)
class Delay:
    """Returns the stream `delay` frames late, with `overlap` earlier frames in front of each chunk.

    The history starts as zeros. A long one is a ring, so a donated step costs only the frames that it
    returns.

    Attributes:
        delay: frames of pure lag.
        overlap: frames that each output repeats from the one before.
        axis: the time axis.
        implementation: None for the faster one, or "xla", "pallas" or "interpret".

    >>> op = Delay(delay=1, overlap=1)
    >>> state = op.init(jnp.array([0, 0]))
    >>> for x in ([1, 2], [3, 4]):
    ...     state, y = op.step(state, jnp.array(x))
    ...     print(y)
    [0 0 1]
    [1 2 3]
    """

    delay: int = 0
    overlap: int = 0
    axis: int = 0
    implementation: Implementation = None

    def __post_init__(self) -> None:
        checks.integer_fields(self, delay=0, overlap=0, axis=None)
        check_implementation(self.implementation)

    @property
    def history(self) -> int:
        """Frames remembered between steps."""
        return self.delay + self.overlap

    def init(self, x: Any) -> DelayState:
        """The first state, for chunks with the shape and dtype of `x`."""
        return DelayState(self.buffer(x), _clock.start())

    def step(self, state: DelayState, x: ArrayLike) -> tuple[DelayState, jax.Array]:
        """The next state, and `overlap` more frames than `x` has."""
        buffer, y = self.advance(state.buffer, state.clock, x)
        return DelayState(buffer, _clock.tick(state.clock)), y

    def buffer(self, x: Any) -> jax.Array:
        """The empty history, for a caller that keeps one clock for many ops."""
        needed = self._buffer_type(checks.shape_of(x))
        return jnp.zeros(needed.shape, needed.dtype)

    def advance(self, buffer: jax.Array, clock: jax.Array, x: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """`step` on a bare buffer. `clock` counts the steps before this one."""
        x = jnp.asarray(x)
        buffer, (y,) = self._windows(buffer, clock, x, (0,), self._pulse(x) + self.overlap)
        return buffer, y

    def taps(
        self, buffer: jax.Array, clock: jax.Array, x: ArrayLike, starts: Sequence[int]
    ) -> tuple[jax.Array, list[jax.Array]]:
        """`advance`, giving only `y[start : start + pulse]` for each of `starts`.

        A dilated convolution reads its history this way at a cost that does not grow with the dilation.
        """
        starts = tuple(checks.integer("Delay", "a tap", start, 0) for start in starts)
        if not starts or max(starts) > self.overlap:
            raise ValueError(f"{self}: give one or more taps from 0 to {self.overlap}, not {starts}.")
        x = jnp.asarray(x)
        return self._windows(buffer, clock, x, starts, self._pulse(x))

    def is_ring(self, x: Any) -> bool:
        """Whether the history is a ring. If not, each step shifts it, which XLA fuses with its neighbours."""
        # A shift moves three times as much as it returns for a frame of delay as for a frame of overlap.
        return self.history > 8 and 3 * self.delay + self.overlap > 6 * self._pulse(checks.shape_of(x))

    def explain(self, x: Any) -> str:
        """What runs on the default device: "pallas", or "xla" and why."""
        x = checks.shape_of(x)
        if self._shifts_in_xla(x):
            return "xla (a short history is shifted)"
        ring, rows = self._ring_type(x), (jax.ShapeDtypeStruct((), jnp.int32), x)
        static = self._static(x, (0,), self._pulse(x) + self.overlap)
        return DELAY.explain(ring, rows, implementation=self.implementation, **static)

    def _windows(
        self, buffer: jax.Array, clock: jax.Array, x: jax.Array, starts: tuple[int, ...], frames: int
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The next buffer, and `frames` frames from each of `starts` in the history followed by `x`."""
        checks.fits(self, buffer, self._buffer_type(x), x)
        axis, pulse = self.axis % x.ndim, self._pulse(x)
        if self._shifts_in_xla(x):
            joined = jnp.concatenate([buffer, x], axis)
            windows = [lax.slice_in_dim(joined, start, start + frames, axis=axis) for start in starts]
            return lax.slice_in_dim(joined, pulse, None, axis=axis), windows

        def through(ring: jax.Array, head: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            static = self._static(x, starts, frames)
            ring, windows = DELAY(ring, (head, x), implementation=self.implementation, **static)
            return ring, list(windows)

        if self.is_ring(x):
            return through(buffer, _clock.modulo(clock, len(buffer)))
        # A kernel was asked for by name: it gets the short history as a ring whose last slot is next.
        slots = self._ring_type(x).shape[0]
        spare = [(0, 0)] * x.ndim
        spare[axis] = ((slots - 1) * pulse - self.history, pulse)
        chunks = jnp.stack(jnp.split(jnp.pad(buffer, spare), slots, axis))
        ring, windows = through(chunks.reshape(self._ring_type(x).shape), jnp.int32(slots - 1))
        joined = jnp.concatenate(list(ring.reshape(chunks.shape)), axis)
        return lax.slice_in_dim(joined, slots * pulse - self.history, None, axis=axis), windows

    def _shifts_in_xla(self, x: Any) -> bool:
        return self.implementation in (None, "xla") and not self.is_ring(x)

    def _static(self, x: Any, starts: tuple[int, ...], frames: int) -> dict[str, Any]:
        lags = tuple(self.history - start for start in starts)
        return {"axis": self.axis % len(x.shape), "lags": lags, "frames": frames}

    def _pulse(self, x: Any) -> int:
        pulse = x.shape[checks.axis_of("Delay", self.axis, x)]
        if not pulse:
            raise ValueError(f"{self}: the chunk {array_type(x)} has no frames.")
        return pulse

    def _ring_type(self, x: Any) -> jax.ShapeDtypeStruct:
        """One slot more than the history needs, so that a step never writes where it reads."""
        slots = -(-self.history // self._pulse(x)) + 1
        if slots > _MOST_SLOTS:
            raise ValueError(f"{self}: a history holds at most {_MOST_SLOTS} chunks, not {slots}.")
        # Given an axis of size 1, XLA may pick a second layout for the ring and copy it into that.
        size = math.prod(x.shape)
        return jax.ShapeDtypeStruct((slots,) if size == 1 else (slots, size), x.dtype)

    def _buffer_type(self, x: Any) -> jax.ShapeDtypeStruct:
        self._pulse(x)
        if self.is_ring(x):
            return self._ring_type(x)
        axis = self.axis % len(x.shape)
        return jax.ShapeDtypeStruct((*x.shape[:axis], self.history, *x.shape[axis + 1 :]), x.dtype)
