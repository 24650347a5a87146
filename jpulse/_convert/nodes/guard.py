"""Keeps frames outside the signal from putting NaN into gradients.

Their cotangents are zero, but zero times an infinite derivative is not. A guard does nothing in a plain step.
Under differentiation it swaps such frames for a value at which the next operation is smooth.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jpulse._varying import vary_alike

HARMLESS = "harmless"  # The name of any operation that a rule vouches for.

# Finite, with finite derivatives, on all finite input.
_SMOOTH = frozenset(
    """
    abs add add_any and argmax argmin atan broadcast_in_dim ceil clamp complex concatenate conj
    conv_general_dilated convert_element_type copy cos cumsum dot_general dynamic_slice erf eq fft floor ge
    gt imag le logistic lt max min mul ne neg not or pad real reduce_max reduce_min reduce_sum reshape rev
    round select_n sign sin slice split square squeeze stack stop_gradient sub tanh tile transpose unstack
    """.split()
)

_ON_MATRICES = ("cholesky", "lu", "triangular_solve", "custom_linear_solve", "eigh", "svd", "qr")


def needs_guard(name: str) -> bool:
    """Whether the operation might be singular somewhere."""
    return name != HARMLESS and name not in _SMOOTH


def guard(x: jax.Array, valid: jax.Array, axis: int | None, name: str = "") -> jax.Array:
    """`valid` has a bool for each frame along `axis`, or one for all of `x`. `name` is the next operation."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return _guard_p.bind(*vary_alike([x, _spread(valid, x, axis)]), name=name)


def keep(valid: jax.Array, x: jax.Array, other: Any, axis: int | None) -> jax.Array:
    """The valid frames of `x`, and `other` in place of the rest."""
    return _select(_spread(valid, x, axis), x, other)


def _spread(valid: jax.Array, x: jax.Array, axis: int | None) -> jax.Array:
    return lax.broadcast_in_dim(valid, x.shape, () if axis is None else (axis,))


def _select(mask: jax.Array, x: jax.Array, other: Any) -> jax.Array:
    if not hasattr(other, "dtype") or other.dtype != x.dtype:
        other = lax.convert_element_type(other, x.dtype)
    return lax.select(mask, x, jnp.broadcast_to(other, x.shape))


def _jvp(primals: Any, tangents: Any, *, name: str) -> tuple[jax.Array, jax.Array]:
    x, mask = primals
    smooth: Any = 2 if name == "acosh" else 0.5
    if name in _ON_MATRICES and x.ndim > 2:
        smooth = jnp.eye(*x.shape[-2:]) * jnp.arange(1.0, 1 + x.shape[-1])[None]
    tangent = ad.instantiate_zeros(tangents[0])
    return _select(mask, x, smooth), _select(mask, tangent, 0)


def _batch(operands: Any, axes: Any, *, name: str) -> tuple[jax.Array, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    return _guard_p.bind(*(batching.bdim_at_front(*pair, size) for pair in zip(operands, axes)), name=name), 0


# Not a custom_jvp: under vmap, JAX takes it for granted that a rule batches its result as the function does.
_guard_p = Primitive("jpulse_guard")
_guard_p.def_impl(lambda x, mask, *, name: x)
_guard_p.def_abstract_eval(lambda x, mask, *, name: x)
mlir.register_lowering(_guard_p, lambda ctx, x, mask, *, name: [x])
ad.primitive_jvps[_guard_p] = _jvp
batching.primitive_batchers[_guard_p] = _batch
