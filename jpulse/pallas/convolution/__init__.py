"""A dense convolution of a history and a chunk, with an activation before it and a bias and residuals after.

The op's rows are the history, the chunk before its activation, the bounds `first` and `stop`, and then the
residuals. Frame `i` of the chunk is in the signal if `first <= i + offset < stop`. The shared operands are
the kernel `[steps, in, up, out]`, and then vectors with a value for each output. It has no ring.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse import _tuning
from jpulse.pallas.convolution.formula import Formula, per_channel
from jpulse.pallas.convolution.products import Taps, as_products
from jpulse.pallas.convolution.tiling import Tiling
from jpulse.pallas.primitive import Kernel


class Work(NamedTuple):
    """`after(convolution of before(frames), *residuals, *vectors)`."""

    taps: Taps
    before: Formula
    after: Formula


def twin(
    ring: jax.Array, lanes: jax.Array, rows: Any, shared: Any, *, work: Work, offset: int
) -> tuple[jax.Array, jax.Array]:
    """The op in plain JAX."""
    (past, chunk, first, stop, *residuals), (kernel, *vectors) = rows, shared

    def inside(x: jax.Array, start: int) -> jax.Array:
        frames = jnp.arange(start + offset, start + offset + x.shape[1], dtype=np.int32)[None]
        return jnp.where(((first[:, None] <= frames) & (frames < stop[:, None]))[:, :, None], x, 0)

    # The inner mask keeps what lies outside the signal out of the gradients.
    window = inside(lax.concatenate([past, work.before(inside(chunk, 0))], 1), -past.shape[1])
    y = as_products(work.taps, window, kernel, chunk.dtype)
    return ring, work.after(y, *residuals, *per_channel(vectors, y.shape))


def _tiling(rows: Any, shared: Any, work: Work) -> Tiling:
    seats, frames, _ = rows[1].shape
    return Tiling.of(seats, frames, shared[0].shape, work.taps, rows[1].dtype)


def pallas(
    ring: jax.Array, lanes: jax.Array, rows: Any, shared: Any, *, interpret: bool, work: Work, offset: int
) -> tuple[jax.Array, jax.Array]:
    """The op as one launch."""
    from jpulse.pallas.convolution import kernel  # Pallas is slow to import, and a CPU never needs it.

    tiling, formulas = _tiling(rows, shared, work), (work.before, work.after)
    y = kernel.launch(tiling, work.taps.stride, offset, *formulas, rows, shared, interpret)
    return ring, y.reshape(len(y), -1, shared[0].shape[-1])


def unsupported(ring: Any, lanes: Any, rows: Any, shared: Any, *, work: Work, offset: int) -> str | None:
    """Why the kernel cannot serve these shapes."""
    return _tiling(rows, shared, work).unsupported()


def slower(ring: Any, lanes: Any, rows: Any, shared: Any, *, work: Work, offset: int) -> str | None:
    """Why the twin is the better default."""
    tiling = _tiling(rows, shared, work)
    weights = tiling.taps * tiling.inputs * tiling.width
    if tiling.blocks < _tuning.MULTIPROCESSORS and weights > _tuning.CONVOLUTION_MOST_LONE_WEIGHTS:
        return "XLA spreads a long sum on few frames over more of the GPU"
    return None


CONVOLUTION = Kernel("convolution", twin, pallas, unsupported, slower, writes=False, is_optional=True)
