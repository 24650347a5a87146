"""Signals in which each frame comes from the same frame of the inputs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from jpulse._convert.graph import Node, Op, Read, Schedule, Span, Wire
from jpulse._convert.nodes.fixed import First
from jpulse._convert.nodes.guard import guard, needs_guard
from jpulse._convert.operations import Operation

if TYPE_CHECKING:
    from jpulse._convert.execution import Step
    from jpulse._convert.plan import Plan


@dataclasses.dataclass(frozen=True)
class Input(Op):
    """A streamed argument."""

    slot: int
    label = "input"
    feeds = True

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        return Schedule()

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        return state, [step.inputs[self.slot]]


@dataclasses.dataclass(frozen=True)
class Framewise(Op):
    """An operation that treats each frame by itself. Inputs that are ready early wait for the rest."""

    operation: Operation
    label = "shift"
    generates = True

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        if node.generated:
            return super().schedule(node, plan)
        flowing, pulse = [wire for wire in node.signals if not wire.node.generated], plan.pulse(node)
        delay = max(map(plan.delay, flowing))
        ready = max(plan.schedules[wire.node].ready for wire in flowing)
        if plan.ready(node):
            delay = max(delay, ready * pulse, plan.ready(node) * pulse)
        lead = ready * pulse - delay
        state = [wire.type.of(lead) for wire in self._lacking(node, plan, lead)]
        return Schedule(delay, [Read(wire, -delay, pulse) for wire in node.signals], ready, state)

    def _lacking(self, node: Node, plan: "Plan", lead: int) -> list[Wire]:
        """The inputs whose own leads are too short, so that their first frames must be kept as they pass."""
        return [wire for wire in node.signals if not wire.node.generated and plan.lead(wire) < lead]

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        lead, delay = step.plan.lead_of(node), step.plan.schedules[node].delay
        chunks, lacking = dict(zip(node.signals, windows)), self._lacking(node, step.plan, lead)
        state = [
            First(lead).latch(wire, step, chunks[wire], held, delay) for wire, held in zip(lacking, state)
        ]
        return state, self._apply(node, step, windows, step.plan.pulse(node), lambda: step.valid(node))

    def lead(self, node: Node, step: "Step", frames: int, state: Any) -> Sequence[jax.Array]:
        kept = dict(zip(self._lacking(node, step.plan, frames), state))
        count = 1 if not kept and all(map(step.lead_is_uniform, node.signals)) else frames
        leads = [kept[wire] if wire in kept else step.early(Read(wire, 0, count)) for wire in node.signals]
        return self._apply(node, step, leads, count, lambda: step.valid_in_lead(node, count))

    def generate(self, node: Node, step: "Step", span: Span) -> Sequence[jax.Array]:
        signals = [step.generate(wire, span) for wire in node.signals]
        return self._apply(node, step, signals, span.frames, None)

    def _apply(
        self,
        node: Node,
        step: "Step",
        signals: Sequence[jax.Array],
        frames: int,
        valid: Callable[[], jax.Array] | None,
    ) -> Sequence[jax.Array]:
        name = self.operation.name if needs_guard(self.operation.name) else None
        if name and valid:
            mask = valid()
            signals = [guard(x, mask, wire.axis, name) for wire, x in zip(node.signals, signals)]
        rest = iter(signals)
        operands = [next(rest) if wire.node.is_signal else step.fixed(wire, name) for wire in node.inputs]
        return self.operation.function(frames, *operands)
