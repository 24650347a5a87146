"""Signals in which each frame comes from a window of the input, at the same rate or another."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import lax

from jpulse._convert.graph import Node, Op, Read, Same, Schedule
from jpulse._convert.lengths import Length
from jpulse._convert.nodes.guard import guard
from jpulse._varying import vary_alike

if TYPE_CHECKING:
    from jpulse._convert.execution import Step
    from jpulse._convert.plan import Plan


class Window(Op):
    """Subclasses say which input frames each output frame needs, and compute a run of outputs from them."""

    def support(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and last input frame that each of the outputs `t` needs."""
        raise NotImplementedError

    def compute(
        self, node: Node, x: jax.Array, first: int, t: range, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        """The outputs `t`, from the input frames `x` that begin at `first`."""
        raise NotImplementedError

    def fill(self) -> Any:
        """What lies outside the signal. Masking it keeps stray NaN out of a library's fast algorithm."""
        return 0

    def length(self, given: Length) -> Length | None:
        return None

    def hull(self, t: range) -> tuple[int, int]:
        """The first and last input frame that any of the outputs needs."""
        first, last = self.support(np.arange(t.start, t.stop))
        return min(int(first.min()), int(last.max())), int(last.max())

    def reads(self, node: Node, t: range) -> list[Read]:
        first, last = self.hull(t)
        return [Read(node.inputs[0], first, last + 1 - first, self.fill())]

    def reaches_end(self, node: Node, plan: "Plan") -> bool:
        """Whether any output looks past the input's end, which must then be known in time."""
        ends, given = plan.lengths_in_cycle(node), plan.lengths_in_cycle(node.inputs[0].node)
        lasts = self.support((ends[:, None] - 1 - np.arange(self.grain())).ravel())[1].reshape(len(ends), -1)
        return bool((lasts >= given[:, None]).any())

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        x, pulse = node.inputs[0], plan.pulse(node)
        padded = self.reaches_end(node, plan)
        newest = -1 - (plan.certain(x) if padded else plan.delay(x))
        in_time = lambda delay: self.hull(range(-delay - min(pulse, self.grain()), -delay))[1] <= newest
        delay = bisect.bisect_left(range(-(2**31), 2**31), True, key=in_time) - 2**31
        ready = plan.schedules[x.node].ready
        lead = ready * pulse - delay
        if plan.ready(node) or (lead > 0 and padded and self.hull(range(lead))[1] >= plan.least(x)):
            delay = max(delay, ready * pulse, plan.ready(node) * pulse)
        return Schedule(delay, self.reads(node, range(-delay, pulse - delay)), ready)

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        schedule = step.plan.schedules[node]
        t = range(-schedule.delay, step.plan.pulse(node) - schedule.delay)
        y = self.from_reads(node, windows, t, [step.fixed(wire) for wire in node.fixed])
        if self.fill() is not None and not np.isfinite(self.fill()):
            y = guard(y, step.valid(node), node.types[0].axis)
        return state, [y]

    def from_reads(
        self, node: Node, windows: Sequence[jax.Array], t: range, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        return self.compute(node, windows[0], self.hull(t)[0], t, fixed)

    def lead(self, node: Node, step: "Step", frames: int, state: Any) -> Sequence[jax.Array]:
        x = node.inputs[0]
        alike = step.lead_is_uniform(x) and self.grain() == 1 and self.hull(range(frames))[0] >= 0
        t = range(1 if alike else frames)
        windows = [step.early(read) for read in self.reads(node, t)]
        return [self.from_reads(node, windows, t, [step.fixed(wire) for wire in node.fixed])]


@dataclasses.dataclass(frozen=True)
class Regroup(Window):
    """A reshape that makes `out` frames of every `into`."""

    into: int
    out: int
    label = "reshape"

    def rate(self) -> Fraction:
        return Fraction(self.out, self.into)

    def grain(self) -> int:
        return self.out

    def length(self, given: Length) -> Length:
        return given.floored(self.out, 0, self.into)

    def fill(self) -> None:
        return None

    def support(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return t * self.into // self.out, ((t + 1) * self.into - 1) // self.out

    def compute(
        self, node: Node, x: jax.Array, first: int, t: range, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        given, (kind,) = node.inputs[0].type, node.types
        inner_in, inner_out = (math.prod(k.shape[k.axis or 0 :]) for k in (given, kind))
        flat = x.reshape(math.prod(given.shape[: given.axis]), -1)
        start = t.start * inner_out - first * inner_in
        return flat[:, start : start + len(t) * inner_out].reshape(kind.of(len(t)).shape)


@dataclasses.dataclass(frozen=True)
class Sliding(Window):
    """Output `t` takes `size` taps, `dilation` apart, from `t * stride - before` in the input spread by `up`.

    `after` is the padding at the end in one trace, which only hints at the length.
    """

    size: int = 1
    stride: int = 1
    dilation: int = 1
    up: int = 1
    before: int = 0
    after: int = dataclasses.field(default=0, compare=False)

    def slide(
        self, node: Node, x: jax.Array, pads: tuple[int, int], dilation: int, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        """Applies the op with this padding and dilation along time."""
        raise NotImplementedError

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def rate(self) -> Fraction:
        return Fraction(self.up, self.stride)

    def grain(self) -> int:
        return self.rate().numerator

    def likely_offset(self) -> int:
        return self.before + self.after - self.span

    def support(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        start = t * self.stride - self.before
        return -(-start // self.up), (start + self.span - 1) // self.up

    def reads(self, node: Node, t: range) -> list[Read]:
        """Taps that lie far apart are read one by one, so that a step does not move all that lies between."""
        (whole,), frames = super().reads(node, t), (len(t) - 1) * self.stride + 1
        if self.up > 1 or self.dilation <= frames:
            return [whole]
        return [
            whole._replace(start=whole.start + i * self.dilation, frames=frames) for i in range(self.size)
        ]

    def from_reads(
        self, node: Node, windows: Sequence[jax.Array], t: range, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        axis = node.inputs[0].axis
        if len(windows) > 1:
            return self.slide(node, lax.concatenate(windows, axis), (0, 0), windows[0].shape[axis], fixed)
        first, last = self.hull(t)
        left = first * self.up - (t[0] * self.stride - self.before)
        right = t[-1] * self.stride - self.before + self.span - 1 - last * self.up
        return self.slide(node, windows[0], (left, right), self.dilation, fixed)


@dataclasses.dataclass(frozen=True)
class Resample(Sliding):
    """Keeps every `stride`th frame, or spreads frames `up` apart with `value` between them."""

    value: Same | None = None
    label = "resample"

    def fill(self) -> Any:
        return self.value.array if self.value else None

    def slide(
        self, node: Node, x: jax.Array, pads: tuple[int, int], dilation: int, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        axis = node.inputs[0].axis
        if self.value is None:
            return lax.slice_in_dim(x, 0, None, self.stride, axis)
        return lax.pad(
            x, self.value.array, [(*pads, self.up - 1) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        )


@dataclasses.dataclass(frozen=True)
class Pool(Sliding):
    """A `reduce_window`. `params` are the primitive's, with no padding or dilation along time."""

    primitive: Any = None
    params: Any = dataclasses.field(default=None, compare=False)
    geometry: Any = None
    identity: Any = None
    label = "pool"

    def fill(self) -> Any:
        return self.identity.array

    def slide(
        self, node: Node, x: jax.Array, pads: tuple[int, int], dilation: int, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        dilations = list(self.params["window_dilation"])
        dilations[node.inputs[0].axis] = dilation
        params = {**self.params, "window_dilation": tuple(dilations)}
        result = self.primitive.bind(*vary_alike([x, *fixed]), **params)
        return result[0] if self.primitive.multiple_results else result
