"""The ring attention kernel: each block serves one key head, for a share of the seats.

The ring streams through shared memory in panels, as it lies, with the new frames in the rows after each panel.
Keys are the wide side of the matrix unit, so scores are `[keys, queries]` and a short pulse wastes little.
As soon as a panel's keys or values have been used, the next are on their way, also across seats.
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
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref

from jpulse.pallas import matrix_unit, threads
from jpulse.pallas.attention_operands import Rows, Tables
from jpulse.pallas.attention_plan import LARGEST_COPY, TILE, Plan, round_up
from jpulse.pallas.matrix_unit import _LEFT, _RIGHT, _SUM
from jpulse.pallas.ring_gemm_kernel import _read, _write

_KEYS, _VALUES, _POSITIONS = range(3)
_TERMS_AT_ONCE = 32  # Of a contraction. Bounds the registers that its operands take.


def launch(
    plan: Plan, ring: jax.Array, lanes: jax.Array, rows: Rows, tables: Tables, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """The ring with its new frames, and the attention."""
    pool = jax.new_ref(ring)
    buffers = {name: plgpu.SMEM(*spec) for name, spec in plan.shared_memory().items()}

    def body(lanes: Any, rows: Rows, tables: Tables, out: Any, **scratch: Any) -> None:
        share, head = threads.divide(lax.axis_index("block"), plan.kv_heads)
        _Block(plan, interpret, head, pool, lanes, rows, tables, out, **scratch).run(share)

    y = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(rows.q.shape, plan.dtype),
        scratch_types={**buffers, "arrived": plgpu.Barrier(num_barriers=3)},
        grid=(plan.blocks_per_head * plan.kv_heads,),
        grid_names=("block",),
        kernel_name="ring_attention",
        compiler_params=dataclasses.replace(
            threads.COMPILER_PARAMS, approx_math=True, reduction_scratch_bytes=plan.reduction_bytes
        ),
        interpret=threads.interpreter(interpret),
    )(lanes, rows, tables)
    return jax.freeze(pool), y


class _Seat(NamedTuple):
    """A seat's operands, in registers. An empty seat reads lane 0, sees no key and writes nothing there."""

    lane: jax.Array
    oldest: jax.Array
    first: jax.Array
    stop: jax.Array
    q: Any
    position_queries: Any
    new: Any


class _Softmax(NamedTuple):
    """A running softmax. Each array is `[TILE, queries]`."""

    top: jax.Array  # The same in every row.
    total: jax.Array  # To be summed over rows.
    weighted: list[jax.Array]  # Rows are dimensions of the values.


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block's work.

    Attributes:
        plan: the sizes.
        interpret: whether the interpreter is running it.
        head: its key head.
        pool, lanes, rows, tables, out: device memory.
        arrived: barriers for the copies of keys, values and position keys.
        keys and the rest: shared memory. `commit_smem` is the barrier between its uses.
    """

    plan: Plan
    interpret: bool
    head: jax.Array
    pool: Any
    lanes: Any
    rows: Rows
    tables: Tables
    out: Any
    arrived: Any
    keys: Any
    values: Any
    q: Any
    weights: Any
    y: Any
    position_keys: Any = None
    position_queries: Any = None
    position_scores: Any = None

    def run(self, share: jax.Array) -> None:
        plan, stride = self.plan, self.plan.blocks_per_head
        seat = self._load(share)
        for half in (_KEYS, _VALUES):
            self._fetch(half, seat.lane, jnp.int32(0))
        if plan.has_position_keys:
            self._fetch_position_keys()

        def serve(turn: jax.Array, seat: _Seat) -> _Seat:
            index = share + turn * stride
            self._stage(seat)
            following = self._load(jnp.minimum(index + stride, plan.seats - 1))
            if plan.has_position_keys:
                self._score_positions()
            self._finish(index, seat, self._attend(seat, following.lane, index + stride < plan.seats))
            return following

        turns = threads.divide(plan.seats - share + stride - 1, stride)[0]
        lax.fori_loop(jnp.int32(0), turns, serve, seat)

    def _load(self, index: jax.Array) -> _Seat:
        rows, lane = self.rows, self.lanes[index]
        first, stop = rows.first[index], rows.stop[index]
        frames = lambda ref, head: _read(ref.at[index, :, head], aligned=True)
        q, position_queries = (
            [] if ref is None else [frames(ref, head) for head in self._query_heads()]
            for ref in (rows.q, rows.position_queries)
        )
        new = [frames(ref, self.head) for ref in (rows.k, rows.v)]
        return _Seat(lane, rows.oldest[index], first, stop, q, position_queries, new)

    def _stage(self, seat: _Seat) -> None:
        """Moves a seat's queries from registers to shared memory."""
        for buffer, heads in ((self.q, seat.q), (self.position_queries, seat.position_queries)):
            for member, pieces in enumerate(heads):
                for rows, columns, value in pieces:
                    for i, term in enumerate(matrix_unit.split(value, self.plan.terms)):
                        threads.store(buffer.at[i, self._pulse_of(member)].at[rows, columns], term)
        plgpu.commit_smem()

    def _fetch(self, half: int, lane: jax.Array, panel: jax.Array) -> None:
        """Starts a panel's copy."""
        target = (self.keys, self.values)[half].at[pl.ds(0, round_up(self.plan.panel, 8))]
        self._copy(self.pool.at[jnp.maximum(lane, 0), self.head, half], self._start(panel), target, half)

    def _receive(self, half: int, seat: _Seat) -> None:
        """Waits for a panel, and puts the new frames after it."""
        plgpu.barrier_wait(self.arrived.at[half])
        buffer = (self.keys, self.values)[half]
        _write(buffer.at[pl.ds(self.plan.panel, self.plan.window.pulse)], seat.new[half])
        plgpu.commit_smem()

    def _fetch_position_keys(self) -> None:
        for member, head in enumerate(self._query_heads()):
            for start in range(0, self.plan.window.table_rows, LARGEST_COPY):
                count = min(round_up(self.plan.window.table_rows - start, 8), LARGEST_COPY)
                target = self.position_keys.at[member, pl.ds(start, count)]
                self._copy(self.tables.position_keys.at[:, head], start, target, _POSITIONS)
                plgpu.barrier_wait(self.arrived.at[_POSITIONS])
                plgpu.commit_smem()

    def _copy(self, source: Any, start: Any, target: Any, barrier: int) -> None:
        """Fills `target` from row `start` of `source`. The copy engine gives zeros past its edges."""
        zero = self.head * 0  # Pallas refuses a slice that it can see to be out of bounds.
        part = source.at[pl.ds(zero + start, target.shape[0]), pl.ds(zero, target.shape[1])]
        plgpu.copy_gmem_to_smem(part, target, self.arrived.at[barrier])

    def _score_positions(self) -> None:
        """Every query against every row of the position keys."""
        asking = self.position_queries if self.plan.has_position_queries else self.q
        for start in _tiles(self.position_scores.shape[0]):
            scores = self._score(self.position_keys.at[0, pl.ds(start, TILE)], asking)
            for member in range(1, self.plan.group):
                own = self._score(self.position_keys.at[member, pl.ds(start, TILE)], asking)
                scores = jnp.where(self._columns()[0] == member, own, scores)
            threads.store(self.position_scores.at[pl.ds(start, TILE), pl.ds(0, self.plan.queries)], scores)

    def _attend(self, seat: _Seat, next_lane: jax.Array, has_next: jax.Array) -> _Softmax:
        plan, zeros = self.plan, matrix_unit.zeros((TILE, self.plan.queries))

        def add(panel: Any, softmax: _Softmax) -> _Softmax:
            def release(half: int) -> None:
                last = panel == plan.panels - 1
                lane, following = jnp.where(last, next_lane, seat.lane), jnp.where(last, 0, panel + 1)
                plgpu.commit_smem()
                pl.when(has_next | (panel < plan.panels - 1))(lambda: self._fetch(half, lane, following))

            self._receive(_KEYS, seat)
            products = {row: self._score(self.keys.at[pl.ds(row, TILE)], self.q) for row in _tiles(plan.rows)}
            release(_KEYS)
            scores = {row: self._complete(x, seat, panel, row) for row, x in products.items()}
            softmax = self._weigh(softmax, scores)
            self._receive(_VALUES, seat)
            weighted = [
                so_far + matrix_unit.product(self._value_operands(seat, panel, start), self.interpret)
                for so_far, start in zip(softmax.weighted, _tiles(plan.dim))
            ]
            release(_VALUES)
            return softmax._replace(weighted=weighted)

        empty = _Softmax(zeros + jnp.finfo(jnp.float32).min, zeros, [zeros for _ in _tiles(plan.dim)])
        return lax.fori_loop(jnp.int32(0), jnp.int32(plan.panels), add, empty)

    def _score(self, keys: Any, queries: Any) -> jax.Array:
        """`keys @ queries.T`, for a tile of keys."""
        plan = self.plan

        def operands() -> Iterator[tuple[list[jax.Array], list[jax.Array]]]:
            for part in _parts(plan.padded_dim):
                left = matrix_unit.load_left(
                    keys.at[:, part], plan.terms, transpose=False, interpret=self.interpret
                )
                right = [matrix_unit.load_right(queries.at[i, :, part]) for i in range(plan.terms)]
                if (real := plan.dim - part.start) < part.size:
                    left = _keep(_iota(left[0].shape, 1, _LEFT) < real, left)
                    right = _keep(_iota(right[0].shape, 0, _RIGHT) < real, right)
                yield left, right

        return matrix_unit.product(operands(), self.interpret)

    def _complete(self, product: jax.Array, seat: _Seat, panel: jax.Array, row: int) -> jax.Array:
        """A tile's scores from its products: positions, scale, bias and mask."""
        plan, window = self.plan, self.plan.window
        member, query = self._columns()
        offset, counts = self._offsets(seat, panel, row, product.shape, 0, _SUM)
        table_row = jnp.clip(window.table_row(query, offset), 0, window.table_rows - 1)
        if plan.has_position_keys:
            product += self._gather(self.position_scores, table_row, _iota(product.shape, 1, _SUM))
        scores = product * np.float32(plan.scale)
        if self.tables.bias is not None:
            head = self.head * plan.group + jnp.minimum(member, plan.group - 1)
            scores += self._gather(self.tables.bias, head, table_row).astype(jnp.float32)
        start, stop = window.reach(query)
        return jnp.where(counts & (start <= offset) & (offset < stop), scores, np.float32(-np.inf))

    def _weigh(self, softmax: _Softmax, scores: dict[int, jax.Array]) -> _Softmax:
        """Puts a panel's weights in shared memory, and rescales what came before."""
        top = _down_columns(jnp.max, functools.reduce(jnp.maximum, scores.values(), softmax.top))
        share = jnp.exp(softmax.top - top)
        total = softmax.total * share
        for row, tile in scores.items():
            weights = jnp.exp(tile - top)
            repeated = -row % TILE
            total += _keep(_iota(tile.shape, 0, _SUM) >= repeated, [weights])[0] if repeated else weights
            for i, term in enumerate(matrix_unit.split(weights.astype(self.plan.dtype), self.plan.terms)):
                matrix_unit.store_transposed(self.weights.at[i, :, pl.ds(row, TILE)], term)
        return _Softmax(top, total, [x * share for x in softmax.weighted])

    def _value_operands(
        self, seat: _Seat, panel: jax.Array, start: int
    ) -> Iterator[tuple[list[jax.Array], list[jax.Array]]]:
        terms = self.plan.terms
        for part in _parts(self.plan.rows):
            values = self.values.at[part, pl.ds(start, TILE)]
            left = matrix_unit.load_left(values, terms, transpose=True, interpret=self.interpret)
            # A weight of zero does not stop a NaN.
            _, counts = self._offsets(seat, panel, part.start, left[0].shape, 1, _LEFT)
            yield (
                _keep(counts, left),
                [matrix_unit.load_right(self.weights.at[i, :, part]) for i in range(terms)],
            )

    def _finish(self, index: jax.Array, seat: _Seat, softmax: _Softmax) -> None:
        """Writes the seat's result, and its new frames over the oldest."""
        plan = self.plan
        total = _down_columns(jnp.sum, softmax.total)
        inverse = 1 / jnp.where(total == 0, np.float32(1), total)
        for weighted, start in zip(softmax.weighted, _tiles(plan.dim)):
            matrix_unit.store_transposed(self.y.at[:, pl.ds(start, TILE)], weighted * inverse)

        @pl.when(seat.lane >= 0)
        def _() -> None:
            for half in (_KEYS, _VALUES):
                slots = self.pool.at[seat.lane, self.head, half, pl.ds(seat.oldest, plan.window.pulse)]
                _write(slots, seat.new[half])

        plgpu.commit_smem()
        for member, head in enumerate(self._query_heads()):
            y = self.y.at[self._pulse_of(member), pl.ds(0, plan.dim)]
            _write(self.out.at[index, :, head], _read(y, aligned=True))

    def _offsets(
        self, seat: _Seat, panel: jax.Array, row: int, shape: tuple[int, ...], axis: int, layout: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The offsets of the keys that lie along `axis` from `row` on, and which of them count."""
        plan, window = self.plan, self.plan.window
        rows = row + _iota(shape, axis, layout)
        slots, unseen = self._start(panel) + rows, np.int32(window.pulse)
        offsets = window.offset(slots, seat.oldest)
        if row < plan.panels * plan.panel - window.slots:
            offsets = jnp.where(slots >= panel * plan.panel, offsets, unseen)
        if row + shape[axis] > plan.panel:
            # The new frames count once, with the first panel.
            new = rows + jnp.where(panel == 0, -plan.panel, unseen)
            offsets = jnp.where(rows < plan.panel, offsets, new)
        return offsets, window.counts(offsets, seat.first, jnp.where(seat.lane < 0, seat.first, seat.stop))

    def _gather(self, ref: Any, rows: jax.Array, columns: jax.Array) -> jax.Array:
        """`ref[rows, columns]`, which Pallas has no spelling for."""
        if self.interpret:
            return ref[...][rows, columns]
        result = plgpu.ShapeDtypeStruct(rows.shape, ref.dtype, layout=_SUM)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SUM), return_type=result)
        def gather(_: Any, flat: Any, indices: Any) -> Any:
            element = lambda i, _: memref.load(flat, [arith.index_cast(ir.IndexType.get(), i)])
            return indices.foreach(element, create_array=True)

        return gather(ref.reshape(ref.shape[0] * ref.shape[1]), rows * ref.shape[1] + columns)

    def _start(self, panel: jax.Array) -> jax.Array:
        return jnp.minimum(panel * self.plan.panel, self.plan.window.slots - self.plan.panel)

    def _columns(self) -> tuple[jax.Array, jax.Array]:
        """For each score in a tile, its member of the group of heads, and its query in the pulse."""
        return threads.divide(_iota((TILE, self.plan.queries), 1, _SUM), self.plan.window.pulse)

    def _query_heads(self) -> list[jax.Array]:
        return [self.head * self.plan.group + member for member in range(self.plan.group)]

    def _pulse_of(self, member: int) -> Any:
        return pl.ds(member * self.plan.window.pulse, self.plan.window.pulse)


def _tiles(count: int) -> list[int]:
    """The starts of tiles that cover `count` rows. The last one may overlap the one before it."""
    return [max(min(start, count - TILE), 0) for start in range(0, count, TILE)]


def _parts(count: int) -> list[Any]:
    return [pl.ds(start, min(_TERMS_AT_ONCE, count - start)) for start in range(0, count, _TERMS_AT_ONCE)]


def _iota(shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def _keep(mask: jax.Array, terms: list[jax.Array]) -> list[jax.Array]:
    return [jnp.where(mask, term, jnp.zeros((), term.dtype)) for term in terms]


def _down_columns(reduce: Any, x: jax.Array) -> jax.Array:
    """Reduces each column, and gives the result to all its rows."""
    return plgpu.layout_cast(lax.broadcast_in_dim(reduce(x, axis=0), x.shape, [1]), _SUM)
