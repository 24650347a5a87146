"""Selects among the frames of a chunk."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def keep(valid: Any, x: jax.Array, other: Any, axis: int | None) -> jax.Array:
    """The valid frames of `x`, and `other` in place of the rest.

    `valid` has a bool for each frame along `axis`, or with no axis one for all of `x`.
    """
    return select(spread(valid, x, axis), x, other)


def select(mask: jax.Array, x: jax.Array, other: Any) -> jax.Array:
    """`jnp.where` with the shape and dtype of `x`."""
    if not hasattr(other, "dtype") or other.dtype != x.dtype:
        other = lax.convert_element_type(other, x.dtype)
    return lax.select(mask, x, jnp.broadcast_to(other, x.shape))


def spread(valid: Any, x: jax.Array, axis: int | None) -> jax.Array:
    """`valid`, as `keep` takes it, in the shape of `x`."""
    return lax.broadcast_in_dim(valid, x.shape, () if axis is None else (axis,))


def counting(start: int, count: int) -> Any:
    """`count` int32s from `start` on, as an iota where a constant would be large."""
    if count <= 16:
        return np.arange(start, start + count, dtype=np.int32)
    return lax.iota(np.int32, count) + np.int32(start)


def padded(x: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    """`x` with zero frames added at its ends. A negative count takes frames away."""
    pads = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, np.zeros((), x.dtype), pads) if before or after else x


def window(x: jax.Array, start: Any, frames: int, axis: int) -> jax.Array:
    """`frames` frames from `start` on, which may be traced and must leave room for them."""
    if frames == x.shape[axis]:
        return x
    if isinstance(start, int):
        return lax.slice_in_dim(x, start, start + frames, axis=axis)
    return lax.dynamic_slice_in_dim(x, start, frames, axis, allow_negative_indices=False)


def by_pulse(x: jax.Array, pulses: int, axis: int) -> jax.Array:
    """A chunk's pulses, stacked along a new first axis."""
    return jnp.moveaxis(
        x.reshape(*x.shape[:axis], pulses, x.shape[axis] // pulses, *x.shape[axis + 1 :]), axis, 0
    )


def joined(pulses: jax.Array, axis: int) -> jax.Array:
    """The inverse of `by_pulse`."""
    return lax.collapse(jnp.moveaxis(pulses, 0, axis), axis, axis + 2)
