"""Keeps time first between the convolutions of a model that has it last.

A convolution runs with time before channels. If the work after it does so too, XLA cancels the transposes.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jpulse._convert.graph import Node
from jpulse._convert.nodes.convolution import TapProducts
from jpulse._convert.nodes.framewise import Framewise
from jpulse._convert.operations import ELEMENTWISE


def turn_time_first(nodes: Sequence[Node]) -> None:
    """Gives such nodes an operation that does the same between two transposes."""
    turned: set[Node] = set()
    for node in nodes:
        if not isinstance(node.op, Framewise) or node.generated:
            continue
        sources = [wire.node for wire in node.signals]
        if isinstance(sources[0].op, TapProducts):
            if node.types[0].axis == len(node.types[0].shape) - 1:
                turned.add(node)
        elif turned.intersection(sources) and _takes_any_layout(node):
            turned.add(node)
            node.op = Framewise(dataclasses.replace(node.op.operation, function=_time_first(node)))


def _takes_any_layout(node: Node) -> bool:
    """Whether it is elementwise or only adds or drops axes of size 1, with time last throughout."""
    operation, (out, *more) = node.op.operation, node.types  # type: ignore[attr-defined]
    kinds = [out, *(wire.type for wire in node.signals)]
    if more or not isinstance(operation.key, dict) or any(x.axis != len(x.shape) - 1 for x in kinds):
        return False
    same_size = math.prod(out.shape) == math.prod(kinds[1].shape)
    return operation.name in ELEMENTWISE or (operation.name in ("squeeze", "broadcast_in_dim") and same_size)


def _time_first(node: Node) -> Any:
    operation, shape = node.op.operation, node.types[0].shape  # type: ignore[attr-defined]

    def function(frames: int, *arrays: Any) -> list[Any]:
        arrays = tuple(jnp.moveaxis(x, -1, 0) if jnp.ndim(x) else x for x in arrays)
        if operation.name in ELEMENTWISE:
            return [jnp.moveaxis(operation.function(frames, *arrays)[0], 0, -1)]
        return [jnp.moveaxis(arrays[0].reshape(frames, *shape[:-1]), 0, -1)]

    return function
