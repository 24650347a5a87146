"""Emits the rules that users give with `jpulse.custom_stream`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse import _marks
from jpulse._convert.emit.signals import Signals, step
from jpulse._convert.graph.nodes import Node
from jpulse._convert.graph.ops import UserRule
from jpulse._frames import by_pulse, counting, joined, keep
from jpulse._stream.trees import Nested


def first_state(node: Node) -> Any:
    x = node.inputs[0]
    init = functools.reduce(lambda f, _: jax.vmap(f), node.op.in_axes, node.op.rule.init)
    return jax.tree.map(jnp.asarray, init(jnp.zeros(x.type.of(x.node.pulse).shape, x.type.dtype)))


def nested_streams(node: Node) -> Nested:
    """Those whose states the rule's own holds."""
    nested, operands = Nested(), [wire.type.of(wire.node.pulse) for wire in node.inputs]
    with _marks.converting(_marks.Converting(None, nested)):
        jax.eval_shape(lambda *arrays: _stepped(node, first_state(node), *arrays), *operands)
    return nested


@step.register
def _user_rule(op: UserRule, node: Node, signals: Signals, state: Any) -> Any:
    at, (chunk,), fixed = signals.at, signals.windows(node), list(map(signals.fixed, node.fixed))
    start = -node.timing.reads[0].start // node.timing.reads[0].frames

    def one(state: Any, given: Any) -> tuple[Any, jax.Array]:
        pulse, chunk = given
        stepped, y = _stepped(node, state, chunk, *fixed)
        if start or not isinstance(at.pulses, int):
            counts = (at.age + pulse >= start) & (pulse < at.pulses)
            stepped = jax.tree.map(lambda new, old: keep(counts, new, old, None), stepped, state)
        return stepped, y

    if at.width == 1:
        state, y = one(state, (0, chunk))
        return state, [y]
    state, ys = lax.scan(
        one, state, (jnp.asarray(counting(0, at.width)), by_pulse(chunk, at.width, node.inputs[0].axis))
    )
    return state, [joined(ys, node.wires[0].axis)]


def _stepped(node: Node, state: Any, chunk: jax.Array, *fixed: jax.Array) -> tuple[Any, jax.Array]:
    op: UserRule = node.op
    one = lambda state, x, *arrays: op.rule.step(state, x, *op.rule.layout.join((), arrays))
    stepped, y = functools.reduce(lambda f, axes: jax.vmap(f, (0, *axes)), reversed(op.in_axes), one)(
        state, chunk, *fixed
    )
    wanted = node.types[0].of(node.pulse)
    types = lambda tree: jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", tree)
    if types((stepped, y)) != types((state, wanted)):
        raise ValueError(
            f"The step of custom_stream({op.label}) must return {types((state, wanted))}, "
            f"not {types((stepped, y))}."
        )
    return jax.tree.map(jnp.asarray, (stepped, y))
