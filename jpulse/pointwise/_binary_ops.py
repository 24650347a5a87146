"""dfdx's ops of two operands. With a number for one of them, they are also its scalar ops."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jpulse.pointwise._define import binary


@partial(binary, df_left=1.0, df_right=1.0, saves="nothing")
def add(a: Array, b: Array) -> Array:
    """`a + b`."""
    return a + b


@partial(binary, df_left=1.0, df_right=-1.0, saves="nothing")
def sub(a: Array, b: Array) -> Array:
    """`a - b`."""
    return a - b


@partial(binary, df_left=lambda a, b: b, df_right=lambda a, b: a, saves="input")
def mul(a: Array, b: Array) -> Array:
    """`a * b`."""
    return a * b


@partial(binary, df_left=lambda a, b: 1 / b, df_right=lambda a, b: -(a / b) * (1 / b), saves="input")
def div(a: Array, b: Array) -> Array:
    """`a / b`."""
    return a / b


def _share_of_greater(a: Array, b: Array) -> Array:
    return jnp.where(a > b, 1.0, jnp.where(a < b, 0.0, 0.5))


def _share_of_lesser(a: Array, b: Array) -> Array:
    return _share_of_greater(b, a)


def _unless_nan(a: Array, b: Array, result: Array) -> Array:
    return jnp.where(jnp.isnan(a), a, jnp.where(jnp.isnan(b), b, result))


@partial(binary, df_left=_share_of_greater, df_right=_share_of_lesser, saves="input")
def maximum(a: Array, b: Array) -> Array:
    """The greater operand, or the first that is NaN. +0 is above -0. A tie splits the gradient evenly."""
    return _unless_nan(a, b, jnp.maximum(a, b))


@partial(binary, df_left=_share_of_lesser, df_right=_share_of_greater, saves="input")
def minimum(a: Array, b: Array) -> Array:
    """The lesser operand, or the first that is NaN. -0 is below +0. A tie splits the gradient evenly."""
    return _unless_nan(a, b, jnp.minimum(a, b))


def _huber_slope(a: Array, b: Array, delta: Array) -> Array:
    return jnp.where(a - b > delta, delta, jnp.where(a - b < -delta, -delta, a - b))


@partial(binary, df_left=_huber_slope, df_right=lambda a, b, delta: _huber_slope(b, a, delta), saves="input")
def huber_error(a: Array, b: Array, delta: Array) -> Array:
    """Half the squared difference up to a distance of `delta`, and linear from there on."""
    distance = jnp.abs(a - b)
    return jnp.where(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta))


@partial(binary, df_left=lambda x, p: lax.logistic(x) - p, df_right=lambda x, p: -x, saves="input")
def bce_with_logits(logits: Array, target: Array) -> Array:
    """The binary cross-entropy between `sigmoid(logits)` and the probability `target`."""
    return jnp.maximum(logits, 0) - logits * target + jnp.log1p(jnp.exp(-jnp.abs(logits)))


@partial(
    binary,
    df_left=lambda x, slope: jnp.where(x < 0, slope, 1),
    df_right=lambda x, slope: jnp.where(x < 0, x, 0),
    saves="input",
)
def prelu(x: Array, slope: Array) -> Array:
    """`slope * x` where `x` is negative, and `x` elsewhere."""
    return jnp.where(x < 0, slope * x, x)
