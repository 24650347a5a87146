"""Windows that are given by a table of indices: framing, gathers and scatters along time."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.graph import Node, Same
from jpulse._convert.nodes.windows import Window
from jpulse._varying import vary_alike

if TYPE_CHECKING:
    from jpulse._convert.plan import Plan


@dataclasses.dataclass(frozen=True)
class Indexed(Window):
    """A window given by a table: row `t` reaches the frames `rows[t % period] + t // period * advance`."""

    rows: Same
    advance: int
    extent: int

    @property
    def period(self) -> int:
        return len(self.rows.array)

    def frames(self, t: np.ndarray) -> np.ndarray:
        """`[len(t), entries]`."""
        return self.rows.array[t % self.period] + (t // self.period * self.advance)[:, None]

    def reach(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and last frame that each of the rows `t` reaches."""
        shift, rows = t // self.period * self.advance, self.rows.array
        return rows.min(1)[t % self.period] + shift, rows.max(1)[t % self.period] + shift + self.extent - 1


@dataclasses.dataclass(frozen=True)
class Frames(Indexed):
    """Output `t` lists the frames that its row reaches: `[time, frame] -> [time, entries, frame]`."""

    outside: Any = 0
    label = "frames"

    def rate(self) -> Fraction:
        return Fraction(self.period, self.advance)

    def grain(self) -> int:
        return self.period

    def fill(self) -> Any:
        return self.outside

    def likely_offset(self) -> int:
        return -int(self.rows.array.max()) - self.extent

    def support(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.reach(t)

    def compute(
        self, node: Node, x: jax.Array, first: int, t: range, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        return jnp.take(x, self.frames(np.array(t)) - first, 0, mode="clip")


@dataclasses.dataclass(frozen=True)
class Rebound:
    """A gather or scatter whose indices along time are made anew for each window.

    Attributes:
        primitive: it, and `params` its parameters.
        indices: those of one frame, with a time axis of size 1 at `axis`.
        component: which entry of an index is time.
    """

    primitive: Any
    params: Any = dataclasses.field(compare=False)
    numbers: Any
    indices: Same
    axis: int
    component: int

    def __call__(self, operand: jax.Array, frames: np.ndarray, *updates: jax.Array) -> jax.Array:
        indices = np.repeat(np.moveaxis(self.indices.array, self.axis, 0), len(frames), 0)
        indices[..., self.component] = frames.reshape(indices.shape[:-1])
        operands = vary_alike([operand, jnp.asarray(np.moveaxis(indices, 0, self.axis)), *updates])
        return self.primitive.bind(*operands, **{**self.params, "indices_are_sorted": False})


@dataclasses.dataclass(frozen=True)
class Gather(Frames):
    """A gather along time."""

    gather: Rebound | None = None

    def compute(
        self, node: Node, x: jax.Array, first: int, t: range, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        assert self.gather
        return self.gather(x, self.frames(np.array(t)) - first)


@dataclasses.dataclass(frozen=True)
class Scatter(Indexed):
    """A scatter along time into `identity`, such as an overlap-add. Input `t` lands where its row reaches."""

    scatter: Rebound
    identity: Same
    label = "overlap-add"

    def rate(self) -> Fraction:
        return Fraction(self.advance, self.period)

    def grain(self) -> int:
        return self.advance

    def fill(self) -> Any:
        return self.identity.array

    def support(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        phase = np.arange(self.period)
        low, high = self.reach(phase)
        first = -((high - t[:, None]) // self.advance) * self.period + phase
        last = (t[:, None] - low) // self.advance * self.period + phase
        return first.min(1), last.max(1)

    def reaches_end(self, node: Node, plan: "Plan") -> bool:
        return True

    def compute(
        self, node: Node, x: jax.Array, first: int, t: range, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        (kind,), rows = node.types, np.arange(first, first + x.shape[node.inputs[0].axis])
        low, high = self.reach(rows)
        start, stop = min(int(low.min()), t.start), max(int(high.max()) + 1, t.stop)
        canvas = jnp.full(kind.of(stop - start).shape, self.identity.array, kind.dtype)
        canvas = self.scatter(canvas, self.frames(rows) - start, x)
        return lax.slice_in_dim(canvas, t.start - start, t.stop - start, axis=kind.axis or 0)
