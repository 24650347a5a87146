"""The named unary ops, binary ops and folds, with their rules for NaN and signed zeros."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jpulse import pointwise

Axes = tuple[int, ...]

UNARY: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "conjugate": lambda x: x,
    "negate": pointwise.negate,
    "abs": pointwise.abs,
    "sqrt": pointwise.sqrt,
    "exp": pointwise.exp,
    "log": pointwise.ln,
    "sin": pointwise.sin,
    "cos": pointwise.cos,
    "tanh": pointwise.tanh,
    "relu": pointwise.relu,
    "reciprocal": pointwise.recip,
}
# These never round, so a 16-bit operand can stay that narrow on its way to a matrix product.
EXACT_UNARY = frozenset({"identity", "conjugate", "negate", "abs", "relu"})

BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": pointwise.add,
    "mul": pointwise.mul,
    "min": pointwise.minimum,
    "max": pointwise.maximum,
}


def look_up[T](table: Mapping[str, T], name: str, what: str) -> T:
    if name not in table:
        raise ValueError(f"Unknown {what} {name!r}. Choose from {', '.join(table)}.")
    return table[name]


@partial(pointwise.unary, df=1.0, saves="nothing")
def plus_zero(x: Array) -> Array:
    """`x + 0`, which turns -0 into +0. XLA would drop the addition, as it does in a sum of one term."""
    return jnp.where(x == 0, 0, x)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _extreme(x: Array, axes: Axes, greatest: bool) -> Array:
    """Folds integers that are ordered as the floats are.

    XLA's own min and max lose NaN and the sign of zero in large reductions on the CPU.
    """
    integers = np.iinfo(f"int{8 * x.dtype.itemsize}")
    flip_negative = lambda bits: jnp.where(bits < 0, bits ^ integers.max, bits)
    keys = flip_negative(lax.bitcast_convert_type(x, integers.dtype))
    # Both ends of the integer range read back as NaN.
    keys = jnp.where(jnp.isnan(x), integers.max if greatest else integers.min, keys)
    best = jnp.max(keys, axes) if greatest else jnp.min(keys, axes)
    return lax.bitcast_convert_type(flip_negative(best), x.dtype)


@_extreme.defjvp
def _extreme_jvp(
    axes: Axes, greatest: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    y = _extreme(x, axes, greatest)
    # As in dfdx, every tied element gets the whole gradient.
    return y, jnp.sum(jnp.where(x == lax.expand_dims(y, axes), tangent, 0), axes)


class Fold(NamedTuple):
    """A reduction over some axes, and its value over no elements."""

    apply: Callable[[Array, Axes], Array]
    empty: float


FOLDS = {
    "sum": Fold(lambda x, axes: plus_zero(jnp.sum(x, axes)), 0.0),
    "product": Fold(jnp.prod, 1.0),
    "prod": Fold(jnp.prod, 1.0),
    "min": Fold(lambda x, axes: _extreme(x, axes, False), np.inf),
    "max": Fold(lambda x, axes: _extreme(x, axes, True), -np.inf),
}


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def weighted_addend(unary: Callable[[Array], Array], beta: Array, addend: Array) -> Array:
    """`beta * unary(addend)`. A zero `beta` gives -0, the one value whose addition changes nothing."""
    return jnp.where(beta == 0, -0.0, beta * unary(addend))


@weighted_addend.defjvp
def _weighted_addend_jvp(
    unary: Callable[[Array], Array], primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    beta, addend = primals
    value, slope = jax.jvp(unary, (addend,), (jnp.ones_like(addend),))
    # Only what would give NaN is cut off, so that a beta that starts at zero can still be learned.
    ignored = (beta == 0) & ~(jnp.isfinite(addend) & jnp.isfinite(value) & jnp.isfinite(slope))
    product = lambda beta, addend: jnp.where(ignored, 0, beta * unary(jnp.where(ignored, 1, addend)))
    return weighted_addend(unary, beta, addend), jax.jvp(product, primals, tangents)[1]
