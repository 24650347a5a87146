"""Computes the contents of values that depend on no argument: indices, masks and the like."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jpulse._convert.refusal import Refusal
from jpulse._convert.values import Value

# A trace is passed over for a value that has more elements than this.
_MOST_ELEMENTS = 2**26 + 2**22
_MOST_ELEMENTS_WHEN_FAR = 2**18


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
    return _evaluate(value, trace, dict(given or {}))


def _evaluate(value: Value, trace: int, done: dict[Value, np.ndarray]) -> np.ndarray:
    if value not in done:
        if value.arrays is not None:
            return np.asarray(value.arrays[trace])
        assert value.equation is not None
        eqn = value.equation.eqns[trace]
        operands = [_evaluate(x, trace, done) for x in value.equation.inputs]
        done.update(zip(value.equation.outputs, apply(eqn, operands)))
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
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(map(np.asarray, results if eqn.primitive.multiple_results else [results]))


def samples(value: Value) -> Iterator[tuple[int, np.ndarray]]:
    """The contents of a known value in each trace where that is affordable, longest first."""
    ancestors = _ancestors(value)
    cost = [max(_elements(x, trace) for x in ancestors) for trace in range(len(value.shapes))]
    traces = [trace for trace, elements in enumerate(cost) if elements <= _MOST_ELEMENTS]
    if value.far and len(traces) == len(cost) > 2 and cost[-1] > _MOST_ELEMENTS_WHEN_FAR:
        traces.pop()
    if len(traces) < min(2, len(cost)):
        raise Refusal(f"an index array or mask has over {_MOST_ELEMENTS:,} entries", "use a shorter pulse")
    if value.axes:
        _check_thresholds(value, max(value.shapes[traces[-1]][axis] for axis in value.axes), traces[-1])
    return ((trace, evaluate(value, trace)) for trace in reversed(traces))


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


def _check_thresholds(value: Value, extent: int, trace: int) -> None:
    """A comparison of positions with a number that no trace reaches could change the pattern later on."""
    for x in _ancestors(value):
        if not (x.axes and (equation := x.made_by("eq", "ne", "lt", "le", "gt", "ge", "min", "max"))):
            continue
        for moving, still in (equation.inputs, equation.inputs[::-1]):
            limit = None if still.axes or still.dtype.kind not in "iu" else scalar(still)
            if limit is not None and extent // 2 < abs(int(limit)) < 2**30:
                reached = np.abs(compact(evaluate(moving, trace))).max(initial=0)
                if abs(int(limit)) > reached // 2:
                    raise Refusal(
                        f"an index array or mask changes at {limit}, too late to be seen in a trace",
                        "use jpulse.attention for a window this long",
                        equation.site,
                        provisional=True,
                    )


def scalar(value: Value) -> np.ndarray | None:
    """The one number that fills a known value at every length, if there is one."""
    if not value.known:
        return None
    if "scalar" not in value.facts:
        source = value
        while (equation := source.made_by(*MOVES)) and source.axes:
            source = equation.inputs[0]
        value.facts["scalar"] = None if source.axes and source.arrays is None else _only_entry(source)
    return value.facts["scalar"]


def _only_entry(value: Value) -> np.ndarray | None:
    entry = None
    for _, array in samples(value):
        if array.size:
            array = compact(array)
            entry = np.asarray(array.flat[0]) if entry is None else entry
            if not np.all((array == entry) | ((array != array) & (entry != entry))):
                return None
    return entry
