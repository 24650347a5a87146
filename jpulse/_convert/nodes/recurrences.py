"""Signals that carry something from each frame to the next."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert import operations
from jpulse._convert.graph import Node, Op, Read, Schedule
from jpulse._convert.lengths import Length
from jpulse._convert.nodes.guard import guard, keep
from jpulse._convert.operations import Operation
from jpulse._signal.recurrence import Recur

if TYPE_CHECKING:
    from jpulse._convert.execution import Step
    from jpulse._convert.plan import Plan

Arrays = Sequence[jax.Array]

_UNROLLED_FRAMES, _UNROLLED_OPERATIONS = 16, 512  # More would slow compilation.


class Recurrence(Op):
    """Its fixed inputs are constants and then the initial carry, which the first frame selects."""

    def carries(self) -> int:
        return 1

    def advance(
        self, node: Node, consts: Arrays, carry: Arrays, xs: Arrays, valid: jax.Array
    ) -> tuple[Arrays, Arrays]:
        """The carry after some frames, and their results. Frames that are not valid leave the carry alone."""
        raise NotImplementedError

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        pulse, delay = plan.pulse(node), max(map(plan.delay, node.signals))
        ready = max(plan.schedules[wire.node].ready for wire in node.signals)
        if plan.ready(node) or any(plan.lead(wire) < ready * pulse - delay for wire in node.signals):
            delay = max(delay, ready * pulse, plan.ready(node) * pulse)
        carry = [wire.type.of(0) for wire in node.fixed[len(node.fixed) - self.carries() :]]
        return Schedule(
            delay, [Read(wire, -delay, pulse) for wire in node.signals], ready, carry, remembers=True
        )

    def step(self, node: Node, step: "Step", windows: Arrays, state: Any) -> Any:
        schedule = step.plan.schedules[node]
        consts, initial, _ = self._beginning(node, step)
        beginning = step.age <= max(schedule.ready, schedule.delay // step.plan.pulse(node))
        carry = [keep(beginning, first, held, None) for first, held in zip(initial, state)]
        return self._guarded(node, consts, carry, windows, step.valid(node))

    def lead(self, node: Node, step: "Step", frames: int, state: Any) -> Arrays:
        return self._beginning(node, step)[2]

    def _beginning(self, node: Node, step: "Step") -> tuple[Arrays, Arrays, Arrays]:
        """The constants, the carry after the lead, and the lead's results."""

        def compute() -> tuple[Arrays, Arrays, Arrays]:
            fixed, count = [step.fixed(wire, "") for wire in node.fixed], len(node.fixed) - self.carries()
            if not (frames := step.plan.lead_of(node)):
                return fixed[:count], fixed[count:], ()
            leads = [step.early(Read(wire, 0, frames)) for wire in node.signals]
            valid = step.valid_in_lead(node, frames)
            return fixed[:count], *self._guarded(node, fixed[:count], fixed[count:], leads, valid)

        return step.once((node, "beginning"), compute)

    def _guarded(
        self, node: Node, consts: Arrays, carry: Arrays, xs: Arrays, valid: jax.Array
    ) -> tuple[Arrays, Arrays]:
        xs = [guard(x, valid, wire.axis) for wire, x in zip(node.signals, xs)]
        return self.advance(node, consts, carry, xs, valid)


@dataclasses.dataclass(frozen=True)
class Scan(Recurrence):
    """`lax.scan` over time. If `counted`, the one signal only gives the length."""

    body: Operation
    carry_count: int
    counted: bool
    label = "scan"

    def carries(self) -> int:
        return self.carry_count

    def advance(
        self, node: Node, consts: Arrays, carry: Arrays, xs: Arrays, valid: jax.Array
    ) -> tuple[Arrays, Arrays]:
        def body(*operands: jax.Array) -> list[jax.Array]:
            *operands, moves = operands  # type: ignore[assignment]
            results = self.body.function(0, *operands)
            held = operands[len(consts) : len(consts) + len(carry)]
            return [*(keep(moves, new, old, None) for new, old in zip(results, held)), *results[len(carry) :]]

        scan = functools.partial(operations.scan, body, consts, carry, [*(() if self.counted else xs), valid])
        if len(valid) <= 4:
            return scan(unroll=True)
        # On a GPU, each trip round a loop waits for the host. A CPU is faster on the loop as it is.
        unroll = min(max(_UNROLLED_OPERATIONS // operations.count(self.body), 1), _UNROLLED_FRAMES)
        return lax.platform_dependent(cpu=scan, default=functools.partial(scan, unroll=unroll))


_CUMULATIVE: dict[str, tuple[Callable[..., jax.Array], Callable[..., jax.Array]]] = {
    "cumsum": (lax.cumsum, lax.add),
    "cumprod": (lax.cumprod, lax.mul),
    "cummax": (lax.cummax, lax.max),
    "cummin": (lax.cummin, lax.min),
    "cumlogsumexp": (lax.cumlogsumexp, jnp.logaddexp),
}
CUMULATIVE = tuple(_CUMULATIVE)


def identity(kind: str, dtype: Any) -> np.ndarray:
    """The value that leaves a reduction as it is. `kind` ends with the reduction's name."""
    if kind.endswith(("sum", "add", "sub", "or", "scatter")):
        return np.zeros((), dtype)
    if kind.endswith(("prod", "mul", "and")):
        return np.ones((), dtype)
    if dtype == np.bool_:
        return np.asarray(kind.endswith("min"))
    low, high = (
        (-np.inf, np.inf)
        if jnp.issubdtype(dtype, jnp.inexact)
        else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    )
    return np.asarray(high if kind.endswith("min") else low, dtype)


@dataclasses.dataclass(frozen=True)
class Cumulative(Recurrence):
    """`cumsum` and its kin. The carry has a time axis of one frame, and may be wider than the signal."""

    label: str

    def advance(
        self, node: Node, consts: Arrays, carry: Arrays, xs: Arrays, valid: jax.Array
    ) -> tuple[Arrays, Arrays]:
        (accumulate, combine), axis, (held,) = _CUMULATIVE[self.label], node.signals[0].axis, carry
        x = keep(valid, xs[0].astype(held.dtype), self.neutral(held.dtype), axis)
        y = combine(jnp.broadcast_to(held, x.shape), accumulate(x, axis))
        return [lax.slice_in_dim(y, -1, None, axis=axis)], [guard(y.astype(xs[0].dtype), valid, axis)]

    def neutral(self, dtype: Any) -> np.ndarray:
        """The identity, but finite for `cumlogsumexp`, whose derivative is NaN between two infinities."""
        return (
            np.asarray(jnp.finfo(dtype).min / 2, dtype)
            if self.label == "cumlogsumexp"
            else identity(self.label, dtype)
        )


@dataclasses.dataclass(frozen=True)
class LinearRecurrence(Recurrence):
    """`jpulse.linear_recurrence`."""

    function: Recur
    label = "linear recurrence"

    def advance(
        self, node: Node, consts: Arrays, carry: Arrays, xs: Arrays, valid: jax.Array
    ) -> tuple[Arrays, Arrays]:
        axis = node.signals[0].axis
        y = self.function(keep(valid, xs[0], 1, axis), keep(valid, xs[1], 0, axis), carry[0])
        return [lax.index_in_dim(y, -1, axis, keepdims=False)], [y]


@dataclasses.dataclass(frozen=True)
class UserRule(Op):
    """A `jpulse.custom_stream`, inside a `vmap` for each of `in_axes`, outermost first."""

    rule: Any = dataclasses.field(compare=False)
    in_axes: tuple[tuple[int | None, ...], ...]
    frames_per_frame: Fraction
    label: str

    def rate(self) -> Fraction:
        return self.frames_per_frame

    def length(self, given: Length) -> None:
        return None

    def _start(self, node: Node, plan: "Plan") -> int:
        """The step whose chunk begins with the signal's first frame."""
        x = node.inputs[0]
        return max(-(-plan.final(x) // plan.pulse(x.node)), plan.ready(node))

    def _init(self, node: Node, plan: "Plan") -> Any:
        x = node.inputs[0]
        init = functools.reduce(lambda f, _: jax.vmap(f), self.in_axes, self.rule.init)
        return jax.tree.map(jnp.asarray, init(jnp.zeros(x.type.of(plan.pulse(x.node)).shape, x.type.dtype)))

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        x, start = node.inputs[0], self._start(node, plan)
        read = Read(x, -start * plan.pulse(x.node), plan.pulse(x.node), 0)
        delay = start * plan.pulse(node) + self.rule.delay
        return Schedule(delay, [read], init=lambda: self._init(node, plan), remembers=True)

    def step(self, node: Node, step: "Step", windows: Arrays, state: Any) -> Any:
        one = lambda state, x, *arrays: self.rule.step(state, x, *self.rule.layout.join((), arrays))
        mapped = functools.reduce(lambda f, axes: jax.vmap(f, (0, *axes)), reversed(self.in_axes), one)
        stepped, y = mapped(state, windows[0], *(step.fixed(wire) for wire in node.fixed))
        wanted = node.types[0].of(step.plan.pulse(node))
        types = lambda tree: jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", tree)
        if types((stepped, y)) != types((state, wanted)):
            raise ValueError(
                f"The step of custom_stream({self.label}) must return {types((state, wanted))}, "
                f"not {types((stepped, y))}."
            )
        if start := self._start(node, step.plan):
            stepped = jax.tree.map(lambda new, old: jnp.where(step.age >= start, new, old), stepped, state)
        return stepped, [y]
