"""The delay line as one batch of copies."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jpulse.pallas import copy_kernel, threads


def launch(
    ring: jax.Array,
    lanes: jax.Array,
    rows: Any,
    *,
    interpret: bool,
    axis: int,
    lags: tuple[int, ...],
    frames: int,
) -> tuple[jax.Array, jax.Array]:
    """Frames of this chunk come from the chunk, so none waits for another."""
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
