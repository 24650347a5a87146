"""Signals that depend on a frame's index."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse import _clock
from jpulse._convert.graph import Node, Op, Read, Same, Schedule, Span
from jpulse._signal.rotary import Rotate, rotate

if TYPE_CHECKING:
    from jpulse._convert.execution import Step
    from jpulse._convert.plan import Plan


@dataclasses.dataclass(frozen=True)
class Position(Op):
    """Frame `t` holds `start + slope * (t // over)`.

    The count has 64 bits, so floats go on growing. Integers wrap as their dtype does, unless they `saturate`.
    """

    start: int = 0
    slope: int = 1
    over: int = 1
    saturate: bool = False
    generates = True

    def generate(self, node: Node, step: "Step", span: Span) -> Sequence[jax.Array]:
        (kind,) = node.types
        first = _clock.scaled(step.clock, span.pulse, span.start)
        low = first[0] + jnp.arange(span.frames, dtype=jnp.uint32)
        high = first[1] + (low < first[0]).astype(jnp.uint32)
        # Frames before the signal repeat its first, at which the function is known to be defined.
        low, high = (jnp.where(high < np.uint32(2**31), word, np.uint32(0)) for word in (low, high))
        wide: Any = np.int64 if jax.config.jax_enable_x64 else np.int32
        count = low.astype(wide) + (high.astype(wide) << 32 if wide == np.int64 else 0)
        exact = self.start + self.slope * (count // self.over)
        real = jnp.result_type(float)
        rough = self.start + self.slope * jnp.floor(
            (high.astype(real) * 2.0**32 + low.astype(real)) / self.over
        )
        fits = (
            (count >= 0) & ((high == 0) | (wide == np.int64)) & (jnp.abs(rough) < 0.999 * np.iinfo(wide).max)
        )
        if jnp.issubdtype(kind.dtype, jnp.inexact):
            values = jnp.where(fits, exact.astype(kind.dtype), rough.astype(kind.dtype))
        elif self.saturate:
            limits = np.iinfo(kind.dtype)
            within = fits & (rough >= float(limits.min)) & (rough <= float(limits.max))
            bound = np.array(limits.max if self.slope > 0 else limits.min, kind.dtype)
            values = jnp.where(within, exact.astype(kind.dtype), bound)
        else:
            values = exact.astype(kind.dtype)
        return [lax.broadcast_in_dim(values, kind.of(span.frames).shape, (kind.axis or 0,))]


@dataclasses.dataclass(frozen=True)
class Periodic(Op):
    """A table of frames, over and over."""

    table: Same
    generates = True

    def generate(self, node: Node, step: "Step", span: Span) -> Sequence[jax.Array]:
        (kind,) = node.types
        period = self.table.array.shape[kind.axis]
        rows: Any = (span.start + np.arange(span.frames)) % period
        if span.pulse % period:
            rows = (rows.astype(np.int32) + _clock.modulo(step.clock, period, span.pulse)) % period
            frames: Any = jnp.take(self.table.array, rows, kind.axis, mode="clip")
        else:
            frames = np.take(self.table.array, rows, kind.axis)
        return [jnp.broadcast_to(frames, kind.of(span.frames).shape)]


@dataclasses.dataclass(frozen=True)
class FirstFrame(Op):
    """The first frame of a generated signal, as a fixed value."""

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        return state, [step.generate(node.inputs[0], Span(0, 1, 0))]


@dataclasses.dataclass(frozen=True)
class Rotary(Op):
    """`jpulse.rotary`."""

    settings: Rotate
    label = "rotary"

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        (x,) = node.inputs
        delay = plan.delay(x)
        return Schedule(delay, [Read(x, -delay, plan.pulse(node))], plan.schedules[x.node].ready)

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        start = _clock.scaled(step.clock, step.plan.pulse(node), -step.plan.schedules[node].delay)
        return state, [rotate(windows[0], start, **dataclasses.asdict(self.settings))]

    def lead(self, node: Node, step: "Step", frames: int, state: Any) -> Sequence[jax.Array]:
        return [self.settings(step.early(Read(node.inputs[0], 0, frames)))]
