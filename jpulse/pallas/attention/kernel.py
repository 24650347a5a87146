"""The ring attention kernel: one block for each seat and key head.

The ring streams through shared memory in panels, as it lies, with the new frames in the rows after the panel.
Keys are the wide side of the matrix unit, so scores are `[keys, queries]` and a short pulse wastes little.
As soon as a panel's keys or values have been used, the next are on their way.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse.pallas import matrix_unit, threads
from jpulse.pallas.attention.operands import Rows, Tables
from jpulse.pallas.attention.tiling import Tiling
from jpulse.pallas.matrix_sizes import TILE
from jpulse.pallas.matrix_unit import LEFT, RIGHT, SUM
from jpulse.pallas.panel import SWIZZLED, Panel, gather

_KEYS, _VALUES = range(2)
_KEYS_AT_ONCE = 32  # Bounds the registers that the values take.

# Operands of the matrix unit, left and right, each as its terms.
_Factors = Iterator[tuple[list[jax.Array], list[jax.Array]]]


def launch(
    tiling: Tiling, ring: jax.Array, lanes: jax.Array, rows: Rows, tables: Tables, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """The ring with its new frames, and the attention."""
    pool = jax.new_ref(ring)
    scratch: dict[str, Any] = {name: plgpu.SMEM(*spec) for name, spec in tiling.buffers().items()}
    for name, shape in tiling.panel_shapes().items():
        scratch[name] = plgpu.SMEM(shape, tiling.dtype, transforms=SWIZZLED)
    scratch["arrived"] = plgpu.Barrier(num_arrivals=tiling.strips, num_barriers=2)
    if tiling.has_position_keys:
        scratch["table_arrived"] = plgpu.Barrier(
            num_arrivals=tiling.strips * tiling.group * len(tiling.table_copies)
        )

    def body(lanes: Any, rows: Rows, tables: Tables, out: Any, **scratch: Any) -> None:
        index, head = threads.divide(lax.axis_index("block"), tiling.kv_heads)
        lane = lanes[index]
        scalars = (ref[index] for ref in rows[:3])
        seat = Rows(*scalars, *(None if ref is None else ref.at[index] for ref in rows[3:]))
        block = _Block(tiling, interpret, head, pool.at[lane, head], seat, tables, out.at[index], **scratch)
        lax.cond(lane >= 0, block.run, block.emit_zeros)

    y = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(rows.q.shape, tiling.dtype),
        scratch_types=scratch,
        grid=(len(lanes) * tiling.kv_heads,),
        grid_names=("block",),
        kernel_name="ring_attention",
        compiler_params=dataclasses.replace(
            threads.COMPILER_PARAMS, approx_math=True, reduction_scratch_bytes=tiling.reduction_bytes
        ),
        interpret=threads.interpreter(interpret),
    )(lanes, rows, tables)
    return jax.freeze(pool), y


class _Softmax(NamedTuple):
    """A running softmax. Each array is `[TILE, queries]`."""

    top: jax.Array  # The same in every row.
    total: jax.Array  # To be summed over rows.
    weighted: list[jax.Array]  # Rows are dimensions of the values.


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block's work.

    Attributes:
        tiling: the sizes.
        interpret: whether the interpreter is running it.
        head: its key head.
        ring, seat, tables, out: device memory.
        arrived, table_arrived: barriers for the copies of keys, values and position keys.
        keys and the rest: shared memory. `commit_smem` is the barrier between its uses.
    """

    tiling: Tiling
    interpret: bool
    head: jax.Array
    ring: Any
    seat: Rows
    tables: Tables
    out: Any
    arrived: Any
    keys: Any
    values: Any
    q: Any
    weights: Any
    y: Any
    table_arrived: Any = None
    position_keys: Any = None
    position_scores: Any = None

    def run(self) -> None:
        tiling = self.tiling
        if tiling.has_position_keys:  # First, so that they are scored while the ring is on its way.
            self._fetch_position_keys()
        self._fetch(_KEYS, jnp.int32(0))
        if not tiling.borrows_values:
            self._fetch(_VALUES, jnp.int32(0))
        new = [self._read(ref, self.head) for ref in (self.seat.k, self.seat.v)]
        asking = [ref for ref in (self.seat.q, self.seat.position_queries) if ref is not None]
        queries = [[self._read(ref, head) for head in self._query_heads()] for ref in asking]
        self._stage_queries(queries)
        self._stage(_KEYS, new[_KEYS])
        plgpu.commit_smem()
        if tiling.has_position_keys:
            self._score_positions()
        if tiling.borrows_values:
            plgpu.commit_smem()
            self._fetch(_VALUES, jnp.int32(0))
        self._stage(_VALUES, new[_VALUES])  # The keys' release stands between this and its use.

        zeros = matrix_unit.zeros((TILE, tiling.queries))
        empty = _Softmax(zeros + jnp.finfo(jnp.float32).min, zeros, [zeros] * pl.cdiv(tiling.dim, TILE))
        softmax = lax.fori_loop(jnp.int32(0), jnp.int32(tiling.panels), self._attend, empty)
        # Only now has the whole ring been read.
        for half, pieces in enumerate(new):
            slots = self.ring.at[half, pl.ds(self.seat.oldest, tiling.window.pulse)]
            for (rows, columns, _), value in zip(self._cover(), pieces):
                threads.store(slots.at[rows, columns], value)
        self._emit(softmax)

    def emit_zeros(self) -> None:
        for head in self._query_heads():
            for rows, columns, layout in self._cover():
                zeros = threads.zeros((rows.size, columns.size), self.tiling.dtype, layout)
                threads.store(self.out.at[rows, head, columns], zeros)

    def _read(self, frames: Any, head: jax.Array) -> list[jax.Array]:
        return [
            threads.load(frames.at[rows, head, columns], layout) for rows, columns, layout in self._cover()
        ]

    def _stage_queries(self, queries: list[list[list[jax.Array]]]) -> None:
        """Moves the seat's queries from registers to shared memory."""
        for kind, heads in enumerate(queries):
            for member, pieces in enumerate(heads):
                for (rows, columns, _), value in zip(self._cover(), pieces):
                    for i, term in enumerate(self._split(value)):
                        threads.store(self.q.at[kind, i, self._pulse_of(member)].at[rows, columns], term)

    def _stage(self, half: int, pieces: list[jax.Array]) -> None:
        """The same for its new keys or values."""
        for (rows, columns, layout), value in zip(self._cover(), pieces):
            self._panel(half).write(self.tiling.panel + rows.start, columns.start, value, layout)

    def _fetch(self, half: int, panel: jax.Array) -> None:
        """Starts a panel's copy."""
        rows = pl.ds(0, self.tiling.panel)
        self._panel(half).fetch(self.ring.at[half], self._start(panel), rows, self.arrived.at[half])

    def _release(self, half: int, panel: jax.Array) -> None:
        """Waits for every thread to be done with a panel, and starts the next one's copy."""
        plgpu.commit_smem()
        pl.when(panel < self.tiling.panels - 1)(lambda: self._fetch(half, panel + 1))

    def _fetch_position_keys(self) -> None:
        for member, head in enumerate(self._query_heads()):
            table = self.tables.position_keys.at[:, head]
            for start, size in self.tiling.table_copies:
                self._positions(member).fetch(table, jnp.int32(start), pl.ds(start, size), self.table_arrived)

    def _score_positions(self) -> None:
        """Every query against every row of the position keys."""
        plgpu.barrier_wait(self.table_arrived)
        asking = self.q.at[self.q.shape[0] - 1]
        for row in _tiles(self.position_scores.shape[0]):
            scores = self._score(self._positions(0), row, asking)
            for member in range(1, self.tiling.group):
                own = self._score(self._positions(member), row, asking)
                scores = jnp.where(self._columns()[0] == member, own, scores)
            threads.store(self.position_scores.at[pl.ds(row, TILE), pl.ds(0, self.tiling.queries)], scores)

    def _attend(self, panel: jax.Array, softmax: _Softmax) -> _Softmax:
        """Adds a panel to the softmax."""
        plgpu.barrier_wait(self.arrived.at[_KEYS])
        products = {
            row: self._score(self._panel(_KEYS), row, self.q.at[0]) for row in _tiles(self.tiling.rows)
        }
        self._release(_KEYS, panel)
        softmax = self._weigh(softmax, {row: self._complete(x, panel, row) for row, x in products.items()})
        plgpu.barrier_wait(self.arrived.at[_VALUES])
        weighted = [
            so_far + matrix_unit.product(self._values(panel, i * TILE), self.interpret)
            for i, so_far in enumerate(softmax.weighted)
        ]
        self._release(_VALUES, panel)
        return softmax._replace(weighted=weighted)

    def _score(self, keys: Panel, row: int, queries: Any) -> jax.Array:
        """`keys @ queries.T`, for a tile of keys."""
        tiling = self.tiling

        def factors() -> _Factors:
            for strip, column in enumerate(range(0, tiling.dim, tiling.strip)):
                left = self._split(keys.rows(row, strip))
                right = _right(queries, pl.ds(column, tiling.strip))
                if (real := tiling.dim - column) < tiling.strip:
                    left = [_keep(_iota(x.shape, 1, LEFT) < real, x) for x in left]
                    right = [_keep(_iota(x.shape, 0, RIGHT) < real, x) for x in right]
                yield left, right

        return matrix_unit.product(factors(), self.interpret)

    def _complete(self, product: jax.Array, panel: jax.Array, row: int) -> jax.Array:
        """A tile's scores from its products: positions, scale, bias and mask."""
        tiling, window = self.tiling, self.tiling.window
        member, query = self._columns()
        offset, counts = self._offsets(panel, row, product.shape, 0, SUM)
        table_row = jnp.clip(window.table_row(query, offset), 0, window.table_rows - 1)
        if tiling.has_position_keys:
            product += gather(self.position_scores, table_row, _iota(product.shape, 1, SUM), self.interpret)
        scores = product * np.float32(tiling.scale)
        if self.tables.bias is not None:
            head = self.head * tiling.group + jnp.minimum(member, tiling.group - 1)
            scores += gather(self.tables.bias, head, table_row, self.interpret).astype(jnp.float32)
        start, stop = window.reach(query)
        return jnp.where(counts & (start <= offset) & (offset < stop), scores, np.float32(-np.inf))

    def _weigh(self, softmax: _Softmax, scores: dict[int, jax.Array]) -> _Softmax:
        """Puts a panel's weights in shared memory, and rescales what came before."""
        top = _down_columns(jnp.max, functools.reduce(jnp.maximum, scores.values(), softmax.top))
        share = jnp.exp(softmax.top - top)
        total = softmax.total * share
        for row, tile in scores.items():
            weights, repeated = jnp.exp(tile - top), -row % TILE
            total += _keep(_iota(tile.shape, 0, SUM) >= repeated, weights) if repeated else weights
            for i, term in enumerate(self._split(weights.astype(self.tiling.dtype))):
                matrix_unit.store_transposed(self.weights.at[i, :, pl.ds(row, TILE)], term)
        plgpu.commit_smem()
        return _Softmax(top, total, [x * share for x in softmax.weighted])

    def _values(self, panel: jax.Array, column: int) -> _Factors:
        """A tile of the values' columns, and the weights."""
        for row in range(0, self.tiling.rows, _KEYS_AT_ONCE):
            rows = pl.ds(row, min(_KEYS_AT_ONCE, self.tiling.rows - row))
            values = self._panel(_VALUES).columns(rows, column)
            # A weight of zero does not stop a NaN.
            values = _keep(self._offsets(panel, row, values.shape, 1, LEFT)[1], values)
            yield self._split(values), _right(self.weights, rows)

    def _emit(self, softmax: _Softmax) -> None:
        total = _down_columns(jnp.sum, softmax.total)
        inverse = 1 / jnp.where(total == 0, np.float32(1), total)
        for i, weighted in enumerate(softmax.weighted):
            matrix_unit.store_transposed(self.y.at[:, pl.ds(i * TILE, TILE)], weighted * inverse)
        plgpu.commit_smem()
        for member, head in enumerate(self._query_heads()):
            for rows, columns, layout in self._cover():
                y = threads.load(self.y.at[self._pulse_of(member)].at[rows, columns], layout)
                threads.store(self.out.at[rows, head, columns], y)

    def _offsets(
        self, panel: jax.Array, row: int, shape: tuple[int, ...], axis: int, layout: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The offsets of the keys that lie along `axis` from `row` on, and which of them count."""
        tiling, window = self.tiling, self.tiling.window
        rows = row + _iota(shape, axis, layout)
        slots, unseen = self._start(panel) + rows, np.int32(window.pulse)
        offsets = window.offset(slots, self.seat.oldest)
        if row < tiling.panels * tiling.panel - window.slots:
            offsets = jnp.where(slots >= panel * tiling.panel, offsets, unseen)
        if row + shape[axis] > tiling.panel:
            # The new frames count once, with the first panel.
            new = rows + jnp.where(panel == 0, np.int32(-tiling.panel), unseen)
            offsets = jnp.where(rows < tiling.panel, offsets, new)
        return offsets, window.counts(offsets, self.seat.first, self.seat.stop)

    def _split(self, x: jax.Array) -> list[jax.Array]:
        return matrix_unit.split(x, self.tiling.terms, self.interpret)

    def _start(self, panel: jax.Array) -> jax.Array:
        return jnp.minimum(panel * self.tiling.panel, self.tiling.window.slots - self.tiling.panel)

    def _cover(self) -> list[tuple[Any, Any, Any]]:
        """The rows, columns and layout of pieces that cover one head's pulse."""
        tiling = self.tiling
        vector = min(threads.WIDEST_LOAD // tiling.dtype.itemsize, max(tiling.dim // threads.LANES, 1))
        return threads.cover(tiling.window.pulse, tiling.dim, threads.power_of_two_within(vector))

    def _panel(self, half: int) -> Panel:
        return Panel((self.keys, self.values)[half], self.interpret)

    def _positions(self, member: int) -> Panel:
        return Panel(
            self.values if self.tiling.borrows_values else self.position_keys.at[member], self.interpret
        )

    def _columns(self) -> tuple[jax.Array, jax.Array]:
        """For each score in a tile, its member of the group of heads, and its query in the pulse."""
        return threads.divide(_iota((TILE, self.tiling.queries), 1, SUM), self.tiling.window.pulse)

    def _query_heads(self) -> list[jax.Array]:
        return [self.head * self.tiling.group + member for member in range(self.tiling.group)]

    def _pulse_of(self, member: int) -> Any:
        return pl.ds(member * self.tiling.window.pulse, self.tiling.window.pulse)


def _tiles(count: int) -> list[int]:
    """The starts of tiles that cover `count` rows. The last one may overlap the one before it."""
    return [min(start, count - TILE) for start in range(0, count, TILE)]


def _right(terms: Any, columns: Any) -> list[jax.Array]:
    return [matrix_unit.load_right(terms.at[i, :, columns]) for i in range(terms.shape[0])]


def _iota(shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def _keep(mask: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(mask, x, jnp.zeros((), x.dtype))


def _down_columns(reduce: Any, x: jax.Array) -> jax.Array:
    """Reduces each column, and gives the result to all its rows."""
    return plgpu.layout_cast(lax.broadcast_in_dim(reduce(x, axis=0), x.shape, [1]), SUM)
