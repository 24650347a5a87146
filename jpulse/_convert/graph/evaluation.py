"""Applies an operation to arrays with any number of frames."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jpulse import _marks
from jpulse._convert.graph.derivatives import inexact, rule_of
from jpulse._convert.graph.operations import (
    Derived,
    Folded,
    Loop,
    Operation,
    Primitive,
    Program,
    Switch,
    While,
    Widened,
)
from jpulse._convert.jaxprs import Contents
from jpulse._frames import spread
from jpulse._jax_internals import bind
from jpulse._types import at_least_float32
from jpulse._varying import vary_alike

# These read `jax.default_matmul_precision` where the primitives themselves do not.
_FOLLOW_PRECISION: dict[str, Callable[..., Any]] = {
    "dot_general": lax.dot_general,
    "conv_general_dilated": lax.conv_general_dilated,
}


class Call(NamedTuple):
    """How an operation is applied.

    Attributes:
        frames: of its signals.
        valid: a bool for each frame, or one for all. A loop does not go round for the others, on whose
            contents it might never end.
        repeats: every step computes these same frames again.
    """

    frames: int = 0
    valid: Any = None
    repeats: bool = False


@functools.singledispatch
def evaluate(operation: Operation, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
    """The operation's results."""
    raise NotImplementedError(operation)


@evaluate.register
def _primitive(operation: Primitive, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
    params = operation.at(call.frames)
    if operation.name in _FOLLOW_PRECISION:
        return [_FOLLOW_PRECISION[operation.name](*arrays, **params)]
    if operation.primitive is _marks.marked_p:
        return [params["function"](*arrays)]
    return bind(operation.primitive, params, vary_alike(arrays))


@evaluate.register
def _widened(operation: Widened, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
    params = dict(operation.product.params)
    dtype = params.pop("preferred_element_type")
    x, y = (lax.convert_element_type(array, at_least_float32(dtype)) for array in arrays)
    return [lax.dot_general(x, y, **params).astype(dtype)]


@evaluate.register
def _program(operation: Program, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
    values = list(arrays)
    read = lambda operands: [x.array if isinstance(x, Contents) else values[x] for x in operands]
    for inner, operands in operation.lines:
        values += evaluate(inner, call, read(operands))
    return list(map(jnp.asarray, read(operation.results)))


@evaluate.register
def _folded(operation: Folded, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
    operands = [x if shape is None else jnp.reshape(x, shape) for x, shape in zip(arrays, operation.operands)]
    results = evaluate(operation.inner, call._replace(frames=call.frames * operation.fold), operands)
    return [y.reshape(kind.of(call.frames).shape) for y, kind in zip(results, operation.results) if kind]


def scan(
    body: Callable[[Sequence[Any]], Sequence[Any]],
    consts: Sequence[Any],
    carry: Sequence[Any],
    xs: Sequence[Any],
    **options: Any,
) -> tuple[Sequence[Any], Sequence[Any]]:
    """`lax.scan` of a flat `body([*consts, *carry, *x])`."""
    everything = (*consts, *carry, *xs)

    def one(carry: Sequence[Any], x: Sequence[Any]) -> tuple[Any, Any]:
        results = body([*consts, *carry, *x])
        return vary_alike(results[: len(carry)], everything), list(results[len(carry) :])

    return lax.scan(one, vary_alike(carry, everything), list(xs), **options)


@evaluate.register
def _loop(operation: Loop, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
    first, last = operation.consts, operation.consts + operation.carries
    body = functools.partial(evaluate, operation.body, call)
    carry, ys = scan(body, arrays[:first], arrays[first:last], arrays[last:], **dict(operation.options))
    return [*carry, *ys]


@evaluate.register
def _while(operation: While, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
    """After a `vmap` it goes on while any element does, and holds the others."""
    first, last = operation.test_consts, operation.test_consts + operation.body_consts
    like = [*arrays, *([] if call.valid is None else [call.valid])]

    def going(carry: Sequence[Any]) -> jax.Array:
        (test,) = evaluate(operation.test, call, [*arrays[:first], *carry])
        if call.valid is None or (np.ndim(call.valid) and operation.axis is None):
            return test
        if not np.ndim(call.valid):
            return test & spread(call.valid, test, None)
        folds = test.shape[operation.axis or 0] // len(call.valid)
        return test & spread(jnp.tile(call.valid, folds), test, operation.axis)

    def once(carry: Sequence[Any]) -> Sequence[Any]:
        stepped = evaluate(operation.body, call, [*arrays[first:last], *carry])
        if jax.eval_shape(going, carry).ndim:
            active = going(carry)
            hold = lambda new, old: lax.select(
                lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old
            )
            stepped = list(map(hold, stepped, carry))
        return vary_alike(stepped, like)

    return lax.while_loop(lambda carry: going(carry).any(), once, vary_alike(arrays[last:], like))


@evaluate.register
def _switch(operation: Switch, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
    index, *operands = arrays
    calls = [
        lambda *xs, x=branch: vary_alike(evaluate(x, call, xs), (index, *xs)) for branch in operation.branches
    ]
    if operation.platforms is None:
        return lax.switch(index, calls, *operands)
    named = {name: x for names, x in zip(operation.platforms, calls) for name in names or ("default",)}
    return lax.platform_dependent(*operands, **named)


@evaluate.register
def _derived(operation: Derived, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
    operands, results = (inexact(getattr(operation.eqns[0], side)) for side in ("invars", "outvars"))
    plain = call._replace(valid=None)  # A rule must not close over a traced value.
    body = lambda *arrays: list(evaluate(operation.body, plain, arrays))

    def apply_rule(moving: tuple[int, ...], *arrays: Any) -> Sequence[Any]:
        return evaluate(rule_of(operation, moving, call.repeats), plain, arrays)

    def forwards(primals: Any, tangents: Any) -> Any:
        moving = tuple(i for i in operands if not isinstance(tangents[i], SymbolicZero))
        outputs: Any = function(*primals)
        moved = dict(zip(results, apply_rule(moving, *primals, *(tangents[i] for i in moving))))
        return outputs, [
            moved[i] if i in moved else np.zeros(y.shape, jax.dtypes.float0) for i, y in enumerate(outputs)
        ]

    def backwards(saved: Any, cotangents: Any) -> Any:
        pulled = dict(zip(operands, apply_rule(operands, *saved, *(cotangents[i] for i in results))))
        return tuple(map(pulled.get, range(len(saved))))

    function: Any = (jax.custom_vjp if operation.goes_backwards else jax.custom_jvp)(body)
    if operation.goes_backwards:
        function.defvjp(lambda *arrays: (function(*arrays), arrays), backwards)
    else:
        function.defjvp(forwards, symbolic_zeros=True)
    return function(*vary_alike(arrays))
