"""Multiplies by a sliding window that is never moved."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jpulse import _clock
from jpulse._ops import checks
from jpulse._types import array_type
from jpulse.pallas.primitive import Implementation, check_implementation
from jpulse.pallas.ring_gemm import RING_GEMM

_LONGEST_WINDOW = 2**30  # Keeps the sum of two positions inside an int32.


class RingGemmState(NamedTuple):
    """Attributes:
    buffer: the ring, `[..., slots * u, width]` whichever way it is multiplied.
    clock: steps taken, as the low and high words of a 64-bit count.
    """

    buffer: jax.Array
    clock: jax.Array


@dataclasses.dataclass(frozen=True)
class RingGemm:
    """`a @ window.mT`, where the window is the last `slots` slots, oldest first, and starts as zeros.

    | ring | slot | window | a | result |
    |---|---|---|---|---|
    | "rows" | `[..., u, K]` | `[..., slots * u, K]` | `[..., m, K]` | `[..., m, slots * u]` |
    | "contracted" | `[..., N, u]` | `[..., N, slots * u]` | `[..., m, slots * u]` | `[..., m, N]` |

    Leading axes broadcast. Sums are float32 or wider, and float32 products follow
    `jax.default_matmul_precision`.

    Attributes:
        slots: slots in the window, this step's included.
        ring: the axis of the window that time runs along.
        implementation: None for the faster one, or "xla", "pallas" or "interpret".

    >>> op = RingGemm(slots=3)
    >>> state = op.init(jnp.zeros((1, 1)))
    >>> for value in (1.0, 2.0):
    ...     state, y = op.step(state, jnp.full((1, 1), 10.0), jnp.full((1, 1), value))
    >>> y.tolist()
    [[0.0, 10.0, 20.0]]
    """

    slots: int
    ring: Literal["rows", "contracted"] = "rows"
    implementation: Implementation = None

    def __post_init__(self) -> None:
        checks.integer_fields(self, slots=1)
        checks.one_of("RingGemm", "ring", self.ring, ("rows", "contracted"))
        check_implementation(self.implementation)

    def init(self, slot: Any) -> RingGemmState:
        """The first state, for slots with the shape and dtype of `slot`."""
        return RingGemmState(self.buffer(slot), _clock.start())

    def step(self, state: RingGemmState, a: ArrayLike, slot: ArrayLike) -> tuple[RingGemmState, jax.Array]:
        """Puts `slot` in place of the oldest. Returns the next state and the product."""
        buffer, y = self.advance(state.buffer, state.clock, a, slot)
        # An empty product leaves the ring as it was.
        return RingGemmState(buffer, _clock.tick(state.clock, min(y.size, 1))), y

    def buffer(self, slot: Any) -> jax.Array:
        """The empty ring, for a caller that keeps one clock for many ops."""
        needed = self._buffer_type(checks.shape_of(slot))
        return jnp.zeros(needed.shape, needed.dtype)

    def advance(
        self, buffer: jax.Array, clock: jax.Array, a: ArrayLike, slot: ArrayLike
    ) -> tuple[jax.Array, jax.Array]:
        """`step` on a bare buffer. `clock` counts the steps before this one."""
        a, slot = jnp.asarray(a), jnp.asarray(slot)
        checks.fits(self, buffer, self._buffer_type(slot), slot)
        batch, order = self._batch(a, slot)
        shape = (*batch, a.shape[-2], buffer.shape[-2 if self.ring == "rows" else -1])
        if not math.prod(shape) or not buffer.size:
            return buffer, jnp.zeros(shape, jnp.result_type(a, slot))
        rows = self._rows(clock, a, slot)
        buffer, y = RING_GEMM(buffer, rows, implementation=self.implementation, **self._static())
        y = y.reshape([shape[axis] for axis in order])
        return buffer, y.transpose([order.index(axis) for axis in range(len(order))])

    def explain(self, a: Any, slot: Any) -> str:
        """What runs on the default device: "pallas", or "xla" and why."""
        a, slot = checks.shape_of(a), checks.shape_of(slot)
        ring = self._buffer_type(slot)
        rows = jax.eval_shape(lambda a, slot: self._rows(_clock.start(), a, slot), a, slot)
        return RING_GEMM.explain(ring, rows, implementation=self.implementation, **self._static())

    def _static(self) -> dict[str, Any]:
        return {"contracted": self.ring == "contracted", "precision": jax.config.jax_default_matmul_precision}

    def _rows(self, clock: jax.Array, a: jax.Array, slot: jax.Array) -> tuple[jax.Array, ...]:
        """The kernel's operands. Axes that the window is broadcast along join the rows of `a`."""
        batch, order = self._batch(a, slot)
        a = jnp.broadcast_to(a, (*batch, *a.shape[-2:])).transpose(order)
        channels = self._buffer_type(slot).shape[:-2]
        head = _clock.modulo(clock, self.slots)
        return head, a.reshape(*channels, -1, a.shape[-1]), slot.reshape(*channels, *slot.shape[-2:])

    def _batch(self, a: Any, slot: Any) -> tuple[tuple[int, ...], list[int]]:
        """The result's leading axes, and an order of all its axes that puts the window's own first."""
        contraction = slot.shape[-1] * (self.slots if self.ring == "contracted" else 1)
        if len(a.shape) < 2 or a.shape[-1] != contraction:
            raise ValueError(
                f"{self}: with the slot {array_type(slot)}, `a` must be [..., m, {contraction}], "
                f"not {array_type(a)}."
            )
        try:
            batch = jnp.broadcast_shapes(a.shape[:-2], slot.shape[:-2])
        except ValueError:
            raise ValueError(
                f"{self}: the leading axes of `a` {array_type(a)} and of the slot {array_type(slot)} "
                "do not broadcast."
            ) from None
        own = (1,) * (len(batch) + 2 - len(slot.shape)) + slot.shape[:-2] + (1, 1)
        return batch, sorted(range(len(own)), key=lambda axis: own[axis] == 1)

    def _buffer_type(self, slot: Any) -> jax.ShapeDtypeStruct:
        if len(slot.shape) < 2:
            form = "[..., u, K]" if self.ring == "rows" else "[..., N, u]"
            raise ValueError(f"{self}: a slot is {form}, not {array_type(slot)}.")
        frames, width = slot.shape[-2:] if self.ring == "rows" else slot.shape[:-3:-1]
        if self.slots * frames > _LONGEST_WINDOW:
            raise ValueError(f"{self}: a window has at most {_LONGEST_WINDOW} frames.")
        # Given an axis of size 1, XLA may pick a second layout for the ring and copy it into that.
        channels = [size for size in slot.shape[:-2] if size != 1]
        return jax.ShapeDtypeStruct((*channels, self.slots * frames, width), slot.dtype)
