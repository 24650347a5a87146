"""Compares the constants and decisions of a trace that is too short to build a graph from."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jpulse._convert.graph.primitives import REDUCTIONS
from jpulse._convert.jaxprs import Contents
from jpulse._convert.rules import concrete
from jpulse._jax_internals import CALLS, literal

_COMPUTED = {*concrete.MOVES, *concrete.ELEMENTWISE, *REDUCTIONS, "iota", "concatenate", "dynamic_slice"}
_MOST_ELEMENTS = 2**20


def landmarks(jaxpr: Any) -> dict[Any, list[np.ndarray]]:
    """Its NumPy constants, and the scalars that it compares or limits, in order and by their kind."""
    found: dict[Any, list[np.ndarray]] = collections.defaultdict(list)
    _walk(jaxpr, [None] * len(jaxpr.invars), found, set())
    return found


def agree(short: Any, base: Any, long: Any) -> bool:
    """Whether each landmark that two longer traces have alike, as far as it goes, is so in a short one."""
    return all(
        _begins(x, z) or not _begins(y, z)
        for kind, listed in short.items()
        if len(listed) == len(base.get(kind, ())) == len(long.get(kind, ()))
        for x, y, z in zip(listed, base[kind], long[kind])
    )


def _begins(part: np.ndarray, whole: np.ndarray) -> bool:
    return Contents(part) == Contents(np.asarray(whole[tuple(map(slice, part.shape))]))


def _walk(jaxpr: Any, arguments: Sequence[Any], found: Any, seen: set[int]) -> list[Any]:
    """For each result, what computes it if it is known, and else None."""
    values = dict(zip(jaxpr.invars, arguments))
    for var, array in zip(jaxpr.constvars, getattr(jaxpr, "consts", ())):
        if isinstance(array, np.ndarray):
            found["constant", array.dtype, array.ndim].append(array)
            values[var] = functools.partial(np.asarray, array)
    read = lambda atom: functools.partial(literal, atom) if isinstance(atom, Literal) else values.get(atom)
    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        for place, atom in enumerate(eqn.invars):
            if isinstance(atom, Literal):
                value = literal(atom)
                found[name, place, value.dtype, value.ndim].append(value)
        if name in CALLS and any(operands):
            values.update(zip(eqn.outvars, _walk(eqn.params[CALLS[name]], operands, found, seen)))
        elif name in _COMPUTED and all(operands) and eqn.outvars[0].aval.size <= _MOST_ELEMENTS:
            (out,) = eqn.outvars
            values[out] = functools.cache(functools.partial(_computed, eqn, operands))
            if not out.aval.ndim and (out.aval.dtype == bool or name in ("min", "max", "clamp")):
                found[name, out.aval.dtype].append(values[out]())
        else:
            for body in jaxprs_in_params(eqn.params):
                if id(body) not in seen:
                    seen.add(id(body))
                    _walk(body, [None] * len(body.invars), found, seen)
    return list(map(read, jaxpr.outvars))


def _computed(eqn: Any, operands: Sequence[Any]) -> np.ndarray:
    return np.asarray(concrete.apply(eqn, [operand() for operand in operands])[0])
