"""First-order linear recurrences, which `pulsify` cannot see through `lax.associative_scan`."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jpulse import _marks
from jpulse._ops import checks


def linear_recurrence(a: ArrayLike, b: ArrayLike, *, axis: int = 0, initial: ArrayLike = 0) -> jax.Array:
    """Every `h[t] = a[t] * h[t - 1] + b[t]`, by a parallel scan.

    Args:
        a: the decay, real or complex. It broadcasts against `b`.
        b: the input.
        axis: the time axis of the result.
        initial: `h[-1]`. It broadcasts against one frame of the result.

    >>> linear_recurrence(0.5, jnp.ones(3)).tolist()
    [1.0, 1.5, 1.75]
    """
    with jax.numpy_dtype_promotion("standard"):  # JAX releases differ on whether real meets complex.
        dtype = jnp.result_type(a, b, initial)
    a, b = jnp.broadcast_arrays(jnp.asarray(a, dtype), jnp.asarray(b, dtype))
    axis = checks.axis_of("linear_recurrence", axis, b)
    initial = jnp.broadcast_to(jnp.asarray(initial, dtype), b.shape[:axis] + b.shape[axis + 1 :])
    return _marks.call(Recur(axis - b.ndim), a, b, initial)


@dataclasses.dataclass(frozen=True)
class Recur(_marks.Marked):
    """`linear_recurrence` on checked arguments. `axis` counts from the end."""

    axis: int

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        a, b, initial = arrays
        gain, driven = self.from_zero(a, b)
        return scaled(gain, jnp.expand_dims(initial, self.axis)) + driven

    def from_zero(self, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The product of the decays so far, and the result for an initial state of zero."""
        compose = lambda early, late: (early[0] * late[0], late[0] * early[1] + late[1])
        return lax.associative_scan(compose, (a, b), axis=self.axis % b.ndim)

    def is_batch_axis(self, axis: int, rank: int) -> bool:
        return axis != rank + self.axis

    def takes_batch_axes(self, operands: int) -> Sequence[bool]:
        return (True,) * operands


def scaled(gain: jax.Array, state: jax.Array) -> jax.Array:
    """`gain * state`, where a gain that has overflowed does not turn a zero state into NaN."""
    return jnp.where(jnp.isfinite(gain) | (state != 0), gain, 0) * state
