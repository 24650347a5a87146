"""Turns an equation, seen at several lengths, into a function of any number of frames."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal

from jpulse import _marks
from jpulse._convert import derivatives
from jpulse._convert.graph import Same
from jpulse._convert.refusal import varies
from jpulse._varying import vary_alike

# The parameter that holds the body of each primitive that merely calls one.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "remat2": "jaxpr",
    "remat": "jaxpr",
}
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive", "custom_linear_solve")
ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq
    eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne
    neg nextafter not one_minus_square or polygamma polynomial population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi xor zeta
    """.split()
)

Sizes = Sequence[int] | None


@dataclasses.dataclass(frozen=True)
class Operation:
    """`function(frames, *arrays)` gives a list of arrays. Operations with one name and key do the same."""

    name: str
    key: Any
    function: Callable[..., Sequence[Any]] = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class _Size:
    """A parameter that is `times * frames + plus`."""

    times: int
    plus: int


def operation(eqns: Sequence[Any], sizes: Sizes = None) -> Operation:
    """One equation from each trace, and the frames that it works on there."""
    name = eqns[0].primitive.name
    if name in CALLS:
        return program([eqn.params[CALLS[name]] for eqn in eqns], sizes)
    if name in _WITH_BODIES:
        return _WITH_BODIES[name](eqns, sizes)
    primitive, first = eqns[0].primitive, eqns[0].params
    params = {key: _template(key, [eqn.params[key] for eqn in eqns], sizes) for key in first}

    def function(frames: int, *arrays: Any) -> Sequence[Any]:
        resolved = {key: _resolve(value, frames) for key, value in params.items()}
        if name in _FOLLOW_PRECISION:
            return [_FOLLOW_PRECISION[name](*arrays, **resolved)]
        if primitive is _marks.marked_p:
            return [resolved["function"](*arrays)]
        result = primitive.bind(*vary_alike(arrays), **primitive.get_bind_params(resolved))
        return result if primitive.multiple_results else [result]

    return Operation(name, {key: _comparable(value) for key, value in params.items()}, function)


# These read `jax.default_matmul_precision` where the primitives themselves do not.
_FOLLOW_PRECISION: dict[str, Callable[..., Any]] = {
    "dot_general": lax.dot_general,
    "conv_general_dilated": lax.conv_general_dilated,
}


def _template(key: str, values: Sequence[Any], sizes: Sizes) -> Any:
    first = values[0]
    if all(value is first for value in values) or isinstance(first, Jaxpr):
        return first
    if type(first) in (tuple, list) and all(len(value or ()) == len(first) for value in values):
        return tuple(_template(key, column, sizes) for column in zip(*values))
    if all(_comparable(value) == _comparable(first) for value in values):
        return first
    if sizes is not None and isinstance(first, int | np.integer) and sizes[-1] != sizes[0]:
        times = int(values[-1] - first) // (sizes[-1] - sizes[0])
        size = _Size(times, int(first) - times * sizes[0])
        if all(value == _resolve(size, frames) for value, frames in zip(values, sizes)):
            return size
    raise varies(f"its parameter `{key}`")


def _resolve(value: Any, frames: int) -> Any:
    if isinstance(value, _Size):
        return value.times * frames + value.plus
    return tuple(_resolve(item, frames) for item in value) if type(value) is tuple else value


def _comparable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return Same(value)
    return str(value) if isinstance(value, Jaxpr) else value


def program(jaxprs: Sequence[Any], sizes: Sizes) -> Operation:
    """A whole body from each trace, as one operation."""
    first = jaxprs[0]
    if all(jaxpr is first for jaxpr in jaxprs):
        jaxprs, sizes = [first], None
    places = {var: i for i, var in enumerate((*first.constvars, *first.invars))}

    def constant(values: Sequence[Any]) -> Same:
        if any(Same(value) != Same(values[0]) for value in values[1:]):
            raise varies("a constant")
        return Same(values[0])

    def operands(atoms_by_trace: Sequence[Sequence[Any]]) -> list[Any]:
        return [
            constant([literal(atom) for atom in atoms]) if isinstance(atoms[0], Literal) else places[atoms[0]]
            for atoms in zip(*atoms_by_trace)
        ]

    constants = [constant(values) for values in zip(*(jaxpr.consts for jaxpr in jaxprs))]
    steps = []
    for eqns in zip(*(jaxpr.eqns for jaxpr in jaxprs)):
        steps.append((operation(eqns, sizes), operands([eqn.invars for eqn in eqns])))
        places.update((var, len(places)) for var in eqns[0].outvars)
    results = operands([jaxpr.outvars for jaxpr in jaxprs])

    def function(frames: int, *arrays: Any) -> Sequence[Any]:
        values = [*(same.array for same in constants), *arrays]
        read = lambda listed: [x.array if isinstance(x, Same) else values[x] for x in listed]
        for step, listed in steps:
            values += step.function(frames, *read(listed))
        return list(map(jnp.asarray, read(results)))

    return Operation("call", (constants, steps, results), function)


def count(body: Operation) -> int:
    """About how many primitives an operation has, and at least one."""
    return 1 + sum(count(step) for step, _ in body.key[1]) if body.name == "call" else 1


def literal(atom: Any) -> np.ndarray:
    """A literal's value, with its dtype."""
    return np.asarray(atom.val, atom.aval.dtype)


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many carries. The others have one more axis."""
    body = eqn.params["jaxpr"]
    unstacked = lambda outer, inner: sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner))
    carries = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carries, carries


def scan(
    body: Callable[..., Sequence[Any]],
    consts: Sequence[Any],
    carry: Sequence[Any],
    xs: Sequence[Any],
    **options: Any,
) -> tuple[Sequence[Any], Sequence[Any]]:
    """`lax.scan` of a flat `body(*consts, *carry, *x)`."""
    everything = (*consts, *carry, *xs)

    def one(carry: Sequence[Any], x: Sequence[Any]) -> tuple[Any, Any]:
        results = body(*consts, *carry, *x)
        return _carried(results[: len(carry)], everything), list(results[len(carry) :])

    return lax.scan(one, _carried(carry, everything), list(xs), **options)


def _carried(arrays: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    return list(vary_alike(arrays, like))


def _scan(eqns: Sequence[Any], sizes: Sizes) -> Operation:
    consts, carries = scan_counts(eqns[0])
    body = program([eqn.params["jaxpr"] for eqn in eqns], sizes)
    options = {
        key: _template(key, [e.params[key] for e in eqns], None) for key in ("length", "reverse", "unroll")
    }

    def function(frames: int, *arrays: Any) -> Sequence[Any]:
        parts = arrays[:consts], arrays[consts : consts + carries], arrays[consts + carries :]
        carry, ys = scan(functools.partial(body.function, frames), *parts, **options)
        return [*carry, *ys]

    return Operation("scan", (body, consts, carries, options), function)


def _while(eqns: Sequence[Any], sizes: Sizes) -> Operation:
    test, body = (program([eqn.params[key] for eqn in eqns], sizes) for key in ("cond_jaxpr", "body_jaxpr"))
    first = eqns[0].params["cond_nconsts"]
    second = first + eqns[0].params["body_nconsts"]
    if eqns[0].params["cond_jaxpr"].out_avals[0].ndim:
        return _batched_while(test, body, first, second)

    def function(frames: int, *arrays: Any) -> Sequence[Any]:
        return lax.while_loop(
            lambda carry: test.function(frames, *arrays[:first], *carry)[0],
            lambda carry: _carried(body.function(frames, *arrays[first:second], *carry), arrays),
            _carried(arrays[second:], arrays),
        )

    return Operation("while", (test, body, first, second), function)


def _batched_while(test: Operation, body: Operation, first: int, second: int) -> Operation:
    """What `vmap` makes of a loop: it goes on while any element does, and holds the others."""

    def function(frames: int, *arrays: Any) -> Sequence[Any]:
        going = lambda carry: test.function(frames, *arrays[:first], *carry)[0]

        def once(carry: Sequence[Any]) -> list[Any]:
            active, stepped = going(carry), body.function(frames, *arrays[first:second], *carry)
            spread = lambda x: lax.broadcast_in_dim(active, x.shape, range(active.ndim))
            return _carried([lax.select(spread(new), new, old) for new, old in zip(stepped, carry)], arrays)

        return lax.while_loop(lambda carry: going(carry).any(), once, _carried(arrays[second:], arrays))

    return Operation("while", (test, body, first, second, "batched"), function)


def _cond(eqns: Sequence[Any], sizes: Sizes) -> Operation:
    branches = [program(jaxprs, sizes) for jaxprs in zip(*(eqn.params["branches"] for eqn in eqns))]
    platforms = eqns[0].params.get("branches_platforms")

    def function(frames: int, index: Any, *arrays: Any) -> Sequence[Any]:
        calls = [lambda *xs, b=branch: _carried(b.function(frames, *xs), (index, *xs)) for branch in branches]
        if platforms is None:
            return lax.switch(index, calls, *arrays)
        named = {name: call for names, call in zip(platforms, calls) for name in names or ("default",)}
        return lax.platform_dependent(*arrays, **named)

    return Operation("cond", (branches, platforms), function)


def _with_own_derivative(eqns: Sequence[Any], sizes: Sizes) -> Operation:
    name, body = eqns[0].primitive.name, program(derivatives.bodies(eqns), sizes)
    resize = lambda jaxprs: program(jaxprs, sizes and sizes[-len(jaxprs) :]).function
    keep = derivatives.with_vjp if name == "custom_vjp_call" else derivatives.with_jvp
    return Operation(name, body, keep(eqns, body.function, resize))


_WITH_BODIES: dict[str, Callable[[Sequence[Any], Sizes], Operation]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    **dict.fromkeys(CUSTOM_DERIVATIVES, _with_own_derivative),
}
