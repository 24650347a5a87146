"""Keeps a call's own derivative rule when the call is resized to a chunk."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

from jpulse._convert.refusal import Refusal, Site, varies
from jpulse._convert.tracing import structure
from jpulse._varying import vary_alike

# Takes a number of frames and then arrays. `Resize` makes one from a jaxpr of each of the last traces.
Function = Callable[..., Sequence[Any]]
Resize = Callable[[Sequence[Any]], Function]


def bodies(eqns: Sequence[Any]) -> list[Any]:
    """What a call with a derivative of its own computes. Parts of `jnp` are such calls."""
    if "call_jaxpr" in eqns[0].params:
        return [eqn.params["call_jaxpr"] for eqn in eqns]
    with jax.default_matmul_precision(None):
        jaxprs = [jax.jit(functools.partial(_expand, e)).trace(*shapes(e.invars)).lojax.jaxpr for e in eqns]
    if len(set(map(structure, jaxprs))) > 1:
        raise varies("what it does")
    return jaxprs


def _expand(eqn: Any, *operands: Any) -> Any:
    if eqn.primitive.name != "custom_linear_solve":
        return _bind(eqn, *operands)
    counts = eqn.params["const_lengths"]
    consts = operands[counts.matvec + counts.vecmat :][: counts.solve]
    return jaxpr_as_fun(eqn.params["jaxprs"].solve)(*consts, *operands[sum(counts) :])


def _bind(eqn: Any, *operands: Any) -> Any:
    return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))


def shapes(atoms: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """What it takes to trace an equation anew."""
    return [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in atoms]


def _inexact(atoms: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, x in enumerate(atoms) if jnp.issubdtype(x.aval.dtype, jnp.inexact))


def _pick(values: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [values[i] for i in places]


def _derivative(eqns: Sequence[Any], resize: Resize, moving: Sequence[int], forward: bool) -> Function:
    """From the operands and the tangents of the `moving` ones, the tangents of the inexact results.

    Backwards, it goes from the operands and those results' cotangents to the moving operands' cotangents.
    """
    outputs = _inexact(eqns[0].outvars)

    def trace(eqn: Any) -> Any:
        def differentiate(arrays: list[Any], directions: list[Any]) -> Any:
            def call(*moved: Any) -> list[Any]:
                operands = [dict(zip(moving, moved)).get(i, x) for i, x in enumerate(arrays)]
                return _pick(_bind(eqn, *operands), outputs)

            if forward:
                return jax.jvp(call, _pick(arrays, moving), directions)[1]
            return jax.vjp(call, *_pick(arrays, moving))[1](directions)

        along = _pick(eqn.invars, moving) if forward else _pick(eqn.outvars, outputs)
        with jax.default_matmul_precision(None):
            return jax.make_jaxpr(differentiate)(shapes(eqn.invars), shapes(along))

    # The two longest traces are furthest from any special case of short signals.
    jaxprs = [trace(eqn) for eqn in eqns[-2:]]
    try:
        if structure(jaxprs[0]) != structure(jaxprs[-1]):
            raise varies("its custom derivative")
        return resize(jaxprs)
    except Refusal as refusal:
        raise refusal.at(Site(eqns[0].primitive.name, eqns[0].source_info.traceback)).public() from None


def with_jvp(eqns: Sequence[Any], body: Function, resize: Resize) -> Function:
    """The call, with its rule traced from the original and resized in the same way, if ever needed."""
    derivative = functools.cache(lambda moving: _derivative(eqns, resize, moving, forward=True))

    def function(frames: int, *arrays: Any) -> Sequence[Any]:
        call = jax.custom_jvp(lambda *arrays: list(body(frames, *arrays)))

        def rule(primals: Any, tangents: Any) -> Any:
            moving = tuple(i for i in _inexact(eqns[0].invars) if not isinstance(tangents[i], SymbolicZero))
            results, moved = (
                call(*primals),
                derivative(moving)(frames, *primals, *_pick(tangents, moving)),
            )
            by_place = dict(zip(_inexact(eqns[0].outvars), moved))
            still = lambda x: np.zeros(x.shape, jax.dtypes.float0)
            return results, [by_place[i] if i in by_place else still(x) for i, x in enumerate(results)]

        call.defjvp(rule, symbolic_zeros=True)
        return call(*vary_alike(arrays))

    return function


def with_vjp(eqns: Sequence[Any], body: Function, resize: Resize) -> Function:
    """The same for a rule that goes backwards."""
    moving = _inexact(eqns[0].invars)
    derivative = functools.cache(lambda: _derivative(eqns, resize, moving, forward=False))

    def function(frames: int, *arrays: Any) -> Sequence[Any]:
        def backward(saved: Any, cotangents: Any) -> Any:
            pulled = derivative()(frames, *saved, *_pick(cotangents, _inexact(eqns[0].outvars)))
            return tuple(map(dict(zip(moving, pulled)).get, range(len(saved))))

        call = jax.custom_vjp(lambda *arrays: list(body(frames, *arrays)))
        call.defvjp(lambda *arrays: (call(*arrays), arrays), backward)
        return call(*vary_alike(arrays))

    return function
