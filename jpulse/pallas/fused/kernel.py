"""The kernel of a fused region.

A block takes a few frames. With a convolution it takes all of a seat's, so that it can shift the history in
place.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse.pallas import threads
from jpulse.pallas.fused import block as blocks
from jpulse.pallas.fused.region import Region

_BLOCK_VALUES = 2048  # Of a result. More frames share a block's weights, but take more registers.
_ENOUGH_BLOCKS = 1024


# Layers that differ only in `starts` share one kernel.
@functools.partial(jax.jit, static_argnames=("interpret", "region", "frames"))
def launch(
    ring: jax.Array,
    lanes: jax.Array,
    rows: Any,
    shared: Any,
    starts: Any,
    *,
    interpret: bool,
    region: Region,
    frames: int,
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """The ring with its new history, and the results."""
    operands = [x.astype(jnp.float32) if x.dtype == bool else x for x in (*rows, *shared)]
    needed = blocks.needed_operands(region)
    rows, shared = (
        {i: operands[i] for i in needed if (i < region.rows) == is_row} for is_row in (True, False)
    )
    pool = (
        jax.new_ref(ring.reshape(len(ring), *region.jaxpr.in_avals[0].shape)) if region.has_history else None
    )
    own = frames if region.has_history else _frames_in_block(region, len(lanes) * frames)
    rows = rows if region.has_history else {i: x.reshape(-1, own, x.shape[-1]) for i, x in rows.items()}
    count, layout = len(lanes) * frames // own, blocks.row_layout(blocks.widest_vector(region))

    def body(lanes: Any, rows: Any, shared: Any, starts: Any, *outs: Any) -> None:
        index = lax.axis_index("block")
        outs, first = (
            tuple(ref.at[index] for ref in outs),
            lambda i: 0 if starts is None else starts[i - region.rows],
        )
        sources = {i: blocks.in_memory(ref.at[index], layout) for i, ref in rows.items()}
        sources |= {i: blocks.in_memory(ref, layout, first(i)) for i, ref in shared.items()}
        if pool is None:
            block = blocks.Block(region, sources, None, layout)
            if count < _ENOUGH_BLOCKS // 2:
                block.load_weights()
            block.emit(range(own), outs)
        else:
            lane = lanes[index]
            history = pool.at[jnp.maximum(lane, 0)]
            block = blocks.Block(region, sources, blocks.in_memory(history, layout), layout)
            block.load_weights()
            block.convolve(outs)
            block.shift(history, lane >= 0)

    ys = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct((count, own, y.shape[1]), y.dtype) for y in region.results],
        grid=(count,),
        grid_names=("block",),
        kernel_name="fused",
        compiler_params=blocks.compiler_params(blocks.may_approximate(region)),
        interpret=threads.interpreter(interpret),
    )(None if pool is None else lanes, rows, shared, starts)
    ys = [y.reshape(len(lanes), frames, -1) for y in ys]
    return ring if pool is None else jax.freeze(pool).reshape(ring.shape), ys


def _frames_in_block(region: Region, frames: int) -> int:
    most = min(_BLOCK_VALUES // region.results[0].shape[1], frames // _ENOUGH_BLOCKS, 8)
    return max(n for n in range(1, max(most, 1) + 1) if frames % n == 0)
