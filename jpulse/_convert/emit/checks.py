"""Emits the checks that stop a stream whose data breaks an assumption."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse._convert.emit.signals import Signals
from jpulse._convert.graph import timing
from jpulse._convert.graph.nodes import Node
from jpulse._frames import counting


def first_failure(node: Node, signals: Signals, state: Any) -> tuple[Any, jax.Array]:
    """An `Assume`'s next state, and the step of the chunk in which it fails, or one past the last."""
    at, chunks, peaks = signals.at, iter(signals.windows(node)), []
    steps = counting(0, at.width)
    for wire in node.inputs:
        x = wire.node
        is_ready = (at.age + steps >= x.timing.ready) & (steps < at.pulses)
        if not x.is_signal:
            peaks.append(jnp.where(is_ready, signals.fixed(wire), 0))
            continue
        peak = jnp.where(at.valid(x), next(chunks), 0).reshape(at.width, -1).max(1)
        if frames := timing.lead(x):
            early = jnp.where(at.valid_in_lead(x, frames), signals.early(wire, 0, frames), 0).max()
            peak = jnp.maximum(peak, jnp.where(is_ready, early, 0))
        peaks.append(peak)
    # NaN is the data's own, and is in the result as it would be in the function's.
    so_far = jnp.maximum(state[0][None], lax.cummax(jnp.nan_to_num(jnp.stack(peaks, 1), nan=0), 0))
    bound = sum(factor * math.prod(so_far[:, place] for place in places) for factor, places in node.op.terms)
    return [so_far[-1]], jnp.where(bound > node.op.limit, steps, at.width).min()
