"""Streams with known answers: a float64 reference, and one check for every implementation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from jpulse import _clock

TOLERANCES = {"float32": 3e-6, "float16": 3e-3, "bfloat16": 2e-2}


@dataclasses.dataclass(frozen=True)
class Case:
    pulse: int
    left: int
    right: int = 0
    block: int = 1
    lag: int = 0
    phase: int = 0
    heads: int = 2
    kv_heads: int = 2
    dim: int = 64
    value_dim: int | None = None
    dtype: str = "bfloat16"
    bias: bool = False
    positions: str | None = None  # "keys", or "both" for position queries too.
    precision: str | None = "highest"

    def __str__(self):
        changed = [f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return "-".join(f"{f.name}={getattr(self, f.name)}" for f in changed)

    @property
    def history(self):
        return max(self.phase - ((self.phase - self.lag) // self.block - self.left) * self.block, 0)

    @property
    def tolerance(self):
        return 1e-3 if self.dtype == "float32" and self.precision is None else TOLERANCES[self.dtype]

    def op(self, implementation):
        window = self.left, self.right, self.block
        return jpulse.RingAttention(*window, lag=self.lag, phase=self.phase, implementation=implementation)

    def draw(self, rng, *shape):
        return rng.standard_normal(shape).astype(jnp.dtype(self.dtype))

    def frames(self, rng, *lead):
        """q, k, v and the position queries."""
        q, asking = (self.draw(rng, *lead, self.heads, self.dim) for _ in range(2))
        k, v = (self.draw(rng, *lead, self.kv_heads, n) for n in (self.dim, self.value_dim or self.dim))
        return q, k, v, asking if self.positions == "both" else None

    def tables(self, rng):
        rows = (self.left + self.right + 2) * self.block - 1
        return {
            "bias": self.draw(rng, self.heads, rows) if self.bias else None,
            "position_keys": self.draw(rng, rows, self.heads, self.dim) if self.positions else None,
        }


def reference(case, q, k, v, asking, first, stop, bias, position_keys):
    """One pulse of output. `k` and `v` end with the new frames."""
    q, k, v, asking = (np.asarray(x, np.float64) for x in (q, k, v, q if asking is None else asking))
    k, v = (np.repeat(x, case.heads // case.kv_heads, axis=1) for x in (k, v))
    offsets = np.arange(len(k)) - (len(k) - case.pulse)
    y = np.zeros((*q.shape[:2], v.shape[-1]))
    for t in range(case.pulse):
        i, j = t + case.phase - case.lag, offsets + case.phase
        apart = i // case.block - j // case.block
        seen = (-case.right <= apart) & (apart <= case.left) & (first <= offsets) & (offsets < stop)
        if not seen.any():
            continue
        rows = i - j[seen] + (case.right + 1) * case.block - 1
        scores = np.einsum("hd,shd->hs", q[t], k[seen])
        if position_keys is not None:
            scores += np.einsum("hd,shd->hs", asking[t], np.asarray(position_keys, np.float64)[rows])
        scores /= np.sqrt(case.dim)
        if bias is not None:
            scores += np.asarray(bias, np.float64)[:, rows]
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        y[t] = np.einsum("hs,shd->hd", weights / weights.sum(axis=1, keepdims=True), v[seen])
    return y


def turn(case, implementation, lanes):
    """`turn(rings, clocks, first, stop, q, k, v, asking, tables, seats=)` for a pool of rings."""
    op = case.op(implementation)
    _, k, v, _ = case.frames(np.random.default_rng(0), case.pulse)

    def step(ring, clock, first, stop, q, k, v, asking, tables):
        with jax.default_matmul_precision(case.precision):
            return op.advance(ring, clock, q, k, v, first, stop, position_queries=asking, **tables)

    return jpulse.Lanes(lambda: op.buffer(k, v), step, lanes, in_axes=(0,) * 7 + (None,))


def filled_ring(case, ring, clock, k, v):
    """A ring in which the frames `k` and `v` lead up to step `clock`, and every other row is NaN."""
    heads, halves, slots, width = ring.shape
    ring = np.full(ring.shape, np.nan, ring.dtype)
    at = (clock * case.pulse % slots + np.arange(-len(k), 0)) % slots
    ring[:, :, at] = np.moveaxis(np.concatenate([k, v], axis=-1).reshape(-1, heads, halves, width), 0, 2)
    return ring


def check(case, implementation, *, seats=(3, -1, 0, 2), lanes=5, steps=2, seed=0):
    """Steps lanes at different positions, with NaN wherever it is allowed, and compares with the reference.

    Seats take turns to be in mid-stream, near their start and near their end.
    """
    rng, pulse, past = np.random.default_rng(seed), case.pulse, case.history
    pool, tables = turn(case, implementation, lanes), case.tables(rng)
    q, k, v, asking = case.frames(rng, len(seats), past + steps * pulse)
    kinds = np.arange(len(seats)) % 3
    first = np.where(kinds == 2, -rng.integers(0, past + 1, len(seats)), -(2**30)).astype(np.int32)
    stop = np.where(kinds == 0, rng.integers(-past // 2, pulse + 1, len(seats)), 2**30).astype(np.int32)
    stop[0] = 2**30
    offsets = np.arange(-past, steps * pulse)[None]
    outside = (offsets < first[:, None]) | (offsets >= stop[:, None])
    k[outside], v[outside] = np.nan, np.nan
    clocks = [int(n) for n in rng.integers(0, 2**40, len(seats))]

    before = np.array(case.draw(rng, *jax.eval_shape(pool.init).shape))
    for seat, lane in enumerate(seats):
        if lane >= 0:
            before[lane] = filled_ring(case, before[lane], clocks[seat], k[seat, :past], v[seat, :past])
    rings, step = jnp.array(before), jax.jit(pool.step, donate_argnums=0)
    for n in range(steps):
        now = slice(past + n * pulse, past + (n + 1) * pulse)
        chunk = [None if x is None else x[:, now] for x in (q, k, v, asking)]
        limits = first - n * pulse, stop - n * pulse
        readings = np.stack([_clock.start(clock + n) for clock in clocks])
        rings, y = step(rings, readings, *limits, *chunk, tables, seats=np.array(seats, np.int32))
        assert y.dtype == case.dtype
        y = np.asarray(y, np.float64)
        assert np.isfinite(y).all()
        for seat in np.flatnonzero(np.array(seats) >= 0):
            mine = [None if x is None else x[seat] for x in chunk]
            mine[1:3] = k[seat, : now.stop], v[seat, : now.stop]
            want = reference(case, *mine, limits[0][seat], limits[1][seat], **tables)
            np.testing.assert_allclose(y[seat], want, rtol=case.tolerance, atol=case.tolerance)
    idle = np.setdiff1d(np.arange(lanes), seats)
    assert np.asarray(rings)[idle].tobytes() == before[idle].tobytes()
