"""Adds frames to the ends of a signal, or takes them away."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.graph import Node, Op, Read, Same, Schedule, Source, Wire
from jpulse._convert.lengths import Length
from jpulse._convert.nodes.fixed import First, Last
from jpulse._convert.nodes.guard import keep

if TYPE_CHECKING:
    from jpulse._convert.execution import Step
    from jpulse._convert.plan import Plan


def _unchanged(node: Node, plan: "Plan", later: int = 0) -> Schedule:
    x = node.inputs[0]
    return Schedule(plan.delay(x) + later, ready=plan.schedules[x.node].ready, same_chunks=True)


def _early(wire: Wire, step: "Step", start: int, frames: int) -> list[jax.Array]:
    return [step.early(Read(wire, start, 1 if step.lead_is_uniform(wire) else frames))]


def _pick(frames: jax.Array, which: jax.Array, axis: int) -> jax.Array:
    return frames if frames.shape[axis] == 1 else jnp.take(frames, which, axis, mode="clip")


@dataclasses.dataclass(frozen=True)
class Shift(Op):
    """Drops the first frames, by counting from a later one."""

    frames: int

    def length(self, given: Length) -> Length:
        return given.plus(-self.frames)

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        return _unchanged(node, plan, self.frames)

    def lead(self, node: Node, step: "Step", frames: int, state: Any) -> Sequence[jax.Array]:
        return _early(node.inputs[0], step, self.frames, frames)


@dataclasses.dataclass(frozen=True)
class Prefix(Op):
    """Puts frames in front. The second input holds them all, or the one that they all equal."""

    frames: int
    label = "left pad"

    def length(self, given: Length) -> Length:
        return given.plus(self.frames)

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        x = node.inputs[0]
        delay, ready = plan.delay(x), max(plan.schedules[x.node].ready, plan.ready(node))
        # While the padding is not yet known, the frames that pass meanwhile are kept for the lead.
        state = [x.type.of(missed)] if (missed := self._missed(node, plan)) > plan.lead(x) else []
        return Schedule(delay - self.frames, [Read(x, -delay, plan.pulse(node))], ready, state)

    def _missed(self, node: Node, plan: "Plan") -> int:
        x = node.inputs[0]
        return max(plan.schedules[x.node].ready, plan.ready(node)) * plan.pulse(node) - plan.delay(x)

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        (x, fill), (chunk,), plan = node.inputs, windows, step.plan
        if state:
            state = [First(self._missed(node, plan)).latch(x, step, chunk, state[0], plan.delay(x))]
        if self._missed(node, plan) < 0:
            index = step.index(-plan.schedules[node].delay, plan.pulse(node), plan.pulse(node))
            chunk = keep(index >= self.frames, chunk, _pick(step.fixed(fill), index, x.axis), x.axis)
        return state, [chunk]

    def lead(self, node: Node, step: "Step", frames: int, state: Any) -> Sequence[jax.Array]:
        x, fill = node.inputs[0], step.fixed(node.inputs[1])
        if frames <= self.frames:
            fill = lax.slice_in_dim(fill, 0, min(frames, fill.shape[x.axis]), axis=x.axis)
            return [jnp.broadcast_to(fill, x.type.of(fill.shape[x.axis]).shape)]
        rest = state[0] if state else step.early(Read(x, 0, frames - self.frames))
        return [lax.concatenate([jnp.broadcast_to(fill, x.type.of(self.frames).shape), rest], x.axis)]


@dataclasses.dataclass(frozen=True)
class Resize(Op):
    """Moves the end of a signal to where the traces have it.

    Attributes:
        value: the scalar in any frames that it adds.
        repeats: or, for each of them, how far back from the old end lies the frame that it repeats.
        given: or, the second input holds them all, or the one that they all equal.
        least: the fewest frames that its input may have.
    """

    value: Same | None = None
    repeats: tuple[int, ...] = ()
    given: bool = False
    least: int = 0
    label = "right pad"

    @property
    def extends(self) -> bool:
        return self.value is not None or bool(self.repeats) or self.given

    def length(self, given: Length) -> None:
        return None

    def least_input(self) -> int:
        return self.least

    def repeated(self, node: Node) -> Wire:
        """The signal whose last frames are repeated. Left padding does not change them."""
        x = node.inputs[0]
        while isinstance(x.node.op, Prefix):
            x = x.node.inputs[0]
        return x

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        x, pulse = node.inputs[0], plan.pulse(node)
        if x.node.generated:
            delay = plan.ready(node) * pulse
            return Schedule(delay, [Read(x, -delay, pulse)])
        if not self.extends:
            return _unchanged(node, plan)
        delay, ready, watching = plan.certain(x), plan.schedules[x.node].ready, Schedule()
        if self.repeats:
            watching = Last(max(self.repeats)).watch(self.repeated(node), plan)
            delay = max(delay, plan.delay_to_follow(x, [self.repeated(node)]))
        elif node.source == Source.LAST_FRAMES:
            delay = max(delay, plan.delay_to_follow(x, plan.last_frames_of(node.inputs[1])))
        if plan.ready(node) or ready * pulse - delay > plan.least(x):
            delay = max(delay, ready * pulse, plan.ready(node) * pulse)
        return Schedule(delay, [Read(x, -delay, pulse), *watching.reads], ready, watching.state)

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        x, chunk = node.inputs[0], windows[0]
        if not self.extends:
            return state, [chunk]
        beyond = step.beyond(x.node, -step.plan.schedules[node].delay, step.plan.pulse(node))
        if self.repeats:
            held = Last(max(self.repeats)).latch(self.repeated(node), step, windows[1], state[0])
            rows = jnp.take(max(self.repeats) - np.array(self.repeats, np.int32), beyond, mode="clip")
            state, fill = [held], _pick(held, rows, x.axis)
        else:
            fill = self.value.array if self.value else _pick(step.fixed(node.inputs[1]), beyond, x.axis)
        return state, [keep(beyond < 0, chunk, fill, x.axis)]

    def lead(self, node: Node, step: "Step", frames: int, state: Any) -> Sequence[jax.Array]:
        return _early(node.inputs[0], step, 0, frames)
