"""Applies the chain rule so that a broadcast operand's gradient is summed with no full-size temporary."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jpulse._marks import converting

_PIECES = 16
# Below this many elements a temporary costs less than the pieces do.
_LARGE = 2**14

Shape = tuple[int, ...]


def chain_rule(df: Callable, saved: Sequence[Array], tangent: Array, shape: Shape, dtype: np.dtype) -> Array:
    """`df(*saved) * tangent`, with the given shape and dtype.

    Its transpose is a product and then a sum. XLA fuses the two on a GPU, but on the CPU only if `df`
    needs no arithmetic. There the product is joined from pieces that share one tangent, which
    transposes to adding up the pieces in one fused pass.
    """
    slope = df(*saved)
    whole = lambda tangent: _times(slope, jnp.broadcast_to(tangent, shape), dtype)
    size = math.prod(shape)
    # Pieces are cut to fit one shape, while pulsify needs a rule that holds at every length.
    any_length = converting.value is not None or jax.export.is_symbolic_dim(size)
    fuses = slope.ndim == 0 or any(slope is x for x in saved)
    if any_length or fuses or size < max(_LARGE, 2 * tangent.size):
        return whole(tangent)
    in_pieces = lambda tangent: _in_pieces(df, saved, tangent, shape, dtype)
    return lax.platform_dependent(tangent, cpu=in_pieces, default=whole)


def _times(slope: Array, tangent: Array, dtype: np.dtype) -> Array:
    product = jnp.where(slope, tangent, 0) if slope.dtype == bool else slope.astype(tangent.dtype) * tangent
    return product.astype(dtype)


def _in_pieces(df: Callable, saved: Sequence[Array], tangent: Array, shape: Shape, dtype: np.dtype) -> Array:
    tangent, *saved = (lax.broadcast_to_rank(x, len(shape)) for x in (tangent, *saved))
    axis = max(range(len(shape)), key=lambda axis: shape[axis] // tangent.shape[axis])
    count = min(_PIECES, shape[axis])
    width, rest = divmod(shape[axis], count)
    spread = lambda width: jnp.broadcast_to(tangent, (*shape[:axis], width, *shape[axis + 1 :]))

    def piece(start: int, tangent: Array) -> Array:
        stop = start + tangent.shape[axis]
        parts = [x if x.shape[axis] == 1 else lax.slice_in_dim(x, start, stop, axis=axis) for x in saved]
        return _times(df(*parts), tangent, dtype)

    # The barrier keeps XLA from taking the fused pass apart to serve the sum that follows it.
    shared = lax.optimization_barrier(spread(width))
    pieces = [piece(i * width, shared) for i in range(count)]
    return jnp.concatenate([*pieces, piece(count * width, spread(rest))], axis)
