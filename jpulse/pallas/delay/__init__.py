"""The delay line on a ring of chunks: write this chunk's slot, and read windows of earlier frames.

`ring` is `[lanes, slots, ...]`, a chunk in each slot, with time on the chunk's `axis`. The rows are `head`,
the slot that the chunk takes, and the chunk. Window `i` has `frames` frames and begins `lags[i]` frames
before the chunk. The ring has a slot to spare, so no window reads what `head` held.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse import _tuning
from jpulse.pallas.copy_limits import why_not_copied
from jpulse.pallas.primitive import Kernel, is_one_stream

Rows = tuple[jax.Array, jax.Array]


def twin(
    ring: jax.Array,
    lanes: jax.Array,
    rows: Rows,
    shared: Any,
    *,
    axis: int,
    lags: tuple[int, ...],
    frames: int,
) -> tuple[jax.Array, jax.Array]:
    """The op in plain JAX."""
    head, x = rows
    slots, pulse = ring.shape[1], x.shape[1 + axis]
    flat, alone = x.reshape(len(x), *ring.shape[2:]), is_one_stream(lanes)
    if alone:
        ring = lax.dynamic_update_index_in_dim(ring, flat, head[0], 1, allow_negative_indices=False)
    else:
        ring = ring.at[lanes, head].set(flat, mode="drop", unique_indices=True, wrap_negative_indices=False)
    # Without this, XLA repeats a single seat's write inside the read, on a copy of the ring.
    ring = lax.optimization_barrier(ring)

    def window(lag: int) -> jax.Array:
        first, skip = divmod(-lag, pulse)
        count = -(-(skip + frames) // pulse)
        slot = head[:, None] + first + jnp.arange(count, dtype=head.dtype)[None]
        slot = jnp.where(slot < 0, slot + slots, slot)
        if first == 0:
            chunks = flat
        elif alone and count == 1:
            chunks = lax.dynamic_index_in_dim(ring, slot[0, 0], 1, allow_negative_indices=False)
        else:
            chunks = ring.at[lanes[:, None], slot].get(mode="clip", wrap_negative_indices=False)
        chunks = chunks.reshape(*slot.shape, *x.shape[1:])
        joined = lax.collapse(jnp.moveaxis(chunks, 1, 1 + axis), 1 + axis, 3 + axis)
        return lax.slice_in_dim(joined, skip, skip + frames, axis=1 + axis)

    y = jnp.stack([window(lag) for lag in lags], 1)
    return ring, jnp.where(jnp.expand_dims(lanes >= 0, range(1, y.ndim)), y, jnp.zeros_like(y))


def pallas(ring: jax.Array, lanes: jax.Array, rows: Any, shared: Any, **static: Any) -> tuple[jax.Array, Any]:
    """The op as one launch."""
    from jpulse.pallas.delay import kernel  # Pallas is slow to import, and a CPU never needs it.

    return kernel.launch(ring, lanes, rows, **static)


def unsupported(
    ring: Any, lanes: Any, rows: Any, shared: Any, *, axis: int, lags: tuple[int, ...], frames: int
) -> str | None:
    """Why the kernel cannot serve these shapes."""
    x = rows[1]
    return why_not_copied(x.dtype, x.size + x.size // x.shape[1 + axis] * len(lags) * frames)


def slower(
    ring: Any, lanes: Any, rows: Any, shared: Any, *, axis: int, lags: tuple[int, ...], frames: int
) -> str | None:
    """Why the twin is the better default."""
    x = rows[1]
    pulse, frame = x.shape[1 + axis], math.prod(x.shape[2 + axis :]) * x.dtype.itemsize
    if x.size // pulse * x.dtype.itemsize * (pulse + len(lags) * frames) < _tuning.DELAY_LEAST_BYTES:
        return "XLA is as fast on a small batch"
    if len(lags) > 1:
        return "XLA fuses several taps with what reads them"
    if x.dtype.itemsize == 2 and pulse * frame < _tuning.DELAY_LEAST_NARROW_CHUNK_BYTES:
        return "XLA is faster on narrow chunks"
    if x.dtype.itemsize == 4 and math.gcd(pulse, frames, *lags) * frame % _tuning.DELAY_WIDE_ALIGNMENT_BYTES:
        return "XLA is as fast on 32-bit chunks that do not fill the kernel's widest loads"
    return None


DELAY = Kernel("delay", twin, pallas, unsupported, slower)
