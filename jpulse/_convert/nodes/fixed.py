"""Values with no time axis: arguments, constants, and what is computed from them or from a signal's ends."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse._convert.graph import Node, Op, Read, Same, Schedule, Source, Wire
from jpulse._convert.nodes.guard import keep, needs_guard
from jpulse._convert.operations import Operation

if TYPE_CHECKING:
    from jpulse._convert.execution import Step
    from jpulse._convert.plan import Plan


@dataclasses.dataclass(frozen=True)
class Argument(Op):
    """An array among the arguments that is not streamed."""

    slot: int
    source: Source


@dataclasses.dataclass(frozen=True)
class Constant(Op):
    """An array that the function closes over."""

    contents: Same


@dataclasses.dataclass(frozen=True)
class Apply(Op):
    """An operation on fixed values."""

    operation: Operation

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        name = self.operation.name
        operands = [step.fixed(wire, name if needs_guard(name) else None) for wire in node.inputs]
        return state, self.operation.function(0, *operands)


@dataclasses.dataclass(frozen=True)
class First(Op):
    """The first frames of a signal, kept from when they pass."""

    frames: int
    label = "first frames"
    source = Source.FIRST_FRAMES

    def least_input(self) -> int:
        return self.frames

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        (wire,) = node.inputs
        pulse, delay = plan.pulse(wire.node), plan.delay(wire)
        ready = max(plan.schedules[wire.node].ready, (self.frames - 1 + delay) // pulse)
        return Schedule(0, [Read(wire, -delay, pulse)], ready, [wire.type.of(self.frames)])

    def latch(self, wire: Wire, step: "Step", chunk: jax.Array, held: jax.Array, delay: int) -> jax.Array:
        """The frames so far, from those held and this step's chunk, which was read at `delay`."""
        axis, pulse, lead = wire.axis, chunk.shape[wire.axis], step.plan.lead(wire)
        place = jnp.arange(self.frames, dtype=jnp.int32) - step.index(-delay, 1, pulse)
        held = keep((place >= 0) & (place < pulse), jnp.take(chunk, place, axis, mode="clip"), held, axis)
        if lead:
            held = keep(jnp.arange(self.frames) >= lead, held, step.early(Read(wire, 0, self.frames)), axis)
        return held

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        held = self.latch(node.inputs[0], step, windows[0], state[0], step.plan.delay(node.inputs[0]))
        return [held], [held]


@dataclasses.dataclass(frozen=True)
class Last(Op):
    """The last frames of a signal, once it has ended."""

    frames: int
    label = "last frames"
    source = Source.LAST_FRAMES

    def least_input(self) -> int:
        return self.frames

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        return self.watch(node.inputs[0], plan)

    def watch(self, wire: Wire, plan: "Plan") -> Schedule:
        """What `latch` needs."""
        read = Read(wire, -plan.final(wire), plan.pulse(wire.node))
        return Schedule(0, [read], state=[wire.type.of(self.frames)])

    def latch(self, wire: Wire, step: "Step", chunk: jax.Array, held: jax.Array) -> jax.Array:
        """The latest frames that exist, from this step's chunk and those held."""
        axis, pulse = wire.axis, chunk.shape[wire.axis]
        count = jnp.clip(-step.beyond(wire.node, -step.plan.final(wire), 1)[0], 0, pulse)
        joined = lax.concatenate([held, chunk], axis)
        return jnp.take(joined, count + jnp.arange(self.frames, dtype=jnp.int32), axis, mode="clip")

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        held = self.latch(node.inputs[0], step, windows[0], state[0])
        return [held], [held]
