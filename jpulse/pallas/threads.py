"""How the 128 threads of a block share arrays whose sizes and offsets are not round."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse._jax_internals import ANY_LAYOUT

WARPS, LANES = 4, 32
WIDEST_LOAD = 16  # Bytes.

# The kernels name every register layout and place every barrier themselves.
COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
)


def power_of_two_within(n: int) -> int:
    """The greatest power of two that is at most `n`."""
    return 1 << (n.bit_length() - 1)


def spans(n: int, unit: int) -> list[Any]:
    """Slices of whole units that cover `n >= unit` elements. There are no masks, so the last one overlaps."""
    return [pl.ds(0, n - n % unit)] + [pl.ds(n - unit, unit)] * (n % unit > 0)


def layout(tile: tuple[int, ...], warp_tile: tuple[int, ...], vector: int = 1) -> Any:
    """Gives each warp a `warp_tile` of `tile`, and each lane `vector` neighbours. Spare threads repeat work.

    Only the first axis is split among warps, and only the last among lanes. One element needs no layout.
    """
    if math.prod(tile) == 1:
        return None
    rank = len(tile)
    warps, lanes = tile[0] // warp_tile[0], warp_tile[-1] // vector
    return plgpu.Layout.TILED(
        plgpu.Tiling((tile, warp_tile, (vector,))),
        # With an axis that is replicated just once, Mosaic's reductions leave out half of the warps.
        warp_dims=(-2 * rank - 1, *[plgpu.Replicated(WARPS // warps)] * (warps < WARPS)),
        # Ending on a replicated axis also keeps Mosaic from choosing ldmatrix, which needs aligned rows.
        lane_dims=(-2, plgpu.Replicated(LANES // lanes)),
        vector_dim=-1,
        **ANY_LAYOUT,
    )


def load(ref: Any, layout: Any) -> jax.Array:
    """Reads `ref` into registers, whatever its strides."""
    if layout is None:
        return lax.broadcast(ref[(0,) * len(ref.shape)], ref.shape)
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: jax.Array) -> None:
    """Writes `value` to `ref`, whatever its strides."""
    if hasattr(plgpu, "store"):  # From jax 0.12, assignment refuses a narrow or strided transfer.
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def copy_flat(source: Any, target: Any, interpret: bool) -> None:
    """Copies a contiguous array of at least 128 elements, with wide loads that run across its rows."""
    if interpret:  # The interpreter cannot reshape a ref.
        target[...] = source[...]
        return
    size, count = math.prod(source.shape), WARPS * LANES
    vector = min(math.gcd(size, WIDEST_LOAD // source.dtype.itemsize), power_of_two_within(size // count))
    shares = layout((vector * count,), (vector * LANES,), vector)
    for span in spans(size, vector * count):
        store(target.reshape(size).at[span], load(source.reshape(size).at[span], shares))


def zeros(shape: tuple[int, ...], dtype: Any, layout: Any) -> jax.Array:
    """Zeros in registers."""
    x = lax.full(shape, 0, dtype)
    return x if layout is None else plgpu.layout_cast(x, layout)


def divide(x: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of an int32 that is not negative, without the corrections for sign."""
    divisor = np.int32(n)
    return lax.div(x, divisor), lax.rem(x, divisor)


def interpreter(interpret: bool) -> Any:
    """The `interpret` argument of a kernel."""
    return plgpu.InterpretGPUParams() if interpret else None


def piece_size(columns: int) -> int:
    return min(LANES, power_of_two_within(columns))


def cover(rows: int, columns: int, vector: int = 1) -> list[tuple[Any, Any, Any]]:
    """Slices that cover a matrix, each with a layout: a row for each warp, `vector` columns for each lane."""
    warps, unit = min(WARPS, power_of_two_within(rows)), piece_size(columns) * vector
    shares = layout((warps, unit), (1, unit), vector)
    return [(r, c, shares) for r in spans(rows, warps) for c in spans(columns, unit)]


def dense_cover(rows: int, columns: int, most: int, period: int) -> list[tuple[Any, Any, Any]]:
    """The same with 8 columns for each lane, in pieces of about `most` elements.

    `rows` is a multiple of 64. No piece crosses a multiple of `period` columns, itself a multiple of 16.
    """
    unit = math.gcd(columns, period, 8 * LANES)
    warp_rows = 8 * LANES // unit
    tiling = plgpu.Tiling(((WARPS * warp_rows, unit), (warp_rows, unit), (8,)))
    shares = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1, **ANY_LAYOUT)
    height = min(max(most // unit, WARPS * warp_rows), rows)
    return [
        (pl.ds(r, height), pl.ds(c, unit), shares)
        for r in range(0, rows, height)
        for c in range(0, columns, unit)
    ]
