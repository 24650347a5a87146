"""A 64-bit counter that works without x64, so that streams have no maximum length.

A clock is `uint32[2]`: the low word, then the high word.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_WORD = 2**32


def words(count: int) -> np.ndarray:
    """A clock on the host that reads `count`."""
    return np.array([count % _WORD, count // _WORD], np.uint32)


def reading(clock: ArrayLike) -> int:
    """The inverse of `words`."""
    low, high = np.asarray(clock).tolist()
    return low + high * _WORD


def start(count: int = 0) -> jax.Array:
    """A clock that reads `count`."""
    return jnp.array(words(count))


def tick(clock: jax.Array, count: ArrayLike = 1) -> jax.Array:
    """The clock `count` later, for `0 <= count < 2**32`."""
    low = clock[0] + jnp.asarray(count, jnp.uint32)
    return jnp.stack([low, clock[1] + (low < clock[0]).astype(jnp.uint32)])


def at_most(clock: jax.Array, limit: int) -> jax.Array:
    """`min(reading, limit)` as an int32."""
    low = jnp.minimum(clock[0], np.uint32(limit))
    return jnp.where(clock[1] > 0, np.uint32(limit), low).astype(jnp.int32)


def modulo(clock: jax.Array, period: int, times: int = 1) -> jax.Array:
    """`reading * times % period` as an int32, for `period < 2**31`."""
    low, high = (clock[word] % np.uint32(period) for word in (0, 1))
    total = _product_modulo(low, times, period) + _product_modulo(high, times * _WORD, period)
    return (total % np.uint32(period)).astype(jnp.int32)


def scaled(clock: jax.Array, times: int, plus: int) -> jax.Array:
    """A clock that reads `reading * times + plus`, modulo 2**64, for `0 <= times < 2**32`."""
    factor, offset = np.uint32(times), start(plus % _WORD**2)
    high = clock[1] * factor + upper_word(clock[0], factor) + offset[1]
    return tick(jnp.stack([clock[0] * factor, high]), offset[0])


def upper_word(a: jax.Array, b: np.ndarray | np.uint32) -> jax.Array:
    """`a * b >> 32` for uint32s, from products of their 16-bit halves."""
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def _product_modulo(x: jax.Array, factor: int, period: int) -> jax.Array:
    """`x * factor % period` for `x < period`, in digits narrow enough that nothing overflows."""
    factor, modulus = factor % period, np.uint32(period)
    if factor * period < _WORD:
        return x * np.uint32(factor) % modulus
    base = _WORD // period
    carried = _product_modulo(x, factor // base, period) * np.uint32(base) % modulus
    return (carried + x * np.uint32(factor % base) % modulus) % modulus
