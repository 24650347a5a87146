"""One launch that copies many runs of elements whose addresses are found on the device.

A run is cut into tiles, each a few loads for every thread. The last tile overlaps the one before, so any
length and alignment will do. A block has several tiles in flight, from one run or from many.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse.pallas import threads

_THREADS = threads.WARPS * threads.LANES
_TILE_BYTES = 2048  # Enough to pay for finding a tile's addresses, which every warp does.
_BLOCK_BYTES = 8192
_LOADS_IN_FLIGHT = 16
_ENOUGH_BLOCKS = 1024  # A small copy is spread thin, so that every multiprocessor has a share.


@dataclasses.dataclass(frozen=True)
class Runs:
    """A grid of runs of equal length.

    Attributes:
        grid: its shape.
        length: elements in a run.
        alignment: divides the length and every run's offset in its source and its target.
        locate: from the kernel's refs and a point of the grid to `(source, target, live)`: two refs of
            `length` elements and a bool. The source is read even when the run is not live.
        fill: what the target of a run that is not live gets, or None to leave it alone.
    """

    grid: tuple[int, ...]
    length: int
    alignment: int
    locate: Callable[..., tuple[Any, Any, jax.Array]]
    fill: Any


def copy(
    work: Sequence[Runs], operands: Sequence[jax.Array], out: Any, name: str, interpret: bool
) -> jax.Array:
    """Copies all of `work`, in any order. Its refs are those of `operands`, then that of the result `out`."""
    parts = [_plan(runs, out.dtype) for runs in work]

    def body(*refs: Any) -> None:
        block, first = lax.axis_index("block"), 0
        for blocks, serve in parts:
            pl.when((block >= first) & (block < first + blocks))(
                functools.partial(serve, refs, block - first)
            )
            first += blocks

    return plgpu.kernel(
        body,
        out_type=out,
        grid=(sum(blocks for blocks, _ in parts),),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=threads.COMPILER_PARAMS,
        interpret=threads.interpreter(interpret),
    )(*operands)


def _plan(runs: Runs, dtype: Any) -> tuple[int, Callable[[Any, jax.Array], None]]:
    """How many blocks `runs` needs, and the work of one."""
    vector, unit = _load_size(runs, dtype.itemsize)
    layout = threads.layout((unit,), (max(unit // threads.WARPS, vector),), vector)
    units = pl.cdiv(runs.length, unit)
    parts = 1 if units <= _LOADS_IN_FLIGHT // 2 else pl.cdiv(units * unit * dtype.itemsize, _TILE_BYTES)
    loads = pl.cdiv(units, parts)
    size = min(loads * unit, runs.length)
    grid = (*runs.grid, pl.cdiv(runs.length, size))
    tiles = math.prod(grid)
    depth = min(_BLOCK_BYTES // (size * dtype.itemsize), _LOADS_IN_FLIGHT // loads)
    depth = max(1, min(depth, pl.cdiv(tiles, _ENOUGH_BLOCKS)))

    def find(refs: Any, tile: jax.Array) -> list[tuple[Any, Any, jax.Array]]:
        *point, part = _unravel(jnp.minimum(tile, tiles - 1), grid)
        source, target, live = runs.locate(refs, *point)
        start = jnp.minimum(part * size, runs.length - size)
        spans = [pl.ds(start + span.start, span.size) for span in threads.spans(size, unit)]
        return [(source.at[span], target.at[span], live) for span in spans]

    def serve(refs: Any, block: jax.Array) -> None:
        found = [piece for i in range(depth) for piece in find(refs, block * depth + i)]
        values = [threads.load(source, layout) for source, _, _ in found]
        for (_, target, live), value in zip(found, values):
            if runs.fill is None:
                pl.when(live)(functools.partial(threads.store, target, value))
            else:
                threads.store(target, jnp.where(live, value, jnp.array(runs.fill, dtype)))

    return pl.cdiv(tiles, depth), serve


def _load_size(runs: Runs, itemsize: int) -> tuple[int, int]:
    """Elements per thread and per block in one load: the widest that copies little of a run twice."""
    vector = math.gcd(runs.alignment, threads.WIDEST_LOAD // itemsize)
    while vector > 1 and -runs.length % (vector * _THREADS) > runs.length // 4:
        vector //= 2
    unit = min(vector * _THREADS, threads.power_of_two_within(runs.length))
    return max(unit // _THREADS, 1), unit


def _unravel(index: jax.Array, shape: Sequence[int]) -> list[jax.Array]:
    point = []
    for size in shape[:0:-1]:
        index, coordinate = threads.divide(index, size)
        point.append(coordinate)
    return [index, *point[::-1]]
