"""Broadcasts a tangent so that its transpose, the sum that gives a gradient, needs no full-size temporary."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

_PIECES = 16
# Below this many elements a temporary costs less than the pieces do.
_LARGE = 2**14


def spread_tangent(
    tangent: jax.Array, shape: tuple[int, ...], derivative: Callable, saved: Sequence[jax.Array]
) -> jax.Array:
    """Broadcasts `tangent` to `shape`, where it is to be multiplied by `derivative(*saved)`.

    XLA fuses that product into the sum, except on the CPU when the derivative makes a comparison.
    There the tangent is joined from pieces, which transposes to adding slices: that does fuse.
    """
    whole = lambda t: jnp.broadcast_to(t, shape)
    size = math.prod(shape)
    if jax.export.is_symbolic_dim(size) or size < max(_LARGE, 2 * tangent.size):
        return whole(tangent)
    if not _compares(derivative, saved):
        return whole(tangent)
    return lax.platform_dependent(tangent, cpu=lambda t: _in_pieces(t, shape), default=whole)


def _compares(derivative: Callable, saved: Sequence[jax.Array]) -> bool:
    equations = jax.make_jaxpr(derivative)(*saved).eqns
    return any(out.aval.dtype == bool for equation in equations for out in equation.outvars)


def _in_pieces(tangent: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    tangent = lax.broadcast_to_rank(tangent, len(shape))
    axis = max(range(len(shape)), key=lambda axis: shape[axis] // tangent.shape[axis])
    count = min(_PIECES, shape[axis])
    piece, rest = (
        jnp.broadcast_to(tangent, (*shape[:axis], extent, *shape[axis + 1 :]))
        for extent in divmod(shape[axis], count)
    )
    # The barrier keeps XLA from moving the additions back out of the fusion.
    return jnp.concatenate([lax.optimization_barrier(piece)] * count + [rest], axis)
