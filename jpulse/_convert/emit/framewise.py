"""Emits operations on fixed values and on each frame by itself, alone or fused."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse._convert.emit.edges import latch_first
from jpulse._convert.emit.signals import Arrays, Signals, Span, generate, lead, step
from jpulse._convert.graph import ops, timing
from jpulse._convert.graph.evaluation import Call, evaluate
from jpulse._convert.graph.guard import guard, hazard
from jpulse._convert.graph.nodes import Node, Wire
from jpulse._convert.graph.primitives import ELEMENTWISE


@step.register
def _constant(op: ops.Constant, node: Node, signals: Signals, state: Any) -> Any:
    return state, [jnp.asarray(op.contents.array)]


@step.register
def _apply(op: ops.Apply, node: Node, signals: Signals, state: Any) -> Any:
    risk = hazard(op.operation)
    return state, evaluate(
        op.operation, Call(repeats=True), [signals.fixed(wire, risk) for wire in node.inputs]
    )


@step.register
def _gate(op: ops.Gate, node: Node, signals: Signals, state: Any) -> Any:
    return state, [signals.gated(signals.fixed(node.inputs[0]), node)]


@lead.register
def _gate_lead(op: ops.Gate, node: Node, signals: Signals, frames: int) -> Arrays:
    x = node.inputs[0]
    return [signals.gated(signals.early(x, 0, 1 if signals.is_uniform(x) else frames), node)]


@generate.register
def _gate_generated(op: ops.Gate, node: Node, signals: Signals, span: Span) -> Arrays:
    return [signals.gated(signals.generate(node.inputs[0], span), node)]


def _lacking(node: Node) -> list[Wire]:
    """The inputs whose own leads are too short, so that their first frames are kept as they pass."""
    return [x for x in node.signals if not x.node.generated and timing.lead(x.node) < timing.lead(node)]


@step.register
def _framewise(op: ops.Framewise, node: Node, signals: Signals, state: Any) -> Any:
    windows, at = signals.windows(node), signals.at
    if state:
        chunks = dict(zip(node.signals, windows))
        state = [
            latch_first(x, signals, chunks[x], held, node.timing.delay)
            for x, held in zip(_lacking(node), state)
        ]
    return state, _applied(node, signals, windows, Call(at.frames(node)), lambda: at.valid(node))


@lead.register
def _framewise_lead(op: ops.Framewise, node: Node, signals: Signals, frames: int) -> Arrays:
    kept = dict(zip(_lacking(node), signals.states[node]))
    count = 1 if not kept and all(map(signals.is_uniform, node.signals)) else frames
    leads = [kept[wire] if wire in kept else signals.early(wire, 0, count) for wire in node.signals]
    return _applied(
        node, signals, leads, Call(count, repeats=True), lambda: signals.at.valid_in_lead(node, count)
    )


@generate.register
def _framewise_generated(op: ops.Framewise, node: Node, signals: Signals, span: Span) -> Arrays:
    chunks = [signals.generate(wire, span) for wire in node.signals]
    return _applied(node, signals, chunks, Call(span.frames, repeats=True), None)


def _applied(
    node: Node, signals: Signals, chunks: Arrays, call: Call, valid: Callable[[], Any] | None
) -> Arrays:
    op: ops.Framewise = node.op
    risk = hazard(op.operation)
    if risk and valid:
        call = call._replace(valid=valid())
        chunks = [guard(x, call.valid, wire.axis, risk) for wire, x in zip(node.signals, chunks)]
    rest = iter(chunks)
    operands = [next(rest) if wire.node.is_signal else signals.fixed(wire, risk) for wire in node.inputs]
    if op.turned:
        turned = [jnp.moveaxis(x, -1, 0) if jnp.ndim(x) else x for x in operands]
        if op.operation.name in ELEMENTWISE:
            (result,) = evaluate(op.operation, call, turned)
        else:
            result = turned[0].reshape(call.frames, *node.types[0].shape[:-1])
        results: Arrays = [jnp.moveaxis(result, 0, -1)]
    else:
        results = evaluate(op.operation, call, operands)
    return list(map(stored_time_first, results)) if op.time_first else results


def stored_time_first(x: jax.Array) -> jax.Array:
    """`x` itself. Without this, a GPU would spread the layout of the step's input through all of it."""
    if not x.ndim or x.size == x.shape[-1]:
        return x
    turned = jnp.moveaxis(x, -1, 0)
    flat = lax.platform_dependent(turned.reshape(-1), cpu=lambda x: x, default=lax.optimization_barrier)
    return jnp.moveaxis(flat.reshape(turned.shape), 0, -1)
