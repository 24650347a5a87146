"""Row look-up in a read-only table.

`ring` is `[lanes, *data]`, usually one lane that every seat shares. The one row is the int32 indices.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jpulse.pallas.copy_limits import copy_obstacle
from jpulse.pallas.primitive import Kernel


def twin(
    ring: jax.Array, lanes: jax.Array, rows: tuple[jax.Array], shared: Any, *, axis: int
) -> tuple[jax.Array, jax.Array]:
    """The op in plain JAX."""
    (indices,) = rows
    lane = jnp.maximum(lanes, 0).reshape(-1, *[1] * (indices.ndim - 1))
    rows_at = ring.at[lane, *[slice(None)] * axis, indices]
    if ring.dtype == jnp.bfloat16:
        size = ring.shape[1 + axis]
        missing = jnp.expand_dims((indices < -size) | (indices >= size), range(2 - ring.ndim, 0))
        out = _nan_where(missing, rows_at.get(mode="clip"))
    else:
        out = rows_at.get(mode="fill")
    # The index arrays' axes come first; all but the seat's belong where `axis` was.
    own = range(1, indices.ndim)
    return ring, jnp.moveaxis(out, own, [axis + i for i in own])


@jax.custom_jvp
def _nan_where(missing: jax.Array, x: jax.Array) -> jax.Array:
    """Sets bits, since XLA's CPU backend selects bfloat16 through float32 and loses subnormals on the way."""
    return (x.view(jnp.uint16) | missing.astype(jnp.uint16) * jnp.uint16(0x7FC0)).view(x.dtype)


_nan_where.defjvps(None, lambda tangent, _, missing, x: jnp.where(missing, 0, tangent))


def pallas(
    ring: jax.Array, lanes: jax.Array, rows: tuple[jax.Array], shared: Any, *, interpret: bool, axis: int
) -> tuple[jax.Array, jax.Array]:
    """The op as one batch of copies, a run for each index."""
    from jpulse.pallas import copy_kernel  # Pallas is slow to import, and a CPU never needs it.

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


def unsupported(ring: Any, lanes: Any, rows: Any, shared: Any, *, axis: int) -> str | None:
    """Why the kernel cannot serve these shapes."""
    return copy_obstacle(ring.dtype, _result_size(ring, rows[0], axis))


def slower(ring: Any, lanes: Any, rows: Any, shared: Any, *, axis: int) -> str | None:
    """Why the twin is the better default. The limits are where the two cross on an H100."""
    if math.prod(ring.shape[2 + axis :]) < 128:
        return "XLA is faster on rows of fewer than 128 elements"
    if _result_size(ring, rows[0], axis) * ring.dtype.itemsize < 2**20:
        return "XLA is as fast on a small result"
    return None


def _result_size(ring: Any, indices: Any, axis: int) -> int:
    return math.prod(ring.shape[1:]) // ring.shape[1 + axis] * indices.size


GATHER = Kernel("gather", twin, pallas, unsupported, slower, writes=False)
