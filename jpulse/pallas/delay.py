"""The delay line on a ring of chunks: write this chunk's slot, and read windows of earlier frames.

`ring` is `[lanes, slots, ...]`, a chunk in each slot, with time on the chunk's `axis`. The rows are `head`,
the slot that the chunk takes, and the chunk. Window `i` has `frames` frames and begins `lags[i]` frames
before the chunk. The ring has a slot to spare, so no window reads what `head` held.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse.pallas.copy_limits import copy_obstacle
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


def pallas(
    ring: jax.Array,
    lanes: jax.Array,
    rows: Rows,
    shared: Any,
    *,
    interpret: bool,
    axis: int,
    lags: tuple[int, ...],
    frames: int,
) -> tuple[jax.Array, jax.Array]:
    """The op as one batch of copies. Frames of this chunk come from the chunk, so none waits for another."""
    from jpulse.pallas import copy_kernel, threads  # Pallas is slow to import, and a CPU never needs it.

    head, x = rows
    (seats, *chunk), slots = x.shape, ring.shape[1]
    outer, pulse, frame = math.prod(chunk[:axis]), chunk[axis], math.prod(chunk[axis + 1 :])
    size = pulse * frame
    pool = jax.new_ref(ring.reshape(len(ring), slots, outer, size))

    def write(refs: Any, seat: Any, row: Any) -> Any:
        lanes, head, x, _ = refs
        lane = lanes[seat]
        return x.at[seat, row], pool.at[jnp.maximum(lane, 0), head[seat], row], lane >= 0

    def read(window: int, at: int, length: int, first: int, skip: int, refs: Any, *point: Any) -> Any:
        (lanes, head, x, out), (seat, row, step) = refs, point
        lane = lanes[seat]
        if first == 0:
            source = x.at[seat, row]
        else:
            _, slot = threads.divide(head[seat] + (slots + first) + step, slots)
            source = pool.at[jnp.maximum(lane, 0), slot, row]
        target = out.at[seat, window, row, jax.ds(at + step * size, length)]
        return source.at[jax.ds(skip, length)], target, lane >= 0

    work = [copy_kernel.Runs((seats, outer), size, size, write, None)]
    for window, lag in enumerate(lags):
        for start, count, length in _stretches(lag, frames, pulse):
            first, skip = divmod(start, pulse)
            locate = functools.partial(
                read, window, (start + lag) * frame, length * frame, first, skip * frame
            )
            alignment = math.gcd(pulse, frames, lag) * frame
            work.append(copy_kernel.Runs((seats, outer, count), length * frame, alignment, locate, 0))
    out = jax.ShapeDtypeStruct((seats, len(lags), outer, frames * frame), x.dtype)
    y = copy_kernel.copy(work, (lanes, head, x.reshape(seats, outer, size)), out, "delay", interpret)
    shape = (seats, len(lags), *chunk[:axis], frames, *chunk[axis + 1 :])
    return jax.freeze(pool).reshape(ring.shape), y.reshape(shape)


def _stretches(lag: int, frames: int, pulse: int) -> list[tuple[int, int, int]]:
    """Cuts a window into `(first frame, slots, frames in each)`. Frame 0 is the first of this chunk."""
    start, stop, stretches = -lag, frames - lag, []
    while start < stop:
        length = min(pulse - start % pulse, stop - start)
        count = min(stop, 0) // pulse - start // pulse if length == pulse and start < 0 else 1
        stretches.append((start, count, length))
        start += count * length
    return stretches


def unsupported(
    ring: Any, lanes: Any, rows: Any, shared: Any, *, axis: int, lags: tuple[int, ...], frames: int
) -> str | None:
    """Why the kernel cannot serve these shapes."""
    x = rows[1]
    return copy_obstacle(x.dtype, x.size + x.size // x.shape[1 + axis] * len(lags) * frames)


def slower(
    ring: Any, lanes: Any, rows: Any, shared: Any, *, axis: int, lags: tuple[int, ...], frames: int
) -> str | None:
    """Why the twin is the better default. The limits are where the two cross on an H100."""
    x = rows[1]
    pulse, frame = x.shape[1 + axis], math.prod(x.shape[2 + axis :]) * x.dtype.itemsize
    if x.size // pulse * x.dtype.itemsize * (pulse + len(lags) * frames) < 2**25:
        return "XLA is as fast on a small batch"
    if len(lags) > 1:
        return "XLA fuses several taps with what reads them"
    if x.dtype.itemsize == 2 and pulse * frame < 512:
        return "XLA is faster on narrow chunks"
    if x.dtype.itemsize == 4 and math.gcd(pulse, frames, *lags) * frame % 2048:
        return "XLA is as fast on 32-bit chunks that do not fill the kernel's widest loads"
    return None


DELAY = Kernel("delay", twin, pallas, unsupported, slower)
