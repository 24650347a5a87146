"""dfdx's ops of one operand."""

import functools
import math
import operator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jpulse.pointwise._define import Op, unary


@partial(unary, df=-1.0, saves="nothing")
def negate(x: Array) -> Array:
    """`-x`."""
    return -x


@partial(unary, df=lambda y: y, saves="output")
def exp(x: Array) -> Array:
    """`e ** x`."""
    return jnp.exp(x)


@partial(unary, df=lambda y: 0.5 / y, saves="output")
def sqrt(x: Array) -> Array:
    """The square root."""
    return jnp.sqrt(x)


@partial(unary, df=lambda y: -y * y, saves="output")
def recip(x: Array) -> Array:
    """`1 / x`."""
    return 1 / x


@partial(unary, df=lambda y: y * (1 - y), saves="output")
def sigmoid(x: Array) -> Array:
    """`1 / (1 + e ** -x)`."""
    return lax.logistic(x)


@partial(unary, df=lambda y: (1 - y) * (1 + y), saves="output")
def tanh(x: Array) -> Array:
    """The hyperbolic tangent."""
    return jnp.tanh(x)


@partial(unary, df=jnp.sign, saves="input")
def abs(x: Array) -> Array:
    """The absolute value. Its gradient at 0 is 0."""
    return jnp.abs(x)


@partial(unary, df=lambda x: x > 0, saves="input")
def relu(x: Array) -> Array:
    """`max(x, +0)`, and NaN for NaN. Its gradient at 0 is 0."""
    return jnp.where(x <= 0, 0, x)


@partial(unary, df=lambda x: 2 * x, saves="input")
def square(x: Array) -> Array:
    """`x * x`."""
    return x * x


@partial(unary, df=lambda x: 1 / x, saves="input")
def ln(x: Array) -> Array:
    """The natural logarithm."""
    return jnp.log(x)


@partial(unary, df=jnp.cos, saves="input")
def sin(x: Array) -> Array:
    """The sine, in radians."""
    return jnp.sin(x)


@partial(unary, df=lambda x: -jnp.sin(x), saves="input")
def cos(x: Array) -> Array:
    """The cosine, in radians."""
    return jnp.cos(x)


def _power_slope(x: Array, exponent: Array) -> Array:
    # x ** 0 is flat at 0 too, where the plain formula gives 0 * inf.
    return exponent * powf(x, jnp.where((exponent == 0) & (x == 0), 0, exponent - 1))


@partial(unary, df=_power_slope, saves="input")
def powf(x: Array, exponent: Array) -> Array:
    """`x ** exponent`."""
    return jnp.power(x, exponent)


def powi(x: ArrayLike, exponent: int | Array) -> Array:
    """`x ** exponent` for an integer exponent. A Python integer is applied by repeated multiplication."""
    if not jnp.issubdtype(jnp.result_type(exponent), jnp.integer):
        raise TypeError(f"powi takes an integer exponent, not {exponent!r}. Use powf.")
    if isinstance(exponent, jax.Array) or jnp.ndim(exponent):
        return powf(x, exponent)
    return _integer_power(operator.index(exponent))(x)


@functools.cache
def _integer_power(n: int) -> Op:
    @partial(unary, df=lambda x: n * x ** (n - 1) if n else 0.0, saves="input")
    def powi(x: Array) -> Array:
        return x**n

    return powi


def _within(x: Array, low: Array, high: Array) -> Array:
    return (low <= x) & (x <= high)


@partial(unary, df=_within, saves="input")
def clamp(x: Array, min: Array, max: Array) -> Array:
    """Limits `x` to `[min, max]`. On a bound the whole gradient goes to `x`."""
    return jnp.where(_within(x, min, max), x, jnp.clip(x, min, max))


@partial(unary, df=lambda x, value: ~jnp.isnan(x), saves="input")
def nans_to(x: Array, value: Array) -> Array:
    """Replaces each NaN with `value`."""
    return jnp.where(jnp.isnan(x), value, x)


_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_gate(x: Array) -> Array:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    return lax.logistic(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


def _fast_gelu_slope(x: Array) -> Array:
    x = jnp.clip(x, -30, 30)  # The gate is exactly 0 or 1 by then, and x * x may overflow further out.
    gate = _gelu_gate(x)
    return gate + x * gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x)


@partial(unary, df=_fast_gelu_slope, saves="input")
def fast_gelu(x: Array) -> Array:
    """`x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))`."""
    return x * _gelu_gate(x)


def _normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * lax.erf(x * math.sqrt(0.5))


def _accurate_gelu_slope(x: Array) -> Array:
    return _normal_cdf(x) + x * jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5


@partial(unary, df=_accurate_gelu_slope, saves="input")
def accurate_gelu(x: Array) -> Array:
    """`x` times the standard normal distribution function at `x`."""
    return x * _normal_cdf(x)
