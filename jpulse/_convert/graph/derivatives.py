"""Traces a call's own derivative rule, and checks that it can be applied chunk by chunk."""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jpulse._convert.graph import independence
from jpulse._convert.graph.guard import underivable
from jpulse._convert.graph.independence import Kind, Mixes
from jpulse._convert.graph.operations import CUSTOM_DERIVATIVES, Derived, Program, program
from jpulse._convert.graph.primitives import LAYOUT
from jpulse._convert.jaxprs import structure, time_axes
from jpulse._convert.refusal import Refusal
from jpulse._jax_internals import CALLS, bind, body_of, literal, types_of


class _Response(enum.IntEnum):
    """How a value of a backward pass depends on the cotangents. Each kind includes those before it."""

    ZERO = 0
    LINEAR = 1
    VANISHING = 2  # Zero where they are.
    ANY = 3
    NONE = 4


_LINEAR = frozenset(
    """
    add add_any concatenate conj convert_element_type copy cumsum fft imag neg pad real reduce_sum rev slice
    split stack sub unstack complex tile
    """.split()
) | set(LAYOUT)
_LINEAR_IN_FIRST = ("div", "gather", "dynamic_slice")
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")
_ODD = (
    "abs",
    "sign",
    "tanh",
    "sin",
    "atan",
    "erf",
    "round",
    "sqrt",
    "square",
    "log1p",
    "expm1",
    "reduce_precision",
)


def inexact(atoms: Sequence[Any]) -> tuple[int, ...]:
    """The places of those that have derivatives."""
    return tuple(i for i, x in enumerate(atoms) if jnp.issubdtype(x.aval.dtype, jnp.inexact))


def rule_of(call: Derived, moving: tuple[int, ...], in_parts: bool) -> Program:
    """From the operands and the tangents of the `moving` ones, the tangents of the inexact results.

    Backwards, it goes from the operands and those results' cotangents to the moving operands' cotangents. If
    the call's results are computed again in every step, it is given their cotangents `in_parts`.

    Raises:
        NotImplementedError: the rule would give something else chunk by chunk.
    """
    if (moving, in_parts) not in call.rules:
        jaxprs = [_traced(eqn, moving, call.goes_backwards) for eqn in call.eqns]
        try:
            if structure(jaxprs[0]) != structure(jaxprs[-1]):
                raise Mixes
            signals = zip(*([x.shape for x in jaxpr.in_avals] for jaxpr in jaxprs))
            kinds = independence.of_body(jaxprs, [Kind(fold=bool(time_axes(shapes))) for shapes in signals])
            rule = program(jaxprs, call.sizes)
        except (Mixes, Refusal):
            raise underivable("whose derivative works along time") from None
        responses = [_Response.LINEAR] * len(kinds)
        if call.goes_backwards:
            operands = len(call.eqns[0].invars)
            given = [_Response.NONE] * operands + [_Response.LINEAR] * (len(jaxprs[0].invars) - operands)
            responses = _responses(jaxprs[0], given)
        for kind, response, shapes in zip(
            kinds, responses, zip(*([x.shape for x in j.out_avals] for j in jaxprs))
        ):
            is_shared = call.sizes is not None and call.goes_backwards and not time_axes(shapes)
            if kind.is_sum and not call.goes_backwards:
                raise underivable("whose derivative works along time")
            # A shared operand's cotangent is summed over the steps, frames outside the signal included.
            if response > (
                _Response.LINEAR if in_parts else _Response.VANISHING if is_shared else _Response.NONE
            ):
                raise underivable(
                    "whose backward pass is not linear in the cotangents that several steps give"
                )
        call.rules[moving, in_parts] = rule
    return call.rules[moving, in_parts]


def _traced(eqn: Any, moving: Sequence[int], backwards: bool) -> Any:
    outputs = inexact(eqn.outvars)

    def differentiate(arrays: list[Any], directions: list[Any]) -> Any:
        def call(*moved: Any) -> list[Any]:
            results = bind(
                eqn.primitive, eqn.params, [dict(zip(moving, moved)).get(i, x) for i, x in enumerate(arrays)]
            )
            return [results[i] for i in outputs]

        at = [arrays[i] for i in moving]
        return jax.vjp(call, *at)[1](directions) if backwards else jax.jvp(call, at, directions)[1]

    along = [eqn.outvars[i] for i in outputs] if backwards else [eqn.invars[i] for i in moving]
    with jax.default_matmul_precision(None):
        return jax.make_jaxpr(differentiate)(types_of(eqn.invars), types_of(along))


def _responses(jaxpr: Any, arguments: Sequence[_Response]) -> list[_Response]:
    known = dict(zip(jaxpr.invars, arguments))

    def read(atom: Any) -> _Response:
        if isinstance(atom, Literal):
            return _Response.NONE if literal(atom).any() else _Response.ZERO
        return known.get(atom, _Response.NONE)

    for eqn in jaxpr.eqns:
        name, given = eqn.primitive.name, list(map(read, eqn.invars))
        if name in CALLS or name in CUSTOM_DERIVATIVES:
            results = _responses(eqn.params[CALLS[name]] if name in CALLS else body_of(eqn), given)
        else:
            results = [_response(eqn, given)] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results))
    return list(map(read, jaxpr.outvars))


def _response(eqn: Any, given: Sequence[_Response]) -> _Response:
    name, moving = eqn.primitive.name, [x for x in given if _Response.ZERO < x < _Response.NONE]
    if name in _LINEAR or name in ("select_n", "scatter-add"):
        terms = given[1:] if name == "select_n" else given[::2] if name == "scatter-add" else given
        total = min(max(terms), _Response.ANY) if moving else max(terms)
        is_switched = name == "select_n" and given[0] in moving and total > _Response.ZERO
        return max(total, _Response.VANISHING) if is_switched else total
    if name in _PRODUCTS and _Response.ZERO in given:
        return _Response.ZERO
    if not moving:
        return _Response.NONE
    if name in _PRODUCTS or (name in _LINEAR_IN_FIRST and given[0] in moving):
        least = min(moving) if name in _PRODUCTS else given[0]
        return least if len(moving) == 1 else max(least, _Response.VANISHING)
    if name in _ODD:
        return max(given[0], _Response.VANISHING)
    if name in ("clamp", "max", "min"):
        # A clip is taken to have zero between its bounds, unless they show otherwise.
        bounds = [np.real(literal(x)) for x in eqn.invars if isinstance(x, Literal) and name != "clamp"]
        excludes_zero = any((bound > 0 if name == "max" else bound < 0).any() for bound in bounds)
        return _Response.ANY if excludes_zero else max(*moving, _Response.VANISHING)
    return _Response.ANY
