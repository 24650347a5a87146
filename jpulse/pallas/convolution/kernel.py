"""The convolution kernel: a block for each seat, band of rows and run of outputs.

A block puts its band in shared memory, activated and masked, behind the rows that come before it. Each tap
then reads those rows from another start, while the weights stream past.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse.pallas import threads
from jpulse.pallas.convolution.formula import Formula
from jpulse.pallas.convolution.tiling import PADDING, Tiling
from jpulse.pallas.matrix_sizes import STRIP_BYTES, TILE

_VALUES_AT_ONCE = 8192  # Of a block's loads, which are all under way before the first is used.


def launch(
    tiling: Tiling,
    stride: int,
    offset: int,
    before: Formula,
    after: Formula,
    rows: Any,
    shared: Any,
    interpret: bool,
) -> jax.Array:
    """`[seats, rows, outputs]`."""
    (past, chunk, first, stop, *residuals), (kernel, *vectors) = rows, shared
    by_row = lambda x, width: x.reshape(tiling.seats, -1, width)
    operands = (
        by_row(past, tiling.inputs) if tiling.past else None,
        by_row(chunk, tiling.inputs),
        [first, stop],
        [by_row(x, tiling.outputs) for x in residuals],
        kernel.reshape(-1, tiling.outputs),
        vectors,
    )
    swizzle = min(STRIP_BYTES, 2 * tiling.width)
    transforms = plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    scratch: dict[str, Any] = {
        "window": plgpu.SMEM((tiling.past + tiling.height, tiling.inputs + PADDING), tiling.dtype),
        "tiles": plgpu.SMEM((tiling.stages, tiling.depth, tiling.width), tiling.dtype, transforms=transforms),
        "result": plgpu.SMEM((tiling.height, tiling.width + PADDING), tiling.dtype),
        "arrived": plgpu.Barrier(num_barriers=tiling.stages),
    }

    def body(
        past: Any,
        chunk: Any,
        bounds: Any,
        residuals: Any,
        weights: Any,
        vectors: Any,
        out: Any,
        **scratch: Any,
    ) -> None:
        rest, run = threads.divide(lax.axis_index("block"), tiling.outputs // tiling.width)
        seat, band = threads.divide(rest, tiling.bands)
        row = jnp.minimum(band * tiling.height, tiling.rows - tiling.height)
        block = _Block(tiling, interpret, row, run * tiling.width, weights, **scratch)
        for tile in range(tiling.stages):
            block.fetch(np.int32(tile))
        limits = [bound[seat] - np.int32(offset) for bound in bounds]
        block.stage(None if past is None else past.at[seat], chunk.at[seat], before, stride, *limits)
        block.multiply()
        block.finish(after, [x.at[seat] for x in residuals], vectors, out.at[seat])

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((tiling.seats, tiling.rows, tiling.outputs), tiling.dtype),
        scratch_types=scratch,
        grid=(tiling.blocks,),
        grid_names=("block",),
        kernel_name="convolution",
        compiler_params=dataclasses.replace(threads.COMPILER_PARAMS, approx_math=True),
        interpret=threads.interpreter(interpret),
    )(*operands)


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block's work.

    Attributes:
        tiling: the sizes.
        interpret: whether the interpreter is running it.
        row, column: where its part of the result starts.
        weights: in device memory.
        window and the rest: shared memory. `commit_smem` is the barrier between its uses.
    """

    tiling: Tiling
    interpret: bool
    row: jax.Array
    column: jax.Array
    weights: Any
    window: Any
    tiles: Any
    result: Any
    arrived: Any

    def fetch(self, tile: Any) -> None:
        """Starts the copy of a tile of weights."""
        tiling, stage = self.tiling, lax.rem(tile, np.int32(self.tiling.stages))
        source = self.weights.at[pl.ds(tile * tiling.depth, tiling.depth), pl.ds(self.column, tiling.width)]
        plgpu.copy_gmem_to_smem(source, self.tiles.at[stage], self.arrived.at[stage])

    def stage(
        self, past: Any, chunk: Any, before: Formula, stride: int, first: jax.Array, stop: jax.Array
    ) -> None:
        """Fills the window. The chunk's frames from `first` to `stop` are in the signal."""
        tiling = self.tiling

        def move(
            source: Any, activation: Formula, start: int, pieces: Sequence[tuple[Any, Any, Any]]
        ) -> None:
            values = [threads.load(source.at[rows, columns], layout) for rows, columns, layout in pieces]
            for (rows, columns, layout), x in zip(pieces, values):
                along = functools.partial(plgpu.broadcasted_iota, jnp.int32, x.shape, layout=layout)
                frames = (self.row + (start + rows.start) + along(0)) * stride
                if stride > 1:
                    frames += lax.div(along(1) + columns.start, np.int32(tiling.inputs // stride))
                x = jnp.where((frames >= first) & (frames < stop), activation(x), jnp.zeros((), x.dtype))
                threads.store(self.window.at[pl.ds(tiling.past + start + rows.start, rows.size), columns], x)

        for piece in threads.dense_cover(tiling.height, tiling.inputs, _VALUES_AT_ONCE, tiling.inputs):
            move(chunk.at[pl.ds(self.row, tiling.height)], before, 0, [piece])
        if tiling.past:
            vector = min(8, max((tiling.inputs & -tiling.inputs) // threads.LANES, 1))
            pieces = threads.cover(tiling.past, tiling.inputs, vector)
            pl.when(self.row == 0)(lambda: move(past, Formula(), -tiling.past, pieces))
            if tiling.bands > 1:
                earlier = lambda: chunk.at[pl.ds(self.row - tiling.past, tiling.past)]
                pl.when(self.row > 0)(lambda: move(earlier(), before, -tiling.past, pieces))
        plgpu.commit_smem()

    def multiply(self) -> None:
        """Leaves the rounded sums in `result`."""
        tiling, starts = self.tiling, range(0, self.tiling.height, TILE)

        def add_tiles(*sums: Any) -> None:
            for total in sums if self.interpret else ():
                total[...] = jnp.zeros(total.shape, total.dtype)

            @pl.loop(np.int32(0), np.int32(tiling.tiles))
            def add(tile: jax.Array) -> None:
                stage = lax.rem(tile, np.int32(tiling.stages))
                tap, part = threads.divide(tile, tiling.inputs // tiling.depth)
                frames = self.window.at[
                    pl.ds(tap * tiling.dilation, tiling.height), pl.ds(part * tiling.depth, tiling.depth)
                ]
                lefts = [threads.load(frames.at[pl.ds(start, TILE)], plgpu.Layout.WGMMA) for start in starts]
                plgpu.barrier_wait(self.arrived.at[stage])
                self._multiply_add(sums, lefts, self.tiles.at[stage])
                if tiling.tiles > tiling.stages:
                    plgpu.commit_smem()
                    pl.when(tile + tiling.stages < tiling.tiles)(lambda: self.fetch(tile + tiling.stages))

            for start, total in zip(starts, sums):
                threads.store(
                    self.result.at[pl.ds(start, TILE), pl.ds(0, tiling.width)],
                    total[...].astype(tiling.dtype),
                )

        # The interpreter's matrix unit takes no operand from registers.
        memory = plgpu.SMEM if self.interpret else plgpu.ACC
        pl.run_scoped(add_tiles, *[memory((TILE, tiling.width), jnp.float32)] * len(starts))
        plgpu.commit_smem()

    def finish(self, after: Formula, residuals: Sequence[Any], vectors: Sequence[Any], out: Any) -> None:
        """Reads the sums back by whole rows, so that device memory is read and written in long runs."""
        own = lambda ref: ref.at[pl.ds(self.row, self.tiling.height), pl.ds(self.column, self.tiling.width)]
        for rows, columns, layout in threads.dense_cover(
            self.tiling.height, self.tiling.width, _VALUES_AT_ONCE // 2, self.tiling.outputs // self.tiling.up
        ):
            y, *others = (
                threads.load(ref.at[rows, columns], layout) for ref in (self.result, *map(own, residuals))
            )
            for ref in vectors:
                # The phases of a transposed convolution lie side by side, and share a vector.
                start = lax.rem(self.column + columns.start, np.int32(ref.shape[0]))
                x = threads.load(ref.at[pl.ds(start, columns.size)], layout.reduce((0,)))
                others.append(plgpu.layout_cast(lax.broadcast_in_dim(x, y.shape, (1,)), layout))
            threads.store(own(out).at[rows, columns], after(y, *others))

    def _multiply_add(self, sums: Sequence[Any], lefts: Sequence[jax.Array], right: Any) -> None:
        for total, left in zip(sums, lefts):
            if self.interpret:
                total[...] += jnp.dot(
                    left.astype(jnp.float32), right[...].astype(jnp.float32), precision="highest"
                )
            else:
                plgpu.wgmma(total, left, right)
        if not self.interpret:
            plgpu.wgmma_wait(0)
