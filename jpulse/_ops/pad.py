"""Overwrites the junk on each side of a stream's real frames with padding."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jpulse import _clock
from jpulse._ops import checks
from jpulse._types import array_type

_WORD = 2**32
_WIDEST_PAD = 2**30  # Keeps a pad plus a chunk inside an int32.


class PulsePadState(NamedTuple):
    """Attributes:
    position: where the next chunk begins, as the low and high words of a 64-bit count.
    last: the newest real frame, for edge mode. It has no frames in constant mode.
    """

    position: jax.Array
    last: jax.Array


@dataclasses.dataclass(frozen=True)
class PulsePad:
    """Pads a stream in place: the chunk's shape never changes.

    Positions count frames from the first chunk's first. The real frames lie in `[begin_input, end_input)`.
    The `before` positions ahead of them and the `after` positions behind them become `value`, or in edge
    mode the nearest real frame. Positions further out hold junk.

    Attributes:
        before: frames of left pad, at most `begin_input`. In edge mode they must share a chunk with the
            first real frame.
        after: frames of right pad, which may span any number of chunks.
        begin_input: the position of the first real frame.
        mode: "constant" or "edge".
        value: the constant, cast to the chunk's dtype.
        overlap: frames that each chunk repeats from the one before.
        axis: the time axis.

    >>> op, x = PulsePad(before=1, after=1, begin_input=1, mode="edge"), jnp.array([9, 1, 2, 9])
    >>> op.step(op.init(x), x, end_input=3)[1].tolist()
    [1, 1, 2, 2]
    """

    before: int
    after: int
    begin_input: int
    mode: Literal["constant", "edge"] = "constant"
    value: complex = 0
    overlap: int = 0
    axis: int = 0

    def __post_init__(self) -> None:
        checks.integer_fields(self, before=0, after=0, begin_input=0, overlap=0, axis=None)
        checks.one_of("PulsePad", "mode", self.mode, ("constant", "edge"))
        if isinstance(self.value, jax.core.Tracer | str | None) or np.ndim(self.value):
            raise TypeError(f"PulsePad: value must be a static number, not {self.value!r}.")
        object.__setattr__(self, "value", np.asarray(self.value).item())
        if max(self.before, self.after) > _WIDEST_PAD:
            raise ValueError(f"{self}: a pad has at most {_WIDEST_PAD} frames.")
        if self.before > self.begin_input:
            raise ValueError(
                f"{self}: the left pad would begin before position 0. "
                f"Put Delay({self.before - self.begin_input}) in front and add as much to begin_input."
            )

    def init(self, x: Any) -> PulsePadState:
        """The state at position 0, for chunks like `x`."""
        last = self._last_type(checks.shape_of(x))
        return PulsePadState(_clock.start(), jnp.zeros(last.shape, last.dtype))

    def step(
        self, state: PulsePadState, x: ArrayLike, end_input: ArrayLike | None = None
    ) -> tuple[PulsePadState, jax.Array]:
        """The next state, and `x` with the padding that falls inside it.

        Args:
            state: from `init` or the last step.
            x: a chunk.
            end_input: the position after the last real frame, needed from the chunk that contains it. Until
                then give None or any position past this chunk. A 32-bit array is read modulo 2**32, as the
                next such position, so a counter that has wrapped is still right.
        """
        x = jnp.asarray(x)
        checks.fits(self, state.last, self._last_type(x), x)
        position, last = state
        axis, edge = self.axis % x.ndim, self.mode == "edge"
        width = x.shape[axis]
        index = lax.broadcasted_iota(jnp.int32, x.shape, axis)
        constant = jnp.asarray(np.asarray(self.value).astype(x.dtype))

        begin = _frames_until(position, self.begin_input, self.before + width)
        first = lax.dynamic_slice_in_dim(x, begin, 1, axis) if edge else constant
        y = jnp.where((index < begin) & (begin < self.before + width), first, x)

        end = width if end_input is None else self._end_in_chunk(position, end_input, width)
        if self.after:
            if edge:
                last = jnp.where(end > 0, lax.dynamic_slice_in_dim(x, jnp.maximum(end - 1, 0), 1, axis), last)
            y = jnp.where((index >= end) & (end > -self.after), last if edge else constant, y)
        return PulsePadState(_clock.tick(position, width - self.overlap), last), y

    def _end_in_chunk(self, position: jax.Array, end_input: Any, width: int) -> jax.Array:
        """`end_input` counted from the chunk's first frame, within `[-after, width]`."""
        if not isinstance(end_input, int):
            end_input = end_input if isinstance(end_input, jax.Array) else np.asarray(end_input)
            if end_input.ndim or not jnp.issubdtype(end_input.dtype, jnp.integer):
                raise TypeError(
                    f"PulsePad: end_input must be one integer, not {array_type(end_input)}. "
                    "Use jax.vmap to give each lane its own."
                )
            if end_input.dtype.itemsize == 8 and not isinstance(end_input, jax.core.Tracer):
                end_input = int(end_input)
        if isinstance(end_input, int):
            checks.integer("PulsePad", "end_input", end_input, self.begin_input + (self.mode == "edge"))
        elif end_input.dtype.itemsize < 8:
            left = jnp.asarray(end_input).astype(jnp.uint32) + np.uint32(self.after) - position[0]
            return jnp.minimum(left, np.uint32(self.after + width)).astype(jnp.int32) - self.after
        return _frames_until(position, end_input + self.after, self.after + width) - self.after

    def _last_type(self, x: Any) -> jax.ShapeDtypeStruct:
        """The type of the state's `last`, once `x` is known to be a chunk that this op can pad."""
        axis = checks.axis_of("PulsePad", self.axis, x)
        width = x.shape[axis]
        pulse = width - self.overlap
        if pulse < 1:
            raise ValueError(f"{self}: a chunk of {width} frames has none beyond its overlap.")
        # The frames between the first real one and the end of the last chunk that does not hold it.
        room = (self.begin_input - self.overlap) % pulse if self.begin_input >= width else self.begin_input
        if self.mode == "edge" and self.before > room:
            raise ValueError(
                f"{self}: an edge pad must share a chunk with the first real frame, and at a pulse of "
                f"{pulse} only {room} frames ahead of it do. Add delay in front, use a longer pulse, or let "
                "jpulse.pulsify convert jnp.pad, which takes any width."
            )
        frames = int(self.mode == "edge")
        return jax.ShapeDtypeStruct((*x.shape[:axis], frames, *x.shape[axis + 1 :]), x.dtype)


def _frames_until(position: jax.Array, target: Any, limit: int) -> jax.Array:
    """`clip(target - position, 0, limit)` as an int32, for a Python int or a 64-bit array `target`."""
    low, high = (jnp.asarray(word, jnp.uint32) for word in (target % _WORD, target // _WORD))
    borrowed = position[1] + (low < position[0]).astype(jnp.uint32)
    ahead = _clock.at_most(jnp.stack([low - position[0], high - borrowed]), limit)
    return jnp.where(high < borrowed, 0, ahead)
