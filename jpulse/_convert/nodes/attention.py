"""Windowed attention, and the products of a band, on per-lane rings."""

import contextlib
import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._convert.graph import Node, Op, Read, Schedule
from jpulse._convert.nodes.guard import guard
from jpulse._ops.ring_attention import RingAttention
from jpulse._ops.ring_gemm import RingGemm
from jpulse._signal.attention import Attend

if TYPE_CHECKING:
    from jpulse._convert.execution import Step
    from jpulse._convert.plan import Plan


def _at_precision(precision: str | None) -> Any:
    return jax.default_matmul_precision(precision) if precision else contextlib.nullcontext()


@dataclasses.dataclass(frozen=True)
class Attention(Op):
    """Its inputs are those of `settings`. `precision` overrides the default for matrix products."""

    settings: Attend
    precision: str | None = None
    label = "attention"

    def grain(self) -> int:
        return self.settings.block

    def _timing(self, node: Node, plan: "Plan") -> tuple[int, int, RingAttention]:
        """The delay of the queries, that of the keys, and the ring."""
        (q, k, v, *terms), settings = node.inputs, self.settings
        block, looks_ahead = settings.block, (settings.right + 1) * settings.block > 1
        keys = max(map(plan.final if looks_ahead else plan.settled, (k, v)))
        # The last query of a step may lie no later than the last block whose keys have all come.
        earliest = (-(-keys // block) + settings.right) * block
        asking = [q, *(wire for wire in terms if wire.node.is_signal)]
        queries = max(keys, earliest, plan.ready(node) * plan.pulse(node), *map(plan.settled, asking))
        ring = RingAttention(
            settings.left,
            settings.right,
            block,
            settings.scale,
            queries - keys,
            -keys % block,
            plan.implementation,
        )
        return queries, keys, ring

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        (queries, keys, ring), pulse = self._timing(node, plan), plan.pulse(node)
        held = (self.settings.left + 1) * self.settings.block - 1 + queries - keys
        timings = [(queries, 0), (keys, held), (keys, held), (queries, 0)]
        q, k, v, *terms = (wire.type.of(pulse) for wire in node.inputs)
        return Schedule(
            queries,
            [Read(wire, -delay, pulse, held=held) for wire, (delay, held) in zip(node.signals, timings)],
            init=lambda: ring.buffer(k, v),
            explain=lambda: ring.explain(q, k, v, **dict(zip(self.settings.terms, terms))),
        )

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        (_, keys, ring), rest = self._timing(node, step.plan), iter(windows)
        q, k, v, *terms = (next(rest) if wire.node.is_signal else step.fixed(wire) for wire in node.inputs)
        first = -step.index(-keys, 1, step.plan.pulse(node))[0]
        stop = -step.beyond(node, -keys, 1)[0]
        named = dict(zip(self.settings.terms, terms))
        with _at_precision(self.precision):
            state, y = ring.advance(state, step.clock, q, k, v, first, stop, **named)
        return state, [y]


@dataclasses.dataclass(frozen=True)
class Band:
    """Query `i` meets the `width` keys from `i // queries * keys + offset` on."""

    queries: int
    keys: int
    offset: int
    width: int

    def start(self, i: Any) -> Any:
        return i // self.queries * self.keys + self.offset


@dataclasses.dataclass(frozen=True)
class BandProduct(Op):
    """A product over a band, with the second input in a `RingGemm`.

    | ring | first input | second | result |
    |---|---|---|---|
    | "rows" | `[time, batch, m, k]` | `[time, batch, n, k]` | `[time, batch, m, n, width]` |
    | "contracted" | `[time, batch, m, width]` | `[time, batch, n]` | `[time, batch, m, n]` |
    """

    band: Band
    ring: Any
    precision: str | None
    label = "windowed product"

    def grain(self) -> int:
        return self.band.queries

    def rates(self) -> tuple[Fraction, Fraction]:
        """Of each input, for each frame of the result."""
        return Fraction(1), Fraction(self.band.keys, self.band.queries)

    def _timing(self, node: Node, plan: "Plan") -> tuple[int, int, RingGemm]:
        """The delay of the queries, that of the keys, and the ring."""
        (rows, keys), band, pulse = node.inputs, self.band, plan.pulse(node)
        key_delay, key_pulse = plan.final(keys), plan.pulse(keys.node)
        last_block = (-key_delay - band.offset - band.width) // band.keys
        delay = max(plan.settled(rows), -(last_block + 1) * band.queries)
        key_delay = max(key_delay, key_pulse - band.start(pulse - 1 - delay) - band.width)
        slots = -(-(key_pulse - key_delay - band.start(-delay)) // key_pulse)
        return delay, key_delay, RingGemm(slots, self.ring, plan.implementation)

    def _operands(
        self, node: Node, plan: "Plan", rows: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        batch = rows.shape[1]
        if self.ring == "rows":
            return tuple(x.swapaxes(0, 1).reshape(batch, -1, x.shape[-1]) for x in (rows, keys))  # type: ignore[return-value]
        window = self._timing(node, plan)[2].slots * len(keys)
        places = np.arange(window) - self._starts(node, plan)[:, None]
        inside = ((places >= 0) & (places < self.band.width))[:, None, None]
        spread = jnp.take_along_axis(rows, places[:, None, None].clip(0, self.band.width - 1), 3, mode="clip")
        return jnp.where(inside, spread, 0).swapaxes(0, 1).reshape(batch, -1, window), keys.transpose(1, 2, 0)

    def _starts(self, node: Node, plan: "Plan") -> np.ndarray:
        """Where each query's keys begin in the ring's window."""
        delay, key_delay, ring = self._timing(node, plan)
        oldest = -key_delay - (ring.slots - 1) * plan.pulse(node.inputs[1].node)
        return self.band.start(np.arange(plan.pulse(node)) - delay) - oldest

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        (rows, keys), (delay, key_delay, ring) = node.inputs, self._timing(node, plan)
        pulse = plan.pulse(keys.node)
        reads = [
            Read(rows, -delay, plan.pulse(node)),
            Read(keys, -key_delay, pulse, 0, (ring.slots - 1) * pulse),
        ]
        types = (read.wire.type.of(read.frames) for read in reads)
        a, slot = jax.eval_shape(lambda *xs: self._operands(node, plan, *xs), *types)
        return Schedule(delay, reads, init=lambda: ring.buffer(slot), explain=lambda: ring.explain(a, slot))

    def step(self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any) -> Any:
        (rows, keys), plan = windows, step.plan
        (frames, batch, m, _), n = rows.shape, keys.shape[2]
        operands = self._operands(node, plan, guard(rows, step.valid(node), 0), keys)
        with _at_precision(self.precision):
            state, y = self._timing(node, plan)[2].advance(state, step.clock, *operands)
        if self.ring == "contracted":
            return state, [y.reshape(batch, frames, m, n).swapaxes(0, 1)]
        scores = y.reshape(batch, frames, m, -1, n).transpose(1, 0, 2, 4, 3)
        places = self._starts(node, plan)[:, None] + np.arange(self.band.width)
        return state, [jnp.take_along_axis(scores, places[:, None, None, None], 4, mode="clip")]
