"""Keeps frames outside the signal from putting NaN into gradients.

Their cotangents are zero, but zero times an infinite derivative is not. A guard does nothing in a plain step.
Under differentiation it swaps such frames for a value at which the next operation is smooth.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# Finite, with finite derivatives, on all finite input.
_HARMLESS = frozenset(
    """
    abs add add_any and argmax argmin atan broadcast_in_dim ceil clamp complex concatenate conj
    conv_general_dilated convert_element_type copy cos cumsum dot_general dynamic_slice erf eq fft floor ge
    gt imag le logistic lt max min mul ne neg not or pad real reduce_max reduce_min reduce_sum reshape rev
    round select_n sign sin slice split square squeeze stack stop_gradient sub tanh tile transpose unstack
    """.split()
)


def needs_guard(name: str) -> bool:
    """Whether the operation might be singular somewhere."""
    return name not in _HARMLESS


def guard(x: jax.Array, valid: jax.Array, axis: int | None, name: str = "") -> jax.Array:
    """`valid` has a bool for each frame along `axis`, or one for all of `x`. `name` is the next operation."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return _guard(x, valid, axis, name)


def keep(valid: jax.Array, x: jax.Array, other: Any, axis: int | None) -> jax.Array:
    """The valid frames of `x`, and `other` in place of the rest."""
    mask = lax.broadcast_in_dim(valid, x.shape, () if axis is None else (axis,))
    other = lax.convert_element_type(other, x.dtype)
    return lax.select(mask, x, jnp.broadcast_to(other, x.shape))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _guard(x: jax.Array, valid: jax.Array, axis: int | None, name: str) -> jax.Array:
    return x


@_guard.defjvp
def _(axis: int | None, name: str, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, valid = primals
    smooth: Any = 2 if name == "acosh" else 0.5
    if (
        name in ("cholesky", "lu", "triangular_solve", "custom_linear_solve", "eigh", "svd", "qr")
        and x.ndim > 2
    ):
        smooth = jnp.eye(*x.shape[-2:]) * (1 + jnp.arange(x.shape[-1]))[None]
    return keep(valid, x, smooth, axis), keep(valid, tangents[0], 0, axis)
