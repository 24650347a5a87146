"""Builds an elementwise op from its value, its derivatives and what they need."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jpulse._marks import converting
from jpulse.pointwise._chain_rule import chain_rule

Saves = Literal["nothing", "output", "input"]
Op = Callable[..., jax.Array]
Derivative = Callable[..., ArrayLike] | float


def unary(f: Op, df: Derivative, saves: Saves = "input") -> Op:
    """Defines `op(x, *parameters) = f(x, *parameters)`, whose backward pass keeps only what `saves` names.

    `f` and `df` work in float32 or wider, and the result is rounded once to the dtype of `x`.

    Args:
        f: an elementwise function.
        df: its derivative, as a function of what is saved and then of the parameters: `df(x)` for
            `"input"`, `df(y)` for `"output"`, `df()` for `"nothing"`. A number will do for a constant.
            A boolean result lets the gradient pass or blocks it, even if it is infinite.
        saves: `"nothing"`, `"output"` or `"input"`. A parameter that is itself differentiated gets
            JAX's derivative of `f`, which also keeps the input.

    >>> expm1 = unary(jnp.expm1, lambda y: y + 1, saves="output")
    >>> float(jax.grad(expm1)(0.0))
    1.0
    """
    return _define(f, (df,), saves)


def binary(f: Op, df_left: Derivative, df_right: Derivative, saves: Saves = "input") -> Op:
    """Defines `op(a, b, *parameters)` as `unary` does. The operands broadcast against each other.

    With `saves="input"`, each derivative is called with both operands. An operand that no wanted
    derivative reads is not kept.

    >>> hypot = binary(jnp.hypot, lambda a, b: a / jnp.hypot(a, b), lambda a, b: b / jnp.hypot(a, b))
    >>> float(jax.grad(hypot, argnums=1)(0.0, 2.0))
    1.0
    """
    return _define(f, (df_left, df_right), saves)


def _define(f: Op, derivatives: Sequence[Derivative], saves: Saves) -> Op:
    if saves not in get_args(Saves):
        raise ValueError(f"saves must be 'nothing', 'output' or 'input', not {saves!r}.")
    name = getattr(f, "__name__", "op")
    arity = len(derivatives)

    def value(*arguments: jax.Array) -> jax.Array:
        dtype = _result_dtype(name, arguments[:arity])
        return f(*_widened(arguments, dtype)).astype(dtype)

    def push(arguments: Sequence[jax.Array], y: jax.Array, moving: dict[int, jax.Array]) -> jax.Array:
        saved = {"nothing": [], "output": [y], "input": arguments[:arity]}[saves]
        terms = []
        for i, tangent in zip(moving, _widened(list(moving.values()), y.dtype)):
            if i < arity:
                df = functools.partial(_slope, derivatives[i], y.dtype)
                terms.append(chain_rule(df, [*saved, *arguments[arity:]], tangent, y.shape, y.dtype))
            else:
                terms.append(_partial_jvp(f, _widened(arguments, y.dtype), i, tangent).astype(y.dtype))
        return functools.reduce(jnp.add, terms)

    @functools.wraps(f, updated=())
    def op(*arguments: ArrayLike, **named: ArrayLike) -> jax.Array:
        if named:
            arguments = inspect.signature(f).bind(*arguments, **named).args
        if len(arguments) < arity:
            raise TypeError(f"{name} takes {arity} operand(s), but got {len(arguments)}.")
        for argument in arguments:
            if not isinstance(argument, jax.Array) or jnp.iscomplexobj(argument):
                raise TypeError(f"{name} takes real arrays and numbers, not {argument!r}.")
        return _differentiable(value, push)(*arguments)

    return jax.jit(op, inline=True)


def _differentiable(value: Op, push: Op) -> Op:
    """`value`, whose tangent is `push(arguments, result, {index: tangent})` for the arguments that move."""
    core = jax.custom_jvp(value)
    # JAX traces the rule later, when the conversion that this call belongs to may be over.
    conversion = converting.value

    def jvp(arguments: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        y = core(*arguments)
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        if not moving:
            return y, jnp.zeros_like(y)
        # Without the checkpoint JAX would keep the derivative, a new array, in place of what it is made from.
        with converting(conversion):
            return y, jax.checkpoint(push, prevent_cse=False)(arguments, y, moving)

    core.defjvp(jvp, symbolic_zeros=True)
    return core


def _result_dtype(name: str, operands: Sequence[jax.Array]) -> np.dtype:
    if all(jax.typeof(x).weak_type for x in operands):
        return jnp.result_type(*operands, float)
    dtype = jnp.result_type(*operands)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} needs a floating-point operand, but got {dtype}. Convert it with astype.")
    return dtype


def _widened(arrays: Sequence[jax.Array], dtype: np.dtype) -> list[jax.Array]:
    return [jnp.asarray(x, np.float64 if dtype == np.float64 else np.float32) for x in arrays]


def _slope(df: Derivative, dtype: np.dtype, *saved: jax.Array) -> jax.Array:
    return jnp.asarray(df(*_widened(saved, dtype)) if callable(df) else df)


def _partial_jvp(f: Op, arguments: Sequence[jax.Array], i: int, tangent: jax.Array) -> jax.Array:
    return jax.jvp(lambda p: f(*arguments[:i], p, *arguments[i + 1 :]), (arguments[i],), (tangent,))[1]
