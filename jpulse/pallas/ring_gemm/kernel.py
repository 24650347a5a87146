"""The ring GEMM kernel: one block for each seat and channel.

The ring streams through shared memory in panels, as it lies, and is the wide side of the matrix unit. The
small operand (`a` if the ring is contracted, else the result) is turned to match on its way through shared
memory, one element per thread, since neither its rows nor the turn are aligned. The new slot goes to the ring
and is patched into the panels that have already left it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse.pallas import matrix_unit, threads
from jpulse.pallas.matrix_sizes import TILE, round_up
from jpulse.pallas.ring_gemm.tiling import MARGIN, Tiling

_PIECES_AT_ONCE = 8
_COLUMNS_AT_ONCE = 32  # Bounds the registers that the terms of a float32 tile take.

# A part of a matrix, as its rows, its columns and the values there.
Piece = tuple[Any, Any, jax.Array]


def launch(
    tiling: Tiling,
    ring: jax.Array,
    lanes: jax.Array,
    head: jax.Array,
    a: jax.Array,
    slot: jax.Array,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """The ring with its new slots, and the products."""
    channels = math.prod(ring.shape[1:-2])
    pool = jax.new_ref(ring.reshape(len(ring), channels, tiling.window, tiling.width))
    blocks, columns = len(lanes) * channels, tiling.width if tiling.contracted else tiling.window
    buffers = {name: plgpu.SMEM(*spec) for name, spec in tiling.shared_memory().items()}

    def body(lanes: Any, head: Any, a_in: Any, slot_in: Any, out: Any, **scratch: Any) -> None:
        index = lax.axis_index("block")
        seat, channel = threads.divide(index, channels)
        lane = lanes[seat]
        own = pool.at[jnp.maximum(lane, 0), channel]
        block = _Block(tiling, interpret, own, lane >= 0, head[seat] * tiling.frames, **scratch)
        block.run(a_in.at[index], slot_in.at[index], out.at[index])

    y = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((blocks, tiling.rows, columns), tiling.dtype),
        scratch_types={**buffers, "arrived": plgpu.Barrier(num_barriers=buffers["panels"].shape[0])},
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="ring_gemm",
        compiler_params=threads.COMPILER_PARAMS,
        interpret=threads.interpreter(interpret),
    )(lanes, head, a.reshape(blocks, *a.shape[-2:]), slot.reshape(blocks, *slot.shape[-2:]))
    return jax.freeze(pool).reshape(ring.shape), y.reshape(*a.shape[:-1], columns)


@dataclasses.dataclass(frozen=True)
class _Block:
    """One channel's work. An empty seat reads lane 0, writes nothing there and gives zeros.

    Attributes:
        tiling: the sizes.
        interpret: whether the interpreter is running it.
        ring: the channel's ring in device memory.
        seated: whether the seat has a lane.
        new: the first frame of the ring that the slot replaces.
        panels, slot, a, y, packed: shared memory. `commit_smem` is the barrier between its uses.
        arrived: a barrier for each of `panels`.
    """

    tiling: Tiling
    interpret: bool
    ring: Any
    seated: jax.Array
    new: jax.Array
    panels: Any
    slot: Any
    a: Any
    y: Any
    packed: Any
    arrived: Any

    def run(self, a: Any, slot: Any, out: Any) -> None:
        tiling = self.tiling
        if not tiling.writes_first:
            self._fetch_first()
        # Read first and written last, so that its latency and that of `a` overlap.
        fresh = _read(slot.transpose((1, 0))) if tiling.contracted else _read(slot, aligned=True)
        if tiling.contracted:
            self._stage_turned(a)
        else:
            self._stage(_read(a, aligned=True))
        pl.when(self.seated)(lambda: _write(self.ring.at[pl.ds(self.new, tiling.frames)], fresh))
        if tiling.writes_first:
            plgpu.commit_smem()
            self._fetch_first()
        if tiling.panels == 1:
            plgpu.barrier_wait(self.arrived.at[0])
            _write(self.panels.at[0, pl.ds(self.new, tiling.frames)], fresh)
        else:
            _write(self.slot, fresh)
        plgpu.commit_smem()
        if tiling.contracted:
            self._contract_frames(out)
        else:
            self._contract_width(out)

    def _contract_frames(self, out: Any) -> None:
        tiling = self.tiling
        self._zero_a(MARGIN + tiling.window, -tiling.window % tiling.panel)
        shape = tiling.padded_width, tiling.padded_rows

        def add(start: jax.Array, panel: Any, total: jax.Array) -> jax.Array:
            left = matrix_unit.load_left(panel, tiling.terms, transpose=True, interpret=self.interpret)
            right = self._right(MARGIN + start, tiling.panel)
            # The matrix unit truncates its sums, so a long one would drift.
            return total + matrix_unit.product([(left, right)], self.interpret)

        total = self._over_panels(add, matrix_unit.zeros(shape))
        matrix_unit.store_transposed(self.y.at[:, pl.ds(0, tiling.padded_width)], total)
        plgpu.commit_smem()
        self._emit(out, _read(self.y.at[pl.ds(0, tiling.rows), pl.ds(0, tiling.width)], aligned=True))

    def _contract_width(self, out: Any) -> None:
        tiling = self.tiling
        self._zero_a(tiling.width, tiling.padded_width - tiling.width)

        def operands(tile: Any) -> Iterator[tuple[list[jax.Array], list[jax.Array]]]:
            for first in range(0, tiling.padded_width, _COLUMNS_AT_ONCE):
                size = min(_COLUMNS_AT_ONCE, tiling.padded_width - first)
                part = tile.at[:, pl.ds(first, size)]
                left = matrix_unit.load_left(part, tiling.terms, transpose=False, interpret=self.interpret)
                yield left, self._right(first, size)

        def score(start: jax.Array, panel: Any, _: None) -> None:
            # Rows past a short window hold anything, and only reach columns that are never read.
            for row in sorted({0, panel.shape[0] - TILE}):
                scores = matrix_unit.product(operands(panel.at[pl.ds(row, TILE)]), self.interpret)
                matrix_unit.store_transposed(self.y.at[:, pl.ds(start + row, TILE)], scores)

        self._over_panels(score, None)
        # The first columns again after the last, for the piece that crosses the end of the ring.
        y, size = self.y.at[pl.ds(0, tiling.rows)], threads.piece_size(tiling.window)
        plgpu.commit_smem()
        _write(y.at[:, pl.ds(tiling.window, size)], _read(y.at[:, pl.ds(0, size)]))
        plgpu.commit_smem()

        target = self.packed if tiling.packs_result else out

        def emit(starts: list[jax.Array]) -> None:
            pieces = [_read(y.at[:, pl.ds(self._in_ring(start), size)]) for start in starts]
            for start, piece in zip(starts, pieces):
                self._emit(target.at[:, pl.ds(start, size)], piece)

        self._over_window(emit)
        if tiling.packs_result:
            plgpu.commit_smem()
            threads.copy_flat(self.packed, out, self.interpret)

    def _over_panels(self, use: Callable[..., Any], carry: Any) -> Any:
        """Folds `use(first frame, panel, carry)` over the ring, with the new slot in place."""
        tiling, stages = self.tiling, self.panels.shape[0]

        def step(panel: jax.Array, carry: Any) -> Any:
            start, stage = self._start(panel), threads.divide(panel, stages)[1]
            if tiling.panels > 1:
                plgpu.barrier_wait(self.arrived.at[stage])
                self._patch(stage, start)
            carry = use(start, self.panels.at[stage, :, pl.ds(0, tiling.padded_width)], carry)
            if tiling.panels > stages:

                @pl.when(panel + stages < tiling.panels)
                def _() -> None:
                    plgpu.commit_smem()
                    self._fetch(panel + stages, stage)

            return carry

        return lax.fori_loop(jnp.int32(0), jnp.int32(tiling.panels), step, carry)

    def _start(self, panel: Any) -> jax.Array:
        """A panel's first frame. Where frames are not summed, the last panel overlaps the one before."""
        tiling = self.tiling
        start = jnp.int32(tiling.panel) * panel
        return start if tiling.contracted else jnp.minimum(start, round_up(tiling.window, 8) - tiling.panel)

    def _fetch_first(self) -> None:
        for stage in range(self.panels.shape[0]):
            self._fetch(stage, stage)

    def _fetch(self, panel: Any, stage: Any) -> None:
        """Starts a panel's copy. The copy engine gives zeros past the ring's last frame and last column."""
        zero = self.new * 0  # Pallas refuses a slice that it can see to be out of bounds.
        frames, columns = self.tiling.panel, self.panels.shape[-1]
        part = self.ring.at[pl.ds(zero + self._start(panel), frames), pl.ds(zero, columns)]
        plgpu.copy_gmem_to_smem(part, self.panels.at[stage, pl.ds(0, frames)], self.arrived.at[stage])

    def _patch(self, stage: jax.Array, start: jax.Array) -> None:
        """Copies those frames of the slot that fall in a panel."""
        first, stop = (
            jnp.maximum(self.new, start),
            jnp.minimum(self.new + self.tiling.frames, start + self.tiling.panel),
        )

        def patch(frame: jax.Array, _: None) -> None:
            row = self.panels.at[stage, pl.ds(frame - start, 1)]
            _write(row, _read(self.slot.at[pl.ds(frame - self.new, 1)], aligned=True))

        @pl.when(first < stop)
        def _() -> None:
            lax.fori_loop(first, stop, patch, None)
            plgpu.commit_smem()

    def _over_window(self, use: Callable[[list[jax.Array]], None]) -> None:
        """Calls `use` on the first frames of pieces that cover the window, several at a time."""
        window = self.tiling.window
        size = threads.piece_size(window)
        groups = pl.cdiv(window, size * _PIECES_AT_ONCE)
        count = pl.cdiv(window, size * groups)

        def group(i: jax.Array, _: None) -> None:
            use([jnp.minimum((i * count + j) * size, window - size) for j in range(count)])

        lax.fori_loop(jnp.int32(0), jnp.int32(groups), group, None)

    def _in_ring(self, frame: jax.Array) -> jax.Array:
        """Where a frame of the window lies. The oldest follows the new slot."""
        return threads.divide(self.new + self.tiling.frames + frame, self.tiling.window)[1]

    def _stage(self, pieces: list[Piece], offsets: tuple[Any, ...] = (0,)) -> None:
        """Puts pieces of `a` in shared memory, term by term, at each of `offsets`."""
        for rows, columns, value in pieces:
            for i, term in enumerate(matrix_unit.split(value, self.tiling.terms, self.interpret)):
                for offset in offsets:
                    threads.store(self.a.at[i, rows, pl.ds(offset + columns.start, columns.size)], term)

    def _stage_turned(self, a: Any) -> None:
        size = threads.piece_size(self.tiling.window)

        def stage(starts: list[jax.Array]) -> None:
            pieces = [_read(a.at[:, pl.ds(start, size)]) for start in starts]
            for start, piece in zip(starts, pieces):
                # A piece that crosses the end of the ring is also needed one window earlier.
                at = MARGIN + self._in_ring(start)
                self._stage(piece, (at, jnp.maximum(at - self.tiling.window, 0)))

        self._over_window(stage)

    def _zero_a(self, start: int, count: int) -> None:
        """Clears the columns of `a` that meet a panel's padding."""
        if count:
            for rows, columns, layout in threads.cover(self.tiling.rows, count):
                zeros = threads.zeros((rows.size, columns.size), self.a.dtype, layout)
                for i in range(self.tiling.terms):
                    threads.store(self.a.at[i, rows, pl.ds(start + columns.start, columns.size)], zeros)
            plgpu.commit_smem()

    def _right(self, start: Any, size: int) -> list[jax.Array]:
        return [matrix_unit.load_right(self.a.at[i, :, pl.ds(start, size)]) for i in range(self.tiling.terms)]

    def _emit(self, out: Any, pieces: list[Piece]) -> None:
        _write(out, [(rows, columns, jnp.where(self.seated, value, 0)) for rows, columns, value in pieces])


def _read(ref: Any, aligned: bool = False) -> list[Piece]:
    """A matrix in registers. If its rows are `aligned` to 16 bytes here and where it goes, loads are wide."""
    rows, columns = ref.shape
    vector = min(threads.WIDEST_LOAD // ref.dtype.itemsize, columns // threads.LANES) if aligned else 1
    cover = threads.cover(rows, columns, threads.power_of_two_within(max(vector, 1)))
    return [(r, c, threads.load(ref.at[r, c], layout)) for r, c, layout in cover]


def _write(ref: Any, pieces: list[Piece]) -> None:
    for rows, columns, value in pieces:
        threads.store(ref.at[rows, columns], value)
