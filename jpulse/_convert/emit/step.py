"""Emits one step of a graph, node by node."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# Importing these registers their ops.
from jpulse._convert.emit import attention, custom, edges, positions, recurrences, windows  # noqa: F401
from jpulse._convert.emit.checks import first_failure
from jpulse._convert.emit.cursor import Cursor
from jpulse._convert.emit.framewise import stored_time_first
from jpulse._convert.emit.fusion import convolved, fused
from jpulse._convert.emit.histories import Past
from jpulse._convert.emit.signals import Signals, step
from jpulse._convert.graph import ops
from jpulse._convert.graph.evaluation import Call, evaluate
from jpulse._convert.graph.nodes import Graph, Node, Wire
from jpulse._frames import keep
from jpulse._stream.packing import part
from jpulse._stream.progress import TOO_SHORT, Progress
from jpulse._types import Chunk


def emit_step(
    graph: Graph,
    progress: Progress,
    parts: Mapping[str, Any],
    pasts: Mapping[str, Past],
    weights: Sequence[jax.Array],
    inputs: Mapping[int, jax.Array],
    implementation: Any,
) -> tuple[dict[str, Any], list[Chunk]]:
    """The next parts of the state, by name, and each output's chunk."""
    at, parts = Cursor(progress), dict(parts)
    signals, causes = Signals(at), assumptions(graph)

    def stepped(node: Node, state: Any) -> tuple[Any, Sequence[jax.Array]]:
        op = node.op
        if isinstance(op, ops.Weight):
            return state, [weights[op.number]]
        if isinstance(op, ops.Packed):
            return state, [part(weights[op.buffer], op.row, node.types[0].shape)]
        if isinstance(op, ops.Input | ops.Argument):
            return state, [
                stored_time_first(inputs[op.slot]) if getattr(op, "time_first", False) else inputs[op.slot]
            ]
        if isinstance(op, ops.Fused):
            history, results = fused(node, signals, parts.get(op.history or ""), weights, implementation)
            parts.update({op.history: history} if op.history else {})
            return state, results
        if isinstance(op, ops.FusedConvolution):
            return state, [convolved(node, signals, implementation)]
        if isinstance(op, ops.Assume):
            state, failing = first_failure(node, signals, state)
            at.fail(failing, TOO_SHORT + 1 + causes.index(op.message))
            return state, ()
        return step(op, node, signals, state)

    for node in graph.nodes:
        if node.generated or node.timing.is_view:
            continue
        before = parts.get(node.timing.name, ())
        state, results = stepped(node, before)
        signals.states[node] = state
        if node.timing.state and not isinstance(at.pulses, int):
            state = [keep(at.pulses > 0, new, old, None) for new, old in zip(state, before)]
        parts.update({node.timing.name: state} if node.timing.name else {})
        results = jax.lax.optimization_barrier(results) if node.timing.is_barrier else results
        signals.values.update(zip(node.wires, results))
        for output, history in node.histories.items():
            advanced = pasts[history.name].advance(parts[history.name], results[output], at)
            parts[history.name], signals.pasts[Wire(node, output)] = advanced
    exists = lambda node: at.exists(node, -node.timing.delay, at.frames(node))
    return parts, [Chunk(signals.values[wire], exists(wire.node)) for wire in graph.outputs]


def assumptions(graph: Graph) -> list[str]:
    """The message of each way in which data can stop the stream."""
    return list(dict.fromkeys(wire.node.op.message for wire in graph.checks))


def emit_weights(graph: Graph, shared: Mapping[int, jax.Array], repeats: bool) -> list[jax.Array]:
    """The outputs of a graph of fixed values, but for those that are arguments as they stand.

    It `repeats` if it is part of every step.
    """
    values: dict[Wire, Any] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Apply):
            results = evaluate(
                node.op.operation, Call(repeats=repeats), [values[wire] for wire in node.inputs]
            )
        else:
            results = [
                shared[node.op.slot]
                if isinstance(node.op, ops.Argument)
                else jnp.asarray(node.op.contents.array)
            ]
        values.update(zip(node.wires, results))
    return [values[wire] for wire in graph.outputs if not isinstance(wire.node.op, ops.Argument)]
