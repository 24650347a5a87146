"""Restates an operation on flat rows, `[frames, width]`, which is how a fused region sees every value."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse._convert.graph.nodes import Node, Type
from jpulse._convert.graph.operations import Derived, Operation, Primitive
from jpulse._convert.graph.primitives import LAYOUT
from jpulse._jax_internals import is_relu
from jpulse.pallas.fused import region as limits

OnRows = Callable[..., Sequence[jax.Array]]

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.bool_)
_HIGHEST_POWER = 4


def width_of(kind: Type) -> int:
    """How many values a frame has, or a fixed array."""
    return math.prod(kind.shape)


def is_row(kind: Type) -> bool:
    """Whether a frame's values lie together, and the kernel's threads can share them equally."""
    width = width_of(kind)
    fits = width == 1 or (0 < width <= limits.WIDEST and width % limits.THREADS == 0)
    return fits and kind.dtype in _DTYPES and math.prod(kind.shape[: kind.axis or 0]) == 1


def on_rows(node: Node) -> OnRows | None:
    """A node's operation as a function of rows, in primitives that the kernel has. None if there is none."""
    given, operation = [wire.type for wire in node.inputs], node.op.operation
    if not given or not all(map(is_row, (*given, *node.types))):
        return None
    if is_relu_call(operation):
        return lambda row: [_relu(row)]
    if not isinstance(operation, Primitive):
        return None
    name, params, (x, *_), (out, *_) = operation.name, operation.params, given, node.types
    width = width_of(out)
    if name in ("split", "slice"):
        return _slices(x, node.types, name, params)
    if name in (*LAYOUT, "copy"):
        order = [
            axis for axis in params.get("permutation") or params.get("dimensions") or () if x.shape[axis] > 1
        ]
        if order == sorted(order) and width_of(x) in (1, width):
            return lambda row: [jnp.broadcast_to(row, (len(row), width))]
    elif name in limits.REDUCTIONS and width == 1 and x.dtype != bool:
        return lambda row: [lax.expand_dims(limits.REDUCTIONS[name](row, (1,)), (1,))]
    elif name == "convert_element_type" and out.dtype != bool:
        return lambda row: [lax.convert_element_type(row, out.dtype)]
    elif all(width_of(kind) in (1, width) for kind in given) and given[-1].dtype != bool:
        if name == "integer_pow" and 1 <= params["y"] <= _HIGHEST_POWER:
            return lambda row: [lax.integer_pow(row, params["y"])]
        if all(value is None for value in params.values()):  # Not a chosen accuracy or dtype.
            if name == "select_n" and x.dtype == bool:
                return lambda *rows: [lax.select_n(*_alike(rows))]
            if name in limits.ELEMENTWISE:
                return lambda *rows: [limits.ELEMENTWISE[name](*rows)]
    return None


def filtered(window: jax.Array, taps: jax.Array, dilation: int, frames: int) -> jax.Array:
    """A depthwise convolution in float32. `taps` is one row, with each tap's weights in turn."""
    width, wide = window.shape[1], lambda x: lax.convert_element_type(x, jnp.float32)
    terms = [
        lax.mul(
            wide(lax.slice_in_dim(window, tap * dilation, tap * dilation + frames)),
            wide(lax.slice_in_dim(taps, tap * width, (tap + 1) * width, axis=1)),
        )
        for tap in range(taps.shape[1] // width)
    ]
    return functools.reduce(lax.add, terms)


def is_relu_call(operation: Operation) -> bool:
    return isinstance(operation, Derived) and is_relu(operation.eqns[0])


def _relu(x: jax.Array) -> jax.Array:
    """With `jax.nn.relu`'s NaN, and its derivative of 0 at 0."""
    zeros = lax.full_like(x, 0)
    return lax.select(lax.le(x, zeros), zeros, x)


def _alike(rows: Sequence[jax.Array]) -> list[jax.Array]:
    shape = jnp.broadcast_shapes(*(row.shape for row in rows))
    return [jnp.broadcast_to(row, shape) for row in rows]


def _slices(x: Type, results: Sequence[Type], name: str, params: Any) -> OnRows | None:
    """Only the outermost axis can be cut into pieces that are contiguous."""
    outermost = next((axis for axis, size in enumerate(x.shape) if size > 1), None)
    if outermost is None or any(stride != 1 for stride in params.get("strides") or ()):
        return None
    inner = x.shape[outermost + 1 :]
    if any(kind.shape[outermost + 1 :] != inner or width_of(kind) == 1 for kind in results):
        return None
    first = int(params["start_indices"][outermost]) * math.prod(inner) if name == "slice" else 0
    if first % limits.THREADS:
        return None
    starts = [first + sum(map(width_of, results[:i])) for i in range(len(results))]
    return lambda row: [lax.slice_in_dim(row, i, i + width_of(y), axis=1) for i, y in zip(starts, results)]
