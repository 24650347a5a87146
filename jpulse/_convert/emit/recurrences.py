"""Emits the signals that carry something from each frame to the next."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse import _tuning
from jpulse._convert.emit.signals import Arrays, Signals, lead, step
from jpulse._convert.graph import ops, timing
from jpulse._convert.graph.evaluation import Call, evaluate, scan
from jpulse._convert.graph.guard import guard
from jpulse._convert.graph.nodes import Node
from jpulse._convert.graph.operations import Operation, Program
from jpulse._frames import keep
from jpulse._signal.recurrence import scaled

_CUMULATIVE: dict[str, tuple[Callable[..., jax.Array], Callable[..., jax.Array]]] = {
    "cumsum": (lax.cumsum, lax.add),
    "cumprod": (lax.cumprod, lax.mul),
    "cummax": (lax.cummax, lax.max),
    "cummin": (lax.cummin, lax.min),
    "cumlogsumexp": (lax.cumlogsumexp, jnp.logaddexp),
}


@step.register
def _recurrence(op: ops.Recurrence, node: Node, signals: Signals, state: Any) -> Any:
    consts, initial, _ = _beginning(node, signals)
    begins = signals.at.age <= max(node.timing.ready, node.timing.delay // node.pulse)
    carry = [keep(begins, first, held, None) for first, held in zip(initial, state)]
    return _guarded(node, consts, carry, signals.windows(node), signals.at.valid(node))


@lead.register
def _recurrence_lead(op: ops.Recurrence, node: Node, signals: Signals, frames: int) -> Arrays:
    return _beginning(node, signals)[2]


def _beginning(node: Node, signals: Signals) -> tuple[Arrays, Arrays, Arrays]:
    """The constants, the carry after the lead, and the lead's results."""

    def compute() -> tuple[Arrays, Arrays, Arrays]:
        fixed, count = [signals.fixed(wire, "") for wire in node.fixed], len(node.fixed) - node.op.carries
        consts, given, types = fixed[:count], fixed[count:], node.timing.state
        carry = [x if x.dtype == kind.dtype else x.astype(kind.dtype) for x, kind in zip(given, types)]
        carry += [jnp.zeros(kind.shape, kind.dtype) for kind in types[len(carry) :]]
        if not (frames := timing.lead(node)):
            return consts, carry, ()
        leads = [signals.early(wire, 0, frames) for wire in node.signals]
        return consts, *_guarded(node, consts, carry, leads, signals.at.valid_in_lead(node, frames))

    return signals.at.once((node, "beginning"), compute)


def _guarded(
    node: Node, consts: Arrays, carry: Arrays, xs: Arrays, valid: jax.Array
) -> tuple[Arrays, Arrays]:
    return _advance(
        node.op, node, consts, carry, [guard(x, valid, w.axis) for w, x in zip(node.signals, xs)], valid
    )


@functools.singledispatch
def _advance(
    op: ops.Recurrence, node: Node, consts: Arrays, carry: Arrays, xs: Arrays, valid: jax.Array
) -> Any:
    """The carry after some frames, and their results. Frames that are not valid leave the carry alone."""
    raise NotImplementedError(op)


@_advance.register
def _scan(op: ops.Scan, node: Node, consts: Arrays, carry: Arrays, xs: Arrays, valid: jax.Array) -> Any:
    def body(operands: Arrays) -> Arrays:
        *arrays, moves = operands
        results, held = evaluate(op.body, Call(valid=moves), arrays), arrays[len(consts) :][: len(carry)]
        return [*(keep(moves, new, old, None) for new, old in zip(results, held)), *results[len(carry) :]]

    loop = functools.partial(scan, body, consts, carry, [*(() if op.counted else xs), valid])
    if len(valid) <= 4:
        return loop(unroll=True)
    # On a GPU, each trip round a loop waits for the host. A CPU is faster on the loop as it is.
    affordable = _tuning.UNROLLED_OPERATIONS // _size(op.body)
    unroll = min(max(affordable, 1), _tuning.UNROLLED_FRAMES)
    return lax.platform_dependent(cpu=loop, default=functools.partial(loop, unroll=unroll))


def _size(operation: Operation) -> int:
    """About how many primitives it has. An inner loop counts as one."""
    return 1 + sum(map(_size, operation.parts())) if isinstance(operation, Program) else 1


@_advance.register
def _cumulative(
    op: ops.Cumulative, node: Node, consts: Arrays, carry: Arrays, xs: Arrays, valid: jax.Array
) -> Any:
    (accumulate, combine), axis, (held, *lost) = _CUMULATIVE[op.label], node.signals[0].axis, carry
    own = accumulate(keep(valid, xs[0].astype(held.dtype), op.neutral(held.dtype), axis), axis)
    last, spread = (
        lambda x: lax.slice_in_dim(x, -1, None, axis=axis),
        lambda x: jnp.broadcast_to(x, own.shape),
    )
    y = combine(spread(held), own)
    carry = [last(y)]
    if lost and op.label == "cumsum":
        own += spread(lost[0].astype(held.dtype))
        y, carry = spread(held) + own, _summed(held, last(own), lost[0].dtype)
    elif lost:
        stays = held >= last(own)
        larger, smaller = jnp.where(stays, held, last(own)), jnp.where(stays, last(own), held)
        gap = jnp.where(jnp.isfinite(larger), smaller - larger, 0)
        growth = jnp.log1p(jnp.exp(gap)) + jnp.where(stays, lost[0].astype(held.dtype), 0)
        carry = _summed(larger, growth, lost[0].dtype)
    return carry, [guard(y.astype(xs[0].dtype), valid, axis)]


@_advance.register
def _linear(
    op: ops.LinearRecurrence, node: Node, consts: Arrays, carry: Arrays, xs: Arrays, valid: jax.Array
) -> Any:
    axis, (held, *lost) = node.signals[0].axis, carry
    a, b = (keep(valid, x.astype(held.dtype), neutral, axis) for x, neutral in zip(xs, (1, 0)))
    gain, driven = op.function.from_zero(a, b)
    last = lambda x: lax.index_in_dim(x, -1, axis, keepdims=False)
    y = scaled(gain, jnp.expand_dims(held, axis)) + driven
    carry = [last(y)]
    if lost:
        # Errors add up only while the gain is near 1 or -1. Multiplying by either is exact.
        gain, real = last(gain), jnp.real(last(gain))
        unit = lax.stop_gradient(jnp.where(jnp.abs(real) > 0.5, jnp.sign(real), 0)).astype(held.dtype)
        change = scaled(gain - unit, held) + scaled(gain, lost[0].astype(held.dtype)) + last(driven)
        carry = _summed(jnp.where(unit == 0, 0, unit * held), change, lost[0].dtype)
    return carry, [y.astype(xs[0].dtype)]


def _summed(a: jax.Array, b: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    """`a + b`, and what its rounding lost (Knuth's two-sum)."""
    total = a + b
    part_of_b = total - a
    lost = (a - (total - part_of_b)) + (b - part_of_b)
    return [total, lax.stop_gradient(jnp.where(jnp.isfinite(lost), lost, 0)).astype(dtype)]
