"""Computes the contents of values that depend on no argument: indices, masks and the like."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jpulse._convert.refusal import Refusal
from jpulse._convert.rules.values import Value
from jpulse._jax_internals import bind

# A trace is passed over for a value that has more elements than this.
_MOST_ELEMENTS = 5 * 2**24


def _iota(*, shape: Sequence[int], dimension: int, dtype: Any, **_: Any) -> np.ndarray:
    return _broadcast(
        np.arange(shape[dimension]).astype(dtype), shape=shape, broadcast_dimensions=[dimension]
    )


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


# NumPy stands in for the usual primitives, since JAX would compile each anew at every length.
MOVES: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(
        new_sizes
    ),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "copy": lambda x: x,
}
_STRUCTURAL: dict[str, Callable[..., np.ndarray]] = MOVES | {
    "iota": _iota,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
}
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod},
    **{"neg": np.negative, "abs": np.abs, "sign": np.sign, "min": np.minimum, "max": np.maximum},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or},
    **{"not": np.invert, "xor": np.bitwise_xor, "convert_element_type": lambda x: x},
    "stop_gradient": lambda x: x,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda which, *xs: np.where(which, xs[1], xs[0]) if len(xs) == 2 else np.choose(which, xs),
}


def compact(x: np.ndarray) -> np.ndarray:
    """`x` with a size of 1 along every axis that it is merely broadcast along."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.strides) or ...]


def evaluate(value: Value, trace: int, given: Mapping[Value, np.ndarray] | None = None) -> np.ndarray:
    """The contents of `value` in one trace. `given` supplies those of values that are not known."""
    done, pending = dict(given or {}), [value]
    while pending:
        x = pending[-1]
        if x.arrays is not None:
            done.setdefault(x, np.asarray(x.arrays[trace]))
        if x not in done:
            assert x.equation is not None
            if missing := [operand for operand in x.equation.inputs if operand not in done]:
                pending += missing
                continue
            results = apply(x.equation.eqns[trace], [done[operand] for operand in x.equation.inputs])
            done.update(zip(x.equation.outputs, results))
        pending.pop()
    return done[value]


def apply(eqn: Any, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs one equation now. Elementwise operands may be scalars, and then so is the result."""
    name, out = eqn.primitive.name, eqn.outvars[0].aval
    if name in _STRUCTURAL:
        return [_STRUCTURAL[name](*operands, **eqn.params)]
    if name in ELEMENTWISE:
        with np.errstate(all="ignore"):
            result = np.asarray(ELEMENTWISE[name](*map(compact, operands))).astype(out.dtype, copy=False)
        return [np.broadcast_to(result, out.shape) if any(x.ndim for x in operands) else result]
    with jax.core.eval_context(), jax.default_matmul_precision("highest"):
        return list(map(np.asarray, bind(eqn.primitive, eqn.params, operands)))


def affordable(value: Value) -> list[int]:
    """The traces in which a known value's contents can be computed, shortest first."""
    if "affordable" not in value.facts:
        ancestors = [x for x in _ancestors(value) if x.axes]
        cost = lambda trace: max((_elements(x, trace) for x in ancestors), default=0)
        value.facts["affordable"] = [
            trace for trace in range(len(value.shapes)) if cost(trace) <= _MOST_ELEMENTS
        ]
    if len(value.facts["affordable"]) < min(2, len(value.shapes)):
        raise Refusal(f"an index array or mask has over {_MOST_ELEMENTS:,} entries", "use a shorter pulse")
    return value.facts["affordable"]


def passes_through_floats(value: Value) -> bool:
    """Whether a known value is computed from floats that change along time."""
    return any(x.axes and x.dtype.kind not in "biu" for x in _ancestors(value) - {value})


def _elements(value: Value, trace: int) -> int:
    shape = value.shapes[trace]
    # Along other axes than time, a mask is mostly a broadcast, and an index array is not.
    return math.prod(shape if len(value.axes) == 1 else [shape[axis] for axis in value.axes])


def _ancestors(value: Value) -> set[Value]:
    found, pending = set(), [value]
    while pending:
        if (x := pending.pop()) not in found:
            found.add(x)
            pending += x.equation.inputs if x.equation else []
    return found
