"""Spells a node as instructions of a fused program, where one frame of it is a flat row."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jpulse._convert import build
from jpulse._convert.graph import Node, Type
from jpulse._convert.nodes.guard import HARMLESS
from jpulse.pallas import fused

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.bool_)
_HIGHEST_POWER = 4


class Spelling(NamedTuple):
    """The instruction that makes a result from the node's inputs. A "view" is its first input, unchanged."""

    name: str
    setting: Any = None


def width_of(kind: Type) -> int:
    """How many values a frame has, or a fixed array."""
    return math.prod(kind.shape)


def is_row(kind: Type) -> bool:
    """Whether a frame's values lie together, and the kernel's threads can share them equally."""
    width = width_of(kind)
    fits = width == 1 or (0 < width <= fused.WIDEST and width % fused.THREADS == 0)
    return fits and kind.dtype in _DTYPES and math.prod(kind.shape[: kind.axis or 0]) == 1


def spell(node: Node) -> list[Spelling] | None:
    """A spelling for each result of a node that applies an `Operation`, or None if there is none."""
    given = [wire.type for wire in node.inputs]
    if not given or not all(map(is_row, (*given, *node.types))):
        return None
    operation = node.op.operation  # type: ignore[attr-defined]
    name, params = _as_primitive(operation.name, operation.key)
    if not isinstance(params, dict):
        return None
    (x, *_), width = given, width_of(node.types[0])
    if name in ("split", "slice"):
        return _slices(x, node.types, name, params)
    if name in ("reshape", "squeeze", "broadcast_in_dim", "transpose", "copy"):
        order = [
            axis for axis in params.get("permutation") or params.get("dimensions") or () if x.shape[axis] > 1
        ]
        if order == sorted(order) and width_of(x) in (1, width):
            return [Spelling("view" if width_of(x) == width else "convert")]
    elif name in fused.REDUCTIONS and width == 1 and x.dtype != bool:
        return [Spelling(name)]
    elif name == "convert_element_type" and node.types[0].dtype != bool:
        return [Spelling("convert")]
    elif all(width_of(kind) in (1, width) for kind in given) and given[-1].dtype != bool:
        if name == "integer_pow" and 1 <= params["y"] <= _HIGHEST_POWER:
            return [Spelling(name, params["y"])]
        plain = all(value is None for value in params.values())  # Not a chosen accuracy or dtype.
        if plain and (name in fused.ELEMENTWISE or (name == "select_n" and x.dtype == bool)):
            return [Spelling(name)]
    return None


def _as_primitive(name: str, key: Any) -> tuple[str, Any]:
    """The name and parameters of the primitive that one of the builder's own operations amounts to."""
    if name != HARMLESS or len(key) != 3:
        return name, key
    function, _, static = key
    if function is build.transposed:
        return "transpose", {"permutation": static[0]}
    if function is build.taken:
        axis, picks = static
        if picks == tuple(range(picks[0], picks[0] + len(picks))):
            return "slice", {"start_indices": (0,) * axis + picks[:1]}
    names = {jnp.reshape: "reshape", jnp.broadcast_to: "broadcast_in_dim", build.cast: "convert_element_type"}
    return names.get(function, name), {}


def _slices(x: Type, results: Sequence[Type], name: str, params: dict[str, Any]) -> list[Spelling] | None:
    """Only the outermost axis can be cut into pieces that are contiguous."""
    outermost = next((axis for axis, size in enumerate(x.shape) if size > 1), None)
    if outermost is None or any(stride != 1 for stride in params.get("strides") or ()):
        return None
    inner, first = math.prod(x.shape[outermost + 1 :]), 0
    if any(
        kind.shape[outermost + 1 :] != x.shape[outermost + 1 :] or width_of(kind) == 1 for kind in results
    ):
        return None
    if name == "slice":
        first = params["start_indices"][outermost] * inner
    starts = [first + sum(map(width_of, results[:i])) for i in range(len(results))]
    return None if first % fused.THREADS else [Spelling("slice", start) for start in starts]
