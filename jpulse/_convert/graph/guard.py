"""Keeps frames outside the signal, and branches that are not taken, from putting NaN into gradients.

Their cotangents are zero, but zero times an infinite derivative is not. These ops do nothing in a plain step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jpulse._convert.graph.operations import Operation
from jpulse._frames import select, spread
from jpulse._varying import vary_alike
from jpulse.pallas.fused.region import GUARD

# Finite, with finite derivatives, on all finite input.
_SMOOTH = frozenset(
    """
    abs add add_any and argmax argmin atan broadcast_in_dim ceil clamp complex concatenate conj
    conv_general_dilated convert_element_type copy cos cumsum dot_general dynamic_slice erf eq fft floor ge
    gt imag iota jpulse_no_derivative le logistic lt max min mul ne neg not or pad real reduce_max reduce_min
    reduce_sum reshape rev round select_n sign sin slice split square squeeze stack stop_gradient sub tanh
    tile transpose unstack
    """.split()
)

_ON_MATRICES = ("cholesky", "lu", "triangular_solve", "eigh", "svd", "qr")


def hazard(operation: Operation) -> str | None:
    """The name of a primitive in the operation that might be singular somewhere, if there is one."""
    risky = [name for name in operation.primitives() if name not in _SMOOTH]
    return next((name for name in risky if name in _ON_MATRICES), risky[-1] if risky else None)


def guard(x: jax.Array, valid: jax.Array, axis: int | None, hazard: str = "") -> jax.Array:
    """Under differentiation, swaps the frames that are not valid for a value at which `hazard` is smooth."""
    return guard_where(x, spread(valid, x, axis), hazard)


def guard_where(x: jax.Array, mask: jax.Array, hazard: str = "") -> jax.Array:
    """The same, with a bool for each entry."""
    return _guard_p.bind(*vary_alike([x, mask]), hazard=hazard) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def gate(x: jax.Array, is_taken: jax.Array) -> jax.Array:
    """Unless `is_taken`, drops what is not finite in the cotangent of `x`."""
    return _gate_p.bind(*vary_alike([x, spread(is_taken, x, None)]))


def no_derivative(x: jax.Array) -> jax.Array:
    """`x`, but differentiating it raises."""
    return _no_derivative_p.bind(x)


def underivable(why: str) -> NotImplementedError:
    return NotImplementedError(
        f"This stream has a custom_jvp or custom_vjp function in it {why}, and its rule cannot be applied "
        "chunk by chunk. Keep custom derivatives to functions of one frame at a time, or differentiate the "
        "whole-signal function."
    )


def _identity(name: str) -> Primitive:
    """A primitive that gives its first operand. All its operands have one shape."""

    def batch(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
        size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
        return primitive.bind(
            *(batching.bdim_at_front(*pair, size) for pair in zip(operands, axes)), **params
        ), 0

    primitive = Primitive(name)
    primitive.def_impl(lambda x, *_, **__: x)
    primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(primitive, lambda ctx, x, *_, **__: [x])
    batching.primitive_batchers[primitive] = batch
    return primitive


def _guard_jvp(primals: Any, tangents: Any, *, hazard: str) -> tuple[jax.Array, jax.Array]:
    x, mask = primals
    smooth: Any = 2 if hazard == "acosh" else 0.5
    if hazard in _ON_MATRICES and x.ndim > 2:
        smooth = jnp.eye(*x.shape[-2:]) * jnp.arange(1.0, 1 + x.shape[-1])[None]
    return select(mask, x, smooth), select(mask, ad.instantiate_zeros(tangents[0]), 0)


def _gate_transpose(cotangent: Any, x: Any, is_taken: jax.Array) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    return [select(is_taken | jnp.isfinite(cotangent), cotangent, 0), None]


def _refuse_jvp(primals: Any, tangents: Any) -> Any:
    raise underivable("that works along time")


# Not custom_jvps: under vmap, JAX takes it for granted that a rule batches its result as the function does.
_guard_p, _gate_p, _no_derivative_p = map(_identity, (GUARD, "jpulse_gate", "jpulse_no_derivative"))
ad.primitive_jvps[_guard_p] = _guard_jvp
ad.primitive_jvps[_gate_p] = lambda xs, ts: (
    xs[0],
    _gate_p.bind(*vary_alike([ad.instantiate_zeros(ts[0]), xs[1]])),
)
ad.primitive_transposes[_gate_p] = _gate_transpose
ad.primitive_jvps[_no_derivative_p] = _refuse_jvp
