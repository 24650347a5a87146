"""Ring attention in plain JAX.

The ring and the new frames are attended to apart, and their softmaxes are merged, so nothing is concatenated.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jpulse._types import at_least_float32
from jpulse.pallas.attention.operands import Rows, Tables, Window

# A CPU copies each operand of a product, so it takes the ring in pieces that stay in its cache.
_PIECE_BYTES = 2**18
_FEWEST_PIECES = 8  # Of a lane. Under a vmap, all lanes hold a piece at once.
_SHORTEST_PIECE = 32


class _Queries(NamedTuple):
    """One seat's queries for one key head, as `[pulse, group, ...]`."""

    q: jax.Array
    table: jax.Array | None  # What each row of the tables adds to a query's score.
    oldest: jax.Array
    first: jax.Array
    stop: jax.Array


class _Softmax(NamedTuple):
    """A softmax over some of the keys, not yet normalised."""

    top: jax.Array
    total: jax.Array
    weighted: jax.Array


def twin(
    ring: jax.Array,
    lanes: jax.Array,
    rows: tuple[jax.Array, ...],
    shared: tuple[jax.Array, ...],
    *,
    window: Window,
    scale: float,
    precision: str | None,
) -> tuple[jax.Array, jax.Array]:
    """Attends to each seat's ring and new frames, then writes the new frames."""
    seat = Rows(*rows)
    seat = seat._replace(stop=jnp.where(lanes < 0, seat.first, seat.stop))
    new = jnp.concatenate([seat.k, seat.v], axis=-1).astype(ring.dtype)
    new = jnp.moveaxis(new.reshape(*new.shape[:-1], ring.shape[2], -1), 1, 3)
    with jax.default_matmul_precision(precision):
        queries = _queries(seat, Tables.of(shared), ring, window, scale)
        offsets = jnp.arange(window.pulse, dtype=jnp.int32)
        recent = jax.vmap(jax.vmap(lambda x, frames: _attend(window, scale, x, frames, offsets)))(
            queries, new
        )
        past = _read_ring(window, scale, precision, ring, jnp.maximum(lanes, 0), queries)
    merged = _merge(jax.tree.map(lambda *parts: jnp.stack(parts), past, recent))
    y = merged.weighted / jnp.where(merged.total == 0, 1, merged.total)
    y = y.swapaxes(1, 2).reshape(*seat.q.shape[:-1], seat.v.shape[-1])

    # The write must wait for the reads, or XLA keeps a copy of the ring for them.
    ring, y = lax.optimization_barrier((ring, y))
    return _write(ring, lanes, seat.oldest, new), y.astype(jnp.result_type(seat.q, ring))


def _write(ring: jax.Array, lanes: jax.Array, oldest: jax.Array, new: jax.Array) -> jax.Array:
    # Under a vmap, one lane of one head has two axes of length 1, and XLA copies the ring to drop just one.
    spare = (1,) if ring.shape[:2] == (1, 1) else ()
    target, new = ring.squeeze(spare), new.squeeze(spare)
    axes = lax.ScatterDimensionNumbers(tuple(range(1, new.ndim)), (0,), (0, new.ndim - 2))
    at = jnp.stack([jnp.where(lanes < 0, len(ring), lanes), oldest], axis=-1)
    return lax.scatter(target, at, new, axes, unique_indices=True, mode="drop").reshape(ring.shape)


def _queries(seat: Rows, tables: Tables, ring: jax.Array, window: Window, scale: float) -> _Queries:
    """The queries of every seat and key head."""
    seats, kv_heads = len(seat.q), ring.shape[1]
    wide = at_least_float32(seat.q.dtype, ring.dtype)
    start, stop = window.reach(jnp.arange(window.pulse, dtype=jnp.int32)[None])
    sees_any = jnp.maximum(start, seat.first[:, None]) < jnp.minimum(stop, seat.stop[:, None])
    cleaned = lambda x: jnp.where(sees_any[:, :, None, None], x, 0)
    grouped = lambda x: x.reshape(seats, window.pulse, kv_heads, -1, x.shape[-1]).swapaxes(1, 2)
    terms = []
    if tables.bias is not None:
        terms.append(jnp.broadcast_to(tables.bias.astype(wide), (seats, window.pulse, *tables.bias.shape)))
    if tables.position_keys is not None:
        asking = cleaned(seat.q if seat.position_queries is None else seat.position_queries)
        by_row = jnp.einsum("sthd,rhd->sthr", asking, tables.position_keys, preferred_element_type=wide)
        terms.append(scale * by_row)
    table = grouped(functools.reduce(jnp.add, terms)) if terms else None
    scalars = (jnp.broadcast_to(x[:, None], (seats, kv_heads)) for x in (seat.oldest, seat.first, seat.stop))
    return _Queries(grouped(cleaned(seat.q)), table, *scalars)


def _attend(
    window: Window, scale: float, queries: _Queries, frames: jax.Array, offsets: jax.Array
) -> _Softmax:
    """One head's softmax over `frames`, which are laid out as in the ring."""
    dim, dtype = queries.q.shape[-1], jnp.result_type(queries.q, frames)
    wide = at_least_float32(dtype)
    counts = window.counts(offsets, queries.first, queries.stop)
    halves = frames if len(frames) == 2 else jnp.split(frames[0], [dim], axis=-1)
    keys, values = (jnp.where(counts[:, None], x, 0) for x in halves)
    scores = scale * jnp.einsum("tgd,sd->tgs", queries.q, keys, preferred_element_type=wide)
    query, offsets = jnp.arange(window.pulse, dtype=jnp.int32)[:, None, None], offsets[None, None]
    if queries.table is not None:
        scores += jnp.take_along_axis(queries.table, window.table_row(query, offsets), axis=-1, mode="clip")
    start, stop = window.reach(query)
    scores = jnp.where(counts[None, None] & (start <= offsets) & (offsets < stop), scores, -jnp.inf)
    top = lax.stop_gradient(scores).max(axis=-1, keepdims=True, initial=jnp.finfo(wide).min)
    weights = jnp.exp(scores - top)
    weighted = jnp.einsum("tgs,sd->tgd", weights.astype(dtype), values, preferred_element_type=wide)
    return _Softmax(top, weights.sum(axis=-1, keepdims=True), weighted)


def _merge(parts: _Softmax) -> _Softmax:
    """Joins softmaxes along their first axis."""
    top = parts.top.max(axis=0, keepdims=True)
    share = jnp.exp(parts.top - top)
    return _Softmax(top[0], (share * parts.total).sum(axis=0), (share * parts.weighted).sum(axis=0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _read_ring(window: Window, scale: float, precision: str | None, *operands: Any) -> _Softmax:
    """The softmax of every seat and head over its history."""
    bound = lambda read: functools.partial(read, window, scale)
    return lax.platform_dependent(*operands, cpu=bound(_read_in_pieces), default=bound(_read_at_once))


@_read_ring.defjvp
def _read_ring_jvp(window: Window, scale: float, precision: str | None, primals: Any, tangents: Any) -> Any:
    # Transposed, the loop over pieces would add up one whole ring for each piece.
    with jax.default_matmul_precision(precision):
        return jax.jvp(functools.partial(_read_at_once, window, scale), primals, tangents)


def _read_at_once(
    window: Window, scale: float, ring: jax.Array, lanes: jax.Array, queries: _Queries
) -> _Softmax:
    def head(queries: _Queries, frames: jax.Array) -> _Softmax:
        offsets = window.offset(jnp.arange(window.slots, dtype=jnp.int32), queries.oldest)
        return _attend(window, scale, queries, frames, offsets)

    return jax.vmap(jax.vmap(head))(queries, ring if len(ring) == len(lanes) == 1 else ring[lanes])


def _read_in_pieces(
    window: Window, scale: float, ring: jax.Array, lanes: jax.Array, queries: _Queries
) -> _Softmax:
    *_, halves, _, width = ring.shape
    pieces = max(-(-window.slots * halves * width * 4 // _PIECE_BYTES), _FEWEST_PIECES // ring.shape[1])
    pieces = min(pieces, -(-window.slots // _SHORTEST_PIECE))
    length = -(-window.slots // pieces)
    grid = (len(lanes), ring.shape[1], pieces)

    def piece(index: jax.Array) -> _Softmax:
        seat, head, number = jnp.unravel_index(index, grid)
        mine = jax.tree.map(lambda x: x[seat, head], queries)
        start = jnp.minimum(number * length, window.slots - length)
        corner = (lanes[seat], head, jnp.int32(0), start, jnp.int32(0))
        frames = lax.dynamic_slice(ring, corner, (1, 1, halves, length, width))
        slots = start + jnp.arange(length, dtype=jnp.int32)
        # The last piece overlaps the one before it. No query sees an offset past the pulse.
        offsets = jnp.where(slots >= number * length, window.offset(slots, mine.oldest), window.pulse)
        return _attend(window, scale, mine, frames[0, 0], offsets)

    parts = lax.map(piece, jnp.arange(grid[0] * grid[1] * grid[2], dtype=jnp.int32))
    return _merge(jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*grid, *x.shape[1:]), 2, 0), parts))
