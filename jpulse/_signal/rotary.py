"""Rotary position embedding whose accuracy does not fall with the position."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jpulse import _clock, _marks
from jpulse._types import at_least_float32


def rotary(x: ArrayLike, *, base: float = 10000.0, interleaved: bool = False) -> jax.Array:
    """Turns pair `n` of frame `t` by the angle `t * base ** (-2 * n / dim)`.

    Angles are reduced to one turn in integer arithmetic, so late frames are as accurate as early ones.

    Args:
        x: `[..., time, heads, dim]`, with an even `dim`.
        base: the larger it is, the slower the last pairs turn.
        interleaved: pair `n` is features `2n` and `2n + 1`, rather than `n` and `n + dim / 2`.

    >>> x = jnp.array([[[1.0, 0.0]], [[1.0, 0.0]]])
    >>> [round(float(feature), 4) for feature in rotary(x)[1, 0]]  # cos 1, sin 1
    [0.5403, 0.8415]
    """
    x = jnp.asarray(x)
    if x.ndim < 3 or x.shape[-1] % 2:
        raise ValueError(f"rotary takes [..., time, heads, dim] with an even dim, not {x.shape}.")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"rotary takes real floats, not {x.dtype}.")
    if not 0 < base < math.inf:
        raise ValueError(f"rotary: base must be positive and finite, not {base}.")
    return _marks.call(Rotate(float(base), bool(interleaved)), x)


@dataclasses.dataclass(frozen=True)
class Rotate(_marks.Marked):
    """`rotary` on a checked argument."""

    base: float
    interleaved: bool

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return rotate(arrays[0], _clock.start(), base=self.base, interleaved=self.interleaved)

    def is_batch_axis(self, axis: int, rank: int) -> bool:
        return axis < rank - 3

    def takes_batch_axes(self, operands: int) -> Sequence[bool]:
        return (True,)


def rotate(x: jax.Array, start: jax.Array, *, base: float, interleaved: bool) -> jax.Array:
    """`rotary` for frames whose first has the index that the clock `start` reads.

    Indices count modulo 2**64, so a start below zero may be given in two's complement.
    """
    time, _, dim = x.shape[-3:]
    wide = at_least_float32(x.dtype)
    low = start[0] + jnp.arange(time, dtype=jnp.uint32)[:, None, None]
    high = start[1] + (low < start[0]).astype(jnp.uint32)
    angles = _angles(low, high, base ** -(np.arange(0, dim, 2).reshape(1, 1, -1) / dim), wide)
    cos, sin = (jnp.expand_dims(f(angles), range(x.ndim - 3)) for f in (jnp.cos, jnp.sin))

    axis = -1 if interleaved else -2
    pairs = x.astype(wide).reshape(*x.shape[:-1], *((dim // 2, 2) if interleaved else (2, dim // 2)))
    # A flip fuses with its neighbours on a GPU, where joining two halves would be a slow launch of its own.
    signs = jnp.expand_dims(
        jnp.array([-1, 1], wide), [i for i in range(pairs.ndim) if i != pairs.ndim + axis]
    )
    turned = pairs * jnp.expand_dims(cos, axis) + jnp.flip(pairs, axis) * (jnp.expand_dims(sin, axis) * signs)
    return turned.reshape(x.shape).astype(x.dtype)


def _angles(low: jax.Array, high: jax.Array, rates: np.ndarray, dtype: np.dtype) -> jax.Array:
    """`index * rates` within about [-pi, pi], for a 64-bit index and rates in radians per frame.

    A rate is held as a 64-bit fraction of a turn, so whole turns drop out as the product overflows.
    """
    fraction = (rates / (2 * np.pi) % 1 * 2.0**64).astype(np.uint64)
    rate_low, rate_high = fraction.astype(np.uint32), (fraction >> np.uint64(32)).astype(np.uint32)
    upper = low * rate_high + high * rate_low + _clock.upper_word(low, rate_low)
    signed = jax.lax.bitcast_convert_type(upper, jnp.int32).astype(dtype)
    if dtype == np.float64:
        signed += (low * rate_low).astype(dtype) / 2.0**32
    return signed * (2 * math.pi / 2**32)
