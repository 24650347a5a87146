"""Windowed attention over a whole signal, in memory linear in time."""

import dataclasses
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jpulse import _marks, _tuning
from jpulse._types import at_least_float32


def relative_positions(left: int, right: int = 0, block: int = 1) -> np.ndarray:
    """The distance `i - j` from key to query that each row of `attention`'s tables stands for.

    >>> relative_positions(left=2, right=1).tolist()
    [-1, 0, 1, 2]
    """
    left, right, block = _window(left, right, block)
    return np.arange(1 - (right + 1) * block, (left + 1) * block)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    left: int,
    right: int = 0,
    block: int = 1,
    scale: float | None = None,
    bias: ArrayLike | None = None,
    position_queries: ArrayLike | None = None,
    position_keys: ArrayLike | None = None,
) -> jax.Array:
    """Attention in which frame `i` sees frame `j` when `-right <= i // block - j // block <= left`.

    With `r` the row at which `relative_positions(left, right, block)` holds `i - j`, the score is
    `scale * (q[i] . k[j] + position_queries[i] . position_keys[r]) + bias[head, r]`.
    Sums are in float32 or wider. A frame that sees nothing gives zeros.

    Args:
        q: `[..., time, heads, dim]`.
        k: `[..., time, kv_heads, dim]`. Each serves `heads // kv_heads` adjacent query heads.
        v: `[..., time, kv_heads, value_dim]`.
        left: blocks seen before a frame's own.
        right: blocks seen after it. -1 hides its own block, -2 the one before too, and so on.
        block: frames in a block.
        scale: `dim ** -0.5` by default.
        bias: `[heads, rows]`.
        position_queries: shaped like `q`, and `q` itself by default.
        position_keys: `[rows, heads, dim]`, for the Transformer-XL term.

    Returns:
        `[..., time, heads, value_dim]`.

    >>> v = jnp.arange(4.0).reshape(4, 1, 1)
    >>> attention(0 * v, 0 * v, v, left=1).ravel().tolist()
    [0.0, 0.5, 1.5, 2.5]
    """
    left, right, block = _window(left, right, block)
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    bias, position_queries, position_keys = (
        None if x is None else jnp.asarray(x) for x in (bias, position_queries, position_keys)
    )
    _check_operands(q, k, v)
    _check_tables(q, (left + right + 2) * block - 1, bias, position_queries, position_keys)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if isinstance(scale, jax.core.Tracer):
        q = (q * scale).astype(q.dtype)
        if position_queries is not None:
            position_queries = (position_queries * scale).astype(position_queries.dtype)
        scale = 1.0
    terms = {"bias": bias, "position_queries": position_queries, "position_keys": position_keys}
    given = {name: x for name, x in terms.items() if x is not None}
    return _marks.call(Attend(left, right, block, float(scale), tuple(given)), q, k, v, *given.values())


@dataclasses.dataclass(frozen=True)
class Attend(_marks.Marked):
    """`attention` on checked arguments: q, k, v, then the optional ones named in `terms`."""

    left: int
    right: int
    block: int
    scale: float
    terms: tuple[str, ...] = ()

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        q, k, v, *terms = arrays
        return _attend(q, k, v, self.left, self.right, self.block, self.scale, **dict(zip(self.terms, terms)))

    def is_batch_axis(self, axis: int, rank: int) -> bool:
        return axis < rank - 3

    def takes_batch_axes(self, operands: int) -> Sequence[bool]:
        return (True, True, True, *(name == "position_queries" for name in self.terms))


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    left: int,
    right: int,
    block: int,
    scale: float,
    bias: jax.Array | None = None,
    position_queries: jax.Array | None = None,
    position_keys: jax.Array | None = None,
) -> jax.Array:
    """Scores each tile of queries against the one run of keys that holds all that they see."""
    *batch, time, heads, _ = q.shape
    if time == 0:
        return jnp.zeros((*batch, 0, heads, v.shape[-1]), jnp.result_type(q, k, v))

    tile = min(-(-_tuning.ATTENTION_TILE // block) * block, time)
    tiles, blocks = -(-time // tile), -(-time // block)
    row_of_zero = (right + 1) * block - 1
    left, right = min(left, blocks), max(min(right, blocks), -blocks)
    span = min(-(-tile // block) * block + (left + right) * block, time)
    starts = jnp.arange(tiles)[:, None] * tile
    queries = starts + jnp.arange(tile)[None]
    keys = jnp.clip(starts - left * block, 0, time - span) + jnp.arange(span)[None]
    i, j = queries[:, :, None], keys[:, None, :]
    seen = (-right <= i // block - j // block) & (i // block - j // block <= left)
    return attend_in_tiles(
        q, k, v, queries, keys, seen, i - j + row_of_zero, scale, bias, position_queries, position_keys
    )


def attend_in_tiles(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    seen: jax.Array,
    rows: jax.Array,
    scale: float,
    bias: jax.Array | None = None,
    position_queries: jax.Array | None = None,
    position_keys: jax.Array | None = None,
) -> jax.Array:
    """Attention of the frames `queries[tiles, tile]`, which count up from 0, to `keys[tiles, span]`.

    `seen` says which of those pairs count, and `rows` which row of the tables each has.
    """
    (*batch, time, heads, _), (tiles, tile) = q.shape, queries.shape
    kv_heads, dtype = k.shape[-2], jnp.result_type(q, k, v)
    wide = at_least_float32(dtype)

    def tiled(x: jax.Array, frames: jax.Array) -> jax.Array:
        return jnp.take(x, frames, axis=-3, mode="clip")

    # Scores are [..., kv_heads, group, tiles, tile, span].
    groups = (kv_heads, heads // kv_heads)
    grouped = tiled(q, queries).reshape(*batch, tiles, tile, *groups, q.shape[-1])
    scores = jnp.einsum("...nthgd,...nshd->...hgnts", grouped, tiled(k, keys), preferred_element_type=wide)
    if position_keys is not None:
        asking = tiled(q if position_queries is None else position_queries, queries)
        by_row = jnp.einsum("...nthd,rhd->...hntr", asking, position_keys, preferred_element_type=wide)
        picks = jnp.expand_dims(rows, range(len(batch) + 1))
        scores += jnp.take_along_axis(by_row, picks, axis=-1, mode="clip").reshape(scores.shape)
    scores *= scale
    if bias is not None:
        by_pair = jnp.take(bias.astype(wide), rows, axis=1, mode="clip")
        scores += jnp.broadcast_to(by_pair.reshape(*groups, *seen.shape), scores.shape)

    # A finite floor, not -inf, keeps values and gradients finite for a query that sees nothing.
    seen = jnp.broadcast_to(seen, scores.shape)
    weights = jnp.where(seen, jax.nn.softmax(jnp.where(seen, scores, jnp.finfo(wide).min)), 0)
    y = jnp.einsum(
        "...hgnts,...nshd->...nthgd", weights.astype(dtype), tiled(v, keys), preferred_element_type=wide
    )
    return y.reshape(*batch, tiles * tile, heads, v.shape[-1])[..., :time, :, :].astype(dtype)


def _window(left: int, right: int, block: int) -> tuple[int, int, int]:
    left, right, block = operator.index(left), operator.index(right), operator.index(block)
    if block < 1:
        raise ValueError(f"attention: block must be at least 1, not {block}.")
    if left < 0:
        raise ValueError(f"attention: left counts blocks of the past, so it cannot be {left}.")
    if left + right < 0:
        raise ValueError(f"attention: with left={left} and right={right}, no frame sees any other.")
    return left, right, block


def _check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 3:
        raise ValueError(f"attention takes [..., time, heads, dim], but {shapes}.")
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        raise ValueError(f"attention: the batch and time axes must agree, but {shapes}.")
    if q.shape[-1] != k.shape[-1] or q.shape[-1] == 0:
        raise ValueError(f"attention: q and k need one dim of at least 1, but {shapes}.")
    if k.shape[-2] != v.shape[-2] or k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"attention: k and v need one number of heads that divides q's, but {shapes}.")
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (q, k, v)):
        raise TypeError(f"attention takes real floats, not {q.dtype}, {k.dtype} and {v.dtype}.")


def _check_tables(
    q: jax.Array,
    rows: int,
    bias: jax.Array | None,
    position_queries: jax.Array | None,
    position_keys: jax.Array | None,
) -> None:
    heads, dim = q.shape[-2:]
    if position_queries is not None and position_keys is None:
        raise ValueError("attention: position_queries needs position_keys.")
    per_row = "with a row for each of jpulse.relative_positions(left, right, block)"
    for name, x, shape, why in (
        ("bias", bias, (heads, rows), f"[heads, rows] {per_row}"),
        ("position_keys", position_keys, (rows, heads, dim), f"[rows, heads, dim] {per_row}"),
        ("position_queries", position_queries, q.shape, "like q"),
    ):
        if x is not None and x.shape != shape:
            raise ValueError(f"attention: {name} is {x.shape} but must be {shape}, {why}.")
