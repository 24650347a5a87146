"""Emits windowed attention, and the products of a band: on rings for one pulse, and in tiles for several."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse import _clock, _tuning
from jpulse._convert.emit import rings
from jpulse._convert.emit.signals import Signals, lead, step
from jpulse._convert.graph.guard import guard, guard_where
from jpulse._convert.graph.nodes import Node
from jpulse._convert.graph.ops import Attention, BandProduct, GuardKeys
from jpulse._frames import counting, keep, padded
from jpulse._signal.attention import attend_in_tiles


def _at_precision(precision: str | None) -> Any:
    return jax.default_matmul_precision(precision) if precision else contextlib.nullcontext()


class KeysAndValues:
    """The ring of an `Attention` node."""

    def __init__(self, node: Node) -> None:
        self._node, self.op = node, node.timing.ring
        self._q, self._k, self._v, *self._terms = (wire.type.of(node.pulse) for wire in node.inputs)
        self.window = self.op.window(self._k, self._v)
        self.frames = max(-self.window.reach(0)[0], 1)

    def init(self) -> jax.Array:
        return self.op.buffer(self._k, self._v)

    def explain(self) -> str:
        return self.op.explain(
            self._q, self._k, self._v, **dict(zip(self._node.op.settings.terms, self._terms))
        )

    def to_named(self, ring: jax.Array, clock: jax.Array) -> dict[str, jax.Array]:
        """`[..., frames, kv_heads, dim]` each, oldest first."""
        entries = rings.read(ring, self._head(clock), self.frames, self.frames, 2)
        halves = (
            entries.swapaxes(0, 1) if ring.shape[1] == 2 else jnp.split(entries[:, 0], self._k.shape[-1:], -1)
        )
        apart = lambda x: x.reshape(*self._k.shape[:-3], self._k.shape[-2], *x.shape[1:]).swapaxes(-3, -2)
        return dict(zip(("keys", "values"), map(apart, halves)))

    def from_named(self, named: dict[str, jax.Array], clock: jax.Array) -> jax.Array:
        empty = self.init()
        return rings.filled(empty, self._head(clock), self._entries(empty, named["keys"], named["values"]), 2)

    def write(self, ring: jax.Array, clock: jax.Array, k: jax.Array, v: jax.Array, count: Any) -> jax.Array:
        return rings.write(ring, self._head(clock), self._entries(ring, k, v), count, 2)

    def _head(self, clock: jax.Array) -> jax.Array:
        return _clock.modulo(clock, self.window.slots, self.window.pulse)

    def _entries(self, ring: jax.Array, *halves: jax.Array) -> jax.Array:
        merged = [
            x.swapaxes(-3, -2).reshape(len(ring), 1, x.shape[-3], x.shape[-1]).astype(ring.dtype)
            for x in halves
        ]
        return lax.concatenate(merged, 1 if ring.shape[1] == 2 else 3)


@step.register
def _attention(op: Attention, node: Node, signals: Signals, ring: jax.Array) -> Any:
    at, rest, start = signals.at, iter(signals.windows(node)), node.timing.reads[1].start
    q, k, v, *terms = (next(rest) if wire.node.is_signal else signals.fixed(wire) for wire in node.inputs)
    first, stop = -at.index(start, 1, node.pulse)[0], -at.beyond(node, start, 1)[0]
    tables = dict(zip(op.settings.terms, terms))
    with _at_precision(op.precision):
        if at.is_single:
            ring, y = node.timing.ring.advance(ring, at.clock, q, k, v, first, stop, **tables)
            return ring, [y]
        store, count = KeysAndValues(node), at.pulses * node.pulse
        past = {} if at.is_first else store.to_named(ring, at.clock)
        y = _in_tiles(store, past, q, k, v, first, jnp.minimum(stop, count), tables)
        return store.write(ring, at.clock, k, v, count), [y]


def _in_tiles(
    store: KeysAndValues, past: Any, q: Any, k: Any, v: Any, first: Any, stop: Any, tables: Any
) -> Any:
    """Keys count if their offset from the first new one is in `[first, stop)`. The others may be NaN."""
    window, frames, axis, kept = store.window, q.shape[-3], q.ndim - 3, store.frames if past else 0
    counts = lambda offsets: (offsets >= first) & (offsets < stop)
    if past:
        k, v = (
            lax.concatenate([past[key].astype(x.dtype), x], axis) for key, x in (("keys", k), ("values", v))
        )
    k, v = (keep(counts(counting(-kept, kept + frames)), x, 0, axis) for x in (k, v))

    tile = min(-(-_tuning.ATTENTION_TILE // window.block) * window.block, frames)
    starts, queries = (
        tile * jnp.arange(-(-frames // tile), dtype=np.int32)[:, None],
        jnp.arange(tile, dtype=np.int32),
    )
    (oldest, _), (_, newest) = window.reach(0), window.reach(tile - 1)
    # A tile's run of keys is moved in to fit: clipping each index would pile their gradients on one frame.
    span = min(newest - oldest, kept + frames)
    offsets = (
        jnp.clip(starts + oldest, -kept, frames - span) - starts + jnp.arange(span, dtype=np.int32)[None]
    )
    low, high = window.reach(queries[None, :, None])
    seen = (offsets[:, None] >= low) & (offsets[:, None] < high) & counts(starts + offsets)[:, None]
    rows = jnp.broadcast_to(window.table_row(queries[None, :, None], offsets[:, None]), seen.shape)
    frames_of = starts + queries[None], starts + offsets + kept
    return attend_in_tiles(q, k, v, *frames_of, seen, rows, store.op.scale, **tables)


class BandKeys:
    """The ring of a `BandProduct` node, which holds its second input."""

    def __init__(self, node: Node) -> None:
        self._node, self.op = node, node.timing.ring
        self._types = [wire.type.of(wire.node.pulse) for wire in node.inputs]
        self.pulse, (_, self._batch, *_) = node.inputs[1].node.pulse, self._types[1].shape
        self.frames = (self.op.slots - 1) * self.pulse

    def starts(self, queries: int) -> np.ndarray:
        """Where the keys of each of a chunk's first queries begin, counted from the oldest that is kept."""
        timing = self._node.timing
        return self._node.op.band.start(np.arange(queries) - timing.delay) - (
            timing.reads[1].start - self.frames
        )

    def operands(self, rows: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One pulse of the node's inputs as the ring takes them."""
        if self.op.ring == "rows":
            return tuple(x.swapaxes(0, 1).reshape(self._batch, -1, x.shape[-1]) for x in (rows, keys))  # type: ignore[return-value]
        spread = self.spread(rows[None], self.frames + self.pulse)[0]
        return spread.swapaxes(0, 1).reshape(self._batch, -1, spread.shape[-1]), keys.transpose(1, 2, 0)

    def spread(self, weights: jax.Array, keys: int) -> jax.Array:
        """`[tiles, queries, batch, m, width]` over all of a tile's keys, with zero outside the band."""
        width = weights.shape[-1]
        places = (np.arange(keys) - self.starts(weights.shape[1])[:, None]).astype(np.int32)[
            None, :, None, None
        ]
        taken = jnp.take_along_axis(weights, places.clip(0, width - 1), 4, mode="clip")
        return jnp.where((places >= 0) & (places < width), taken, 0)

    def narrowed(self, scores: jax.Array) -> jax.Array:
        """The reverse, for `[tiles, queries, batch, m, n, keys]`."""
        places = (self.starts(scores.shape[1])[:, None] + np.arange(self._node.op.band.width)).astype(
            np.int32
        )
        return jnp.take_along_axis(scores, places[None, :, None, None, None], 5, mode="clip")

    def init(self) -> jax.Array:
        return self.op.buffer(jax.eval_shape(self.operands, *self._types)[1])

    def explain(self) -> str:
        return self.op.explain(*jax.eval_shape(self.operands, *self._types))

    def to_named(self, ring: jax.Array, clock: jax.Array) -> dict[str, jax.Array]:
        """The keys that later steps can reach, oldest first."""
        kept = rings.read(
            self._by_slot(ring), _clock.modulo(clock, self.op.slots), self.op.slots - 1, self.op.slots - 1, 1
        )
        return {"keys": kept.reshape(self._batch, self.frames, *self._types[1].shape[2:]).swapaxes(0, 1)}

    def from_named(self, named: dict[str, jax.Array], clock: jax.Array) -> jax.Array:
        return self.write(self.init(), clock, named["keys"], self.op.slots - 1, back=self.op.slots - 1)

    def write(
        self, ring: jax.Array, clock: jax.Array, keys: jax.Array, pulses: Any, back: int = 0
    ) -> jax.Array:
        slots = self._by_slot(ring)
        entries = keys.swapaxes(0, 1).reshape(self._batch, len(keys) // self.pulse, slots.shape[2])
        return rings.write(slots, _clock.modulo(clock, self.op.slots) - back, entries, pulses, 1).reshape(
            ring.shape
        )

    def _by_slot(self, ring: jax.Array) -> jax.Array:
        return ring.reshape(self._batch, self.op.slots, -1)


@step.register
def _band_product(op: BandProduct, node: Node, signals: Signals, ring: jax.Array) -> Any:
    at, store, (rows, keys) = signals.at, BandKeys(node), signals.windows(node)
    rows = guard(rows, at.valid(node), 0)
    (frames, batch, m, _), n = rows.shape, keys.shape[2]
    with _at_precision(op.precision):
        if not at.is_single:
            all_keys = lax.concatenate([store.to_named(ring, at.clock)["keys"], keys], 0)
            return store.write(ring, at.clock, keys, at.pulses), [_band_in_tiles(node, store, rows, all_keys)]
        ring, y = store.op.advance(ring, at.clock, *store.operands(rows, keys))
    if op.ring == "contracted":
        return ring, [y.reshape(batch, frames, m, n).swapaxes(0, 1)]
    return ring, [store.narrowed(y.reshape(batch, frames, m, -1, n).transpose(1, 0, 2, 4, 3)[None])[0]]


def _band_in_tiles(node: Node, store: BandKeys, rows: jax.Array, keys: jax.Array) -> jax.Array:
    pulses = min(-(-_tuning.ATTENTION_TILE // node.pulse), len(rows) // node.pulse)  # In a tile.
    tile, span = pulses * node.pulse, store.frames + pulses * store.pulse
    tiles = -(-len(rows) // tile)
    tiled = padded(rows, 0, 0, tiles * tile - len(rows)).reshape(tiles, tile, *rows.shape[1:])
    places = (
        jnp.arange(tiles, dtype=np.int32)[:, None] * (pulses * store.pulse)
        + jnp.arange(span, dtype=np.int32)[None]
    )
    keys = jnp.take(keys, places, 0, mode="clip")
    wide = np.float32 if rows.dtype in (jnp.bfloat16, jnp.float16) else rows.dtype
    if node.op.ring == "rows":
        y = store.narrowed(jnp.einsum("tqbmd,tkbnd->tqbmnk", tiled, keys, preferred_element_type=wide))
    else:
        y = jnp.einsum("tqbmk,tkbn->tqbmn", store.spread(tiled, span), keys, preferred_element_type=wide)
    return lax.collapse(y, 0, 2)[: len(rows)].astype(rows.dtype)


@step.register
def _guard_keys(op: GuardKeys, node: Node, signals: Signals, state: Any) -> Any:
    (x,), keys, at = signals.windows(node), node.inputs[1].node, signals.at
    along = lambda axis: lax.broadcasted_iota(np.int32, x.shape, axis)
    offsets = op.band.start(along(node.wires[0].axis) - node.timing.delay) + along(op.axis)
    return state, [
        guard_where(x, (offsets >= -at.index(0, 1, keys.pulse)[0]) & (offsets < -at.beyond(keys, 0, 1)[0]))
    ]


@lead.register
def _guard_keys_lead(op: GuardKeys, node: Node, signals: Signals, frames: int) -> Any:
    x = signals.early(node.inputs[0], 0, frames)
    along = lambda axis: lax.broadcasted_iota(np.int32, x.shape, axis)
    return [guard_where(x, op.band.start(along(node.wires[0].axis)) + along(op.axis) >= 0)]
