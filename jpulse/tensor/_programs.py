"""The four ops as jitted programs, so that each is fused even outside `jax.jit` and is checked only once."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jpulse.tensor import _dtypes, _modes
from jpulse.tensor._arithmetic import BINARY, EXACT_UNARY, FOLDS, UNARY, look_up, weighted_addend
from jpulse.tensor._contraction import sum_of_products
from jpulse.tensor._dtypes import Types
from jpulse.tensor._modes import Labelled, Problem

Names = str | tuple[str, ...]


class Plan(NamedTuple):
    """All that is static in a call."""

    spec: str
    unary: Names
    compute_dtype: Any
    out_dtype: Any
    extents: tuple[tuple[str, int], ...] = ()
    ops: Names = ()
    addend_modes: str | None = None
    addend_unary: str = "identity"


_program = partial(jax.jit, static_argnums=0, inline=True)


@_program
def contract(plan: Plan, operands: Sequence[Array], alpha: Any, addend: Any, beta: Any) -> Array:
    problem, types = _prepare(plan, operands, addend)
    factors = _read(plan, problem, types, keep_narrow=len(operands) > 1)
    if _is_empty(problem):
        total = Labelled(jnp.zeros((), types.compute), ())
    else:
        total = sum_of_products(factors, problem.output, types, final=alpha is None and addend is None)
    return _epilogue(plan, problem, types, total, alpha, beta)


@_program
def reduce(plan: Plan, a: Array, alpha: Any, addend: Any, beta: Any) -> Array:
    problem, types = _prepare(plan, [a], addend)
    fold = look_up(FOLDS, str(plan.ops), "reduction")
    (total,) = _read(plan, problem, types)
    if _is_empty(problem):
        total = Labelled(jnp.full((), fold.empty, types.compute), ())
    elif problem.reduced:
        kept = tuple(mode for mode in total.modes if mode in problem.output)
        total = Labelled(fold.apply(total.array, total.axes(problem.reduced)), kept)
    return _epilogue(plan, problem, types, total, alpha, beta)


@_program
def permute(plan: Plan, a: Array, alpha: Any) -> Array:
    types = _dtypes.choose({"operand 0": a}, plan.compute_dtype, plan.out_dtype)
    (operand,), output = _modes.parse(plan.spec, [a])
    for mode in operand.modes + output:
        if operand.modes.count(mode) != 1 or mode not in output:
            raise ValueError(
                f"A permutation has each mode once on each side, but {plan.spec!r} has {mode!r} "
                f"{operand.modes.count(mode)} time(s) in operand 0 and {output.count(mode)} in the output."
            )
    problem = _modes.resolve([operand], None, output, {})
    return _epilogue(plan, problem, types, _read(plan, problem, types)[0], alpha, None)


@_program
def elementwise(plan: Plan, operands: Sequence[Array], scales: Sequence[Any]) -> Array:
    if len(operands) not in (2, 3):
        raise ValueError(f"elementwise takes two or three operands, not {len(operands)}.")
    if len(scales) != len(operands):
        raise ValueError(f"scales has {len(scales)} entries for {len(operands)} operands.")
    problem, types = _prepare(plan, operands, None)
    for i, operand in enumerate(problem.operands):
        for mode in operand.modes:
            if mode not in problem.output:
                raise ValueError(
                    f"elementwise cannot drop a mode, but the output of {plan.spec!r} lacks mode {mode!r} "
                    f"of operand {i}. Write every mode after '->'."
                )
    result, *terms = (
        _scaled(operand.aligned(problem.output), f"scales[{i}]", scales[i])
        for i, operand in enumerate(_read(plan, problem, types))
    )
    for name, term in zip(_one_each(plan.ops, len(terms), "ops"), terms):
        result = look_up(BINARY, name, "binary op")(result, term)
    return jnp.broadcast_to(_dtypes.store(result, types.out), problem.shape)


def _prepare(plan: Plan, arrays: Sequence[Array], addend: Array | None) -> tuple[Problem, Types]:
    inputs = {f"operand {i}": array for i, array in enumerate(arrays)}
    if addend is not None:
        inputs["the addend"] = addend
    types = _dtypes.choose(inputs, plan.compute_dtype, plan.out_dtype)
    operands, output = _modes.parse(plan.spec, arrays)
    labelled = None if addend is None else _modes.label_addend(addend, plan.addend_modes, output)
    return _modes.resolve(operands, labelled, output, dict(plan.extents)), types


def _read(plan: Plan, problem: Problem, types: Types, keep_narrow: bool = False) -> list[Labelled]:
    """Converts each operand and applies its unary op."""
    operands = []
    for name, (array, modes) in zip(_one_each(plan.unary, len(problem.operands), "unary"), problem.operands):
        exact = name in EXACT_UNARY and array.dtype in _dtypes.NARROW and types.compute == np.float32
        array = array if keep_narrow and exact else jnp.asarray(array, types.compute)
        operands.append(Labelled(look_up(UNARY, name, "unary op")(array), modes))
    return operands


def _epilogue(plan: Plan, problem: Problem, types: Types, total: Labelled, alpha: Any, beta: Any) -> Array:
    result = _scaled(total.aligned(problem.output), "alpha", alpha)
    if problem.addend is not None:
        unary = look_up(UNARY, plan.addend_unary, "unary op")
        addend = jnp.asarray(problem.addend.aligned(problem.output), types.compute)
        if beta is None:
            result += unary(addend)
        else:
            result += weighted_addend(unary, _dtypes.scalar("beta", beta, types.compute), addend)
    return jnp.broadcast_to(_dtypes.store(result, types.out), problem.shape)


def _is_empty(problem: Problem) -> bool:
    return any(problem.extents[mode] == 0 for mode in problem.reduced)


def _scaled(x: Array, name: str, scale: Any) -> Array:
    return x if scale is None else _dtypes.scalar(name, scale, x.dtype) * x


def _one_each(names: Names, count: int, what: str) -> tuple[str, ...]:
    if isinstance(names, str):
        return (names,) * count
    if len(names) != count:
        raise ValueError(f"{what} takes one name or a sequence of {count}, not {names}.")
    return names
