"""Emits fused regions, chains and fused convolutions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._convert.emit.signals import Arrays, Signals, step
from jpulse._convert.graph import ops
from jpulse._convert.graph.nodes import Node
from jpulse._convert.graph.timing import back
from jpulse.pallas.chain import CHAIN, CHAIN_WITH_HISTORY
from jpulse.pallas.convolution import CONVOLUTION
from jpulse.pallas.fused import FUSED, FUSED_WITH_HISTORY


def fused(
    node: Node, signals: Signals, history: Any, weights: Arrays, implementation: Any
) -> tuple[Any, Arrays]:
    """A `Fused` node's next history, if it has one, and its results as rows."""
    op, at, ring = node.op, signals.at, np.float32(0) if history is None else history
    rows = [x.reshape(at.frames(node), -1) for x in signals.windows(node)]
    for mask, dtype in op.masks:
        rows.append(at.mask(mask._replace(frames=at.widened(mask.frames, mask.pulse))).astype(dtype)[:, None])
    options = {"implementation": implementation, "frames": at.frames(node)}
    if not isinstance(op, ops.Chained):
        shared = [signals.fixed(wire).reshape(-1) for wire in node.fixed]
        return (FUSED if history is None else FUSED_WITH_HISTORY)(
            ring, rows, shared, region=op.region, **options
        )

    buffers: dict[Any, jax.Array] = {}
    places = []
    for wire in node.fixed:
        weight = wire.node.op
        is_packed = isinstance(weight, ops.Packed)
        key = weight.buffer if is_packed else wire
        buffers.setdefault(key, weights[weight.buffer] if is_packed else signals.fixed(wire))
        places.append((list(buffers).index(key), weight.row * weight.columns if is_packed else 0))
    options |= {
        "chain": op.region,
        "places": tuple(places),
        "precision": jax.config.jax_default_matmul_precision,
    }
    kernel = CHAIN if history is None else CHAIN_WITH_HISTORY
    return kernel(ring, rows, list(buffers.values()), regions=implementation, **options)


def convolved(node: Node, signals: Signals, implementation: Any) -> jax.Array:
    """The chunk of a `FusedConvolution` node."""
    at, x, (window, *reads), (kind,) = signals.at, node.inputs[0], node.timing.reads, node.types
    by_frame = lambda y, wire: jnp.moveaxis(y, wire.axis, 0).reshape(
        y.shape[wire.axis], math.prod(wire.type.shape)
    )
    chunk, *residuals = (
        by_frame(signals.read(node.inputs[read.input], read.start, read.frames), node.inputs[read.input])
        for read in reads
    )
    past = by_frame(signals.read(x, window.start, back(node, window)), x)
    # Counted from frame 0, so that all convolutions at one rate share them.
    bounds = -at.index(0, 1, x.node.pulse)[0], -at.beyond(x.node, 0, 1)[0]
    *vectors, kernel = map(signals.fixed, node.fixed)
    rows, shared = (past, chunk, *bounds, *residuals), (kernel, *(vector.reshape(-1) for vector in vectors))
    options = {"implementation": implementation, "work": node.op.work, "offset": -x.node.timing.delay}
    y, axis = CONVOLUTION(np.float32(0), rows, shared, **options)[1], node.wires[0].axis
    return jnp.moveaxis(y.reshape(len(y), *kind.shape[:axis], *kind.shape[axis + 1 :]), 0, axis)


@step.register
def _pick(op: ops.Pick, node: Node, signals: Signals, state: Any) -> Any:
    return state, [signals.values[node.inputs[0]].reshape(node.types[0].of(signals.at.frames(node)).shape)]
