"""The work between two matrix products, as one op: sums, norms, activations and a depthwise convolution.

XLA gives such a run a launch for each result, and makes a convolution's window before it reads it. The op's
rows are `[seats, frames, width]`, its shared operands are flat, and its ring is the convolution's history,
oldest frame first. If the weights are packed, each shared operand is a buffer, and `starts` says where in it
the operand begins.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jpulse import _tuning
from jpulse.pallas.fused.region import REDUCTIONS, Region
from jpulse.pallas.primitive import Kernel, is_one_stream, read_lanes, write_lanes

Starts = tuple[int, ...] | None


def twin(
    ring: jax.Array,
    lanes: jax.Array,
    rows: Any,
    shared: Any,
    *,
    region: Region,
    frames: int,
    starts: Starts = None,
) -> tuple[jax.Array, list[jax.Array]]:
    """The op in plain JAX."""
    if starts:
        shared = [lax.slice_in_dim(x, i, i + n) for x, i, n in zip(shared, starts, region.shared_widths)]
    evaluate = lambda *own: jaxpr_as_fun(region.jaxpr)(*own, *(x[None] for x in shared))
    if not region.has_history:
        results = jax.vmap(evaluate)(*(x.reshape(-1, 1, x.shape[-1]) for x in rows))
        return ring, [y.reshape(len(lanes), frames, y.shape[-1]) for y in results]

    def seats(history: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        shifted, *results = jax.vmap(evaluate)(
            history.reshape(len(history), *region.jaxpr.in_avals[0].shape), *rows
        )
        return shifted.reshape(history.shape), results

    if is_one_stream(lanes):
        return seats(ring)
    seated = jnp.expand_dims(lanes >= 0, range(1, ring.ndim))
    # Without the barrier, XLA may copy the ring so as to read it after the write.
    ring, history = lax.optimization_barrier((ring, read_lanes(ring, lanes)))
    history, results = seats(jnp.where(seated, history, 0))
    return write_lanes(ring, lanes, history), results


def pallas(
    ring: jax.Array, lanes: jax.Array, rows: Any, shared: Any, *, starts: Starts = None, **static: Any
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """The op as one launch."""
    from jpulse.pallas.fused import kernel  # Pallas is slow to import, and a CPU never needs it.

    return kernel.launch(ring, lanes, rows, shared, np.array(starts, np.int32) if starts else None, **static)


def unsupported(
    ring: Any, lanes: Any, rows: Any, shared: Any, *, region: Region, frames: int, **_: Any
) -> str | None:
    """Why the kernel cannot serve these shapes. Regions are made to fit, so only the batch may not."""
    widest = max(math.prod(x.shape[1:]) for x in (*region.jaxpr.in_avals, *region.results))
    return "the kernel takes under 2**31 elements" if lanes.size * frames * widest >= 2**31 else None


def slower(
    ring: Any, lanes: Any, rows: Any, shared: Any, *, region: Region, frames: int, **_: Any
) -> str | None:
    """Why the twin is the better default."""
    width, itemsize = region.results[0].shape[1], region.results[0].dtype.itemsize
    if region.has_history:
        is_long = frames > _tuning.FUSED_LONG_FRAMES and frames * width > _tuning.FUSED_LONG_VALUES
        is_few = lanes.size < _tuning.FUSED_FEW_SEATS
        return "XLA spreads a few long chunks over more of the GPU" if is_long and is_few else None
    if not region.uses(*REDUCTIONS) and width * itemsize < _tuning.FUSED_LEAST_ELEMENTWISE_BYTES:
        return "XLA is as fast at elementwise work on narrow frames"
    return None


FUSED = Kernel("fused", twin, pallas, unsupported, slower, writes=False, many_results=True)
FUSED_WITH_HISTORY = Kernel("fused_with_history", twin, pallas, unsupported, slower, many_results=True)
