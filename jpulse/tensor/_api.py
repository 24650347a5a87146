"""The public signatures. They only sort static arguments from run-time ones, as they run on every call."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jpulse.tensor import _programs
from jpulse.tensor._dtypes import require_x64
from jpulse.tensor._programs import Names, Plan

Unary = str | Sequence[str | None] | None


def contract(
    spec: str,
    *operands: ArrayLike,
    unary: Unary = None,
    alpha: ArrayLike = 1.0,
    addend: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    addend_unary: str = "identity",
    addend_modes: str | None = None,
    extents: Mapping[str, int] | None = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """`alpha * sum(u0(A0) * u1(A1) * ...) + beta * u(addend)`, summed over the modes that the output lacks.

    Args:
        spec: einsum notation. A mode of extent 1 broadcasts, and one repeated in an operand takes a diagonal.
        operands: one or more float16, bfloat16, float32 or float64 arrays.
        unary: a name for all operands, or one for each: identity, conjugate, negate, abs, sqrt, exp, log,
            sin, cos, tanh, relu or reciprocal.
        alpha: a scalar, which may be traced.
        addend: an array that broadcasts against the output.
        beta: a scalar, which may be traced; 1 by default. Zero ignores the addend, even if it is NaN.
        addend_unary: the addend's unary op.
        addend_modes: the addend's modes, if they are not the last ones of the output.
        extents: the extent of each output mode that no operand has. The result is broadcast along it.
        compute_dtype: float32 or float64. A float64 input forces float64. If it is not given, matrix
            products follow `jax.default_matmul_precision`; if it is, they use its full precision.
        out_dtype: by default the dtype that the inputs share, else the wider of float32 and theirs.

    >>> import jax.numpy as jnp
    >>> contract("ij,j->i", -jnp.eye(2), jnp.ones(2), unary=("abs", None), alpha=3.0).tolist()
    [3.0, 3.0]
    """
    _check(spec, operands, addend, beta)
    plan = Plan(
        spec,
        _names(unary),
        _type(compute_dtype),
        _type(out_dtype),
        _items(extents),
        (),
        addend_modes,
        addend_unary,
    )
    return _programs.contract(plan, operands, _unless_one(alpha), addend, _unless_one(beta))


def reduce(
    spec: str,
    a: ArrayLike,
    op: str = "sum",
    *,
    unary: Unary = None,
    alpha: ArrayLike = 1.0,
    addend: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    addend_unary: str = "identity",
    addend_modes: str | None = None,
    extents: Mapping[str, int] | None = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """`alpha * op(u(a)) + beta * u(addend)`, folded over the modes that the output lacks.

    `op` is sum, product (or prod), min or max; over no elements they give 0, 1, inf and -inf.
    min and max propagate NaN, order -0 below +0, and give every tied element the whole gradient.
    The other arguments are those of `contract`.

    >>> import jax.numpy as jnp
    >>> reduce("ij->i", jnp.array([[1.0, -5.0], [2.0, 0.0]]), "max", unary="abs").tolist()
    [5.0, 2.0]
    """
    _check(spec, (a,), addend, beta)
    plan = Plan(
        spec,
        _names(unary),
        _type(compute_dtype),
        _type(out_dtype),
        _items(extents),
        op,
        addend_modes,
        addend_unary,
    )
    return _programs.reduce(plan, a, _unless_one(alpha), addend, _unless_one(beta))


def permute(
    spec: str,
    a: ArrayLike,
    *,
    unary: Unary = None,
    alpha: ArrayLike = 1.0,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """`alpha * u(a)` with its modes reordered. The arguments are those of `contract`.

    >>> import jax.numpy as jnp
    >>> permute("...c->c...", jnp.ones((2, 3, 4)), out_dtype=jnp.bfloat16).shape
    (4, 2, 3)
    """
    _check(spec, (a,))
    return _programs.permute(
        Plan(spec, _names(unary), _type(compute_dtype), _type(out_dtype)), a, _unless_one(alpha)
    )


def elementwise(
    spec: str,
    *operands: ArrayLike,
    ops: str | Sequence[str] = "add",
    scales: Sequence[ArrayLike] | Array | None = None,
    unary: Unary = None,
    extents: Mapping[str, int] | None = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """`f(s0 * u0(A), s1 * u1(B))`, or with a third operand `g(f(...), s2 * u2(C))`. No mode may be dropped.

    Args:
        ops: one name for both `f` and `g`, or one for each: add, mul, min or max.
        scales: a scalar for each operand, which may be traced. Zero times NaN is NaN here.

    The other arguments are those of `contract`.

    >>> import jax.numpy as jnp
    >>> elementwise("i,j->ij", jnp.arange(2.0), jnp.arange(3.0), ops="max", scales=(3, 1)).tolist()
    [[0.0, 1.0, 2.0], [3.0, 3.0, 3.0]]
    """
    _check(spec, operands)
    if scales is not None and not isinstance(scales, Sequence) and np.ndim(scales) != 1:
        raise ValueError(f"scales takes a scalar for each operand, not {scales!r}.")
    plan = Plan(spec, _names(unary), _type(compute_dtype), _type(out_dtype), _items(extents), _names(ops))
    each = [None] * len(operands) if scales is None else [_unless_one(scale) for scale in scales]
    return _programs.elementwise(plan, operands, each)


def _check(spec: str, operands: Sequence[Any], addend: Any = None, beta: Any = None) -> None:
    """Makes the checks that cannot wait until `jax.jit` has converted the arguments."""
    if not isinstance(spec, str):
        raise TypeError(f"The spec must be a string such as 'ij,jk->ik', not a {type(spec).__name__}.")
    for i, x in enumerate((*operands, addend)):
        if isinstance(x, np.ndarray) and x.dtype == np.float64:
            require_x64(f"The dtype of operand {i}" if i < len(operands) else "The dtype of the addend")
    if addend is None and beta is not None and not (isinstance(beta, int | float) and beta == 0):
        raise ValueError("beta scales the addend, but no addend was given.")


def _names(names: Unary) -> Names:
    if names is None or isinstance(names, str):
        return "identity" if names is None else names
    if not isinstance(names, Sequence):
        raise TypeError(f"Ops are given by name, such as 'exp' or ('exp', 'abs'), not as {names!r}.")
    return tuple("identity" if name is None else name for name in names)


def _type(dtype: DTypeLike | None) -> type | None:
    """A dtype is no safe cache key, since `np.dtype("float64") == None`."""
    return None if dtype is None else np.dtype(dtype).type


def _items(extents: Mapping[str, int] | None) -> tuple[tuple[str, int], ...]:
    return tuple(extents.items()) if extents else ()


def _unless_one(scale: Any) -> Any:
    """None for a literal 1, which needs neither a transfer to the device nor a pass over the result."""
    return None if isinstance(scale, (int, float)) and scale == 1 else scale
