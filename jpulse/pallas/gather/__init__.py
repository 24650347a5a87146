"""Row look-up in a read-only table.

`ring` is `[lanes, *data]`, usually one lane that every seat shares. The one row is the int32 indices.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jpulse import _tuning
from jpulse.pallas.copy_limits import why_not_copied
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


def pallas(ring: jax.Array, lanes: jax.Array, rows: Any, shared: Any, **static: Any) -> tuple[jax.Array, Any]:
    """The op as one launch."""
    from jpulse.pallas.gather import kernel  # Pallas is slow to import, and a CPU never needs it.

    return kernel.launch(ring, lanes, rows, **static)


def unsupported(ring: Any, lanes: Any, rows: Any, shared: Any, *, axis: int) -> str | None:
    """Why the kernel cannot serve these shapes."""
    return why_not_copied(ring.dtype, _result_size(ring, rows[0], axis))


def slower(ring: Any, lanes: Any, rows: Any, shared: Any, *, axis: int) -> str | None:
    """Why the twin is the better default."""
    if math.prod(ring.shape[2 + axis :]) < _tuning.GATHER_LEAST_ROW:
        return f"XLA is faster on rows of fewer than {_tuning.GATHER_LEAST_ROW} elements"
    if _result_size(ring, rows[0], axis) * ring.dtype.itemsize < _tuning.GATHER_LEAST_BYTES:
        return "XLA is as fast on a small result"
    return None


def _result_size(ring: Any, indices: Any, axis: int) -> int:
    return math.prod(ring.shape[1:]) // ring.shape[1 + axis] * indices.size


GATHER = Kernel("gather", twin, pallas, unsupported, slower, writes=False)
