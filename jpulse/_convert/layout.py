"""Keeps time first between the convolutions of a model that has it last.

A convolution runs with time before channels. If the work after it does so too, XLA cancels the transposes.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse._convert.graph import Node, Type
from jpulse._convert.nodes.convolution import TapProducts
from jpulse._convert.nodes.framewise import Framewise, Input
from jpulse._convert.operations import ELEMENTWISE, Operation
from jpulse._convert.plan import Plan

if TYPE_CHECKING:
    from jpulse._convert.execution import Step

Function = Callable[..., Sequence[Any]]


def turn_time_first(plan: Plan) -> None:
    """Gives such nodes an op that does the same between two transposes."""
    follows_convolution = lambda node: (
        isinstance(node.op, Framewise) and isinstance(node.signals[0].node.op, TapProducts)
    )
    last = [node for node in plan.nodes if node.is_signal and node.fed and _has_time_last(node.types[0])]
    if not any(map(follows_convolution, last)):
        return
    turned: set[Node] = set()
    stored = {plan.origin(read.wire).node for read in plan.results}
    convolved = [node.inputs[0].node for node in plan.nodes if isinstance(node.op, TapProducts)]
    stored |= {wire.node for transposed in convolved for wire in transposed.signals}
    for node in last:
        if isinstance(node.op, Input):
            turned.add(node)
            node.op = _StoredInput(node.op.slot)
        if not isinstance(node.op, Framewise):
            continue
        operation = node.op.operation
        if follows_convolution(node):
            function = operation.function
        elif turned.intersection(x.node for x in node.signals) and _takes_any_layout(node, operation):
            function = _time_first(operation, node.types[0].shape[:-1])
        else:
            continue
        turned.add(node)
        function = _with_stored_results(function) if node in stored else function
        node.op = Framewise(dataclasses.replace(operation, function=function))


def _has_time_last(kind: Type) -> bool:
    return kind.axis == len(kind.shape) - 1


def _takes_any_layout(node: Node, operation: Operation) -> bool:
    """Whether it is elementwise or only adds or drops axes of size 1, with time last throughout."""
    given = [wire.type for wire in node.signals]
    if len(node.types) > 1 or not isinstance(operation.key, dict) or not all(map(_has_time_last, given)):
        return False
    same_size = math.prod(node.types[0].shape) == math.prod(given[0].shape)
    return operation.name in ELEMENTWISE or (operation.name in ("squeeze", "broadcast_in_dim") and same_size)


def _time_first(operation: Operation, frame: tuple[int, ...]) -> Function:
    def function(frames: int, *arrays: Any) -> list[Any]:
        arrays = tuple(jnp.moveaxis(x, -1, 0) if jnp.ndim(x) else x for x in arrays)
        if operation.name in ELEMENTWISE:
            return [jnp.moveaxis(operation.function(frames, *arrays)[0], 0, -1)]
        return [jnp.moveaxis(arrays[0].reshape(frames, *frame), 0, -1)]

    return function


def _stored_time_first(x: jax.Array) -> jax.Array:
    """`x` itself. Without this, a GPU would spread the layout of the step's input through all of it."""
    if not x.ndim or x.size == x.shape[-1]:
        return x
    turned = jnp.moveaxis(x, -1, 0)
    flat = lax.platform_dependent(turned.reshape(-1), cpu=lambda x: x, default=lax.optimization_barrier)
    return jnp.moveaxis(flat.reshape(turned.shape), 0, -1)


def _with_stored_results(function: Function) -> Function:
    return lambda *operands: list(map(_stored_time_first, function(*operands)))


@dataclasses.dataclass(frozen=True)
class _StoredInput(Input):
    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        return state, [_stored_time_first(step.inputs[self.slot])]
