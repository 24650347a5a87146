"""Row look-up as one batch of copies."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jpulse.pallas import copy_kernel


def launch(
    ring: jax.Array, lanes: jax.Array, rows: tuple[jax.Array], *, interpret: bool, axis: int
) -> tuple[jax.Array, jax.Array]:
    """A run for each index."""
    (indices,), (tables, *data) = rows, ring.shape
    outer, size, length = math.prod(data[:axis]), data[axis], math.prod(data[axis + 1 :])
    grid = (len(indices), outer, math.prod(indices.shape[1:]))

    def locate(refs: Any, seat: Any, row: Any, i: Any) -> Any:
        table, lanes, indices, out = refs
        lane = jnp.maximum(lanes[seat], 0) if tables > 1 else 0
        index = indices[seat, i]
        index = jnp.where(index < 0, index + size, index)
        within = jnp.minimum(jnp.maximum(index, 0), size - 1)
        return table.at[lane, row, within], out.at[seat, row, i], index == within

    fill = math.nan if jnp.issubdtype(ring.dtype, jnp.floating) else jnp.iinfo(ring.dtype).min
    runs = copy_kernel.Runs(grid, length, length, locate, fill)
    operands = ring.reshape(tables, outer, size, length), lanes, indices.reshape(len(indices), -1)
    out = copy_kernel.copy(
        [runs], operands, jax.ShapeDtypeStruct((*grid, length), ring.dtype), "gather", interpret
    )
    return ring, out.reshape(len(indices), *data[:axis], *indices.shape[1:], *data[axis + 1 :])
