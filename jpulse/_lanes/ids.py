"""Lane numbers: bad ones are refused when concrete, and become empty seats when traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Up to here, comparing all pairs is one small fused loop, which beats a sort.
_MOST_PAIRWISE = 256


def as_array(ids: Any) -> Any:
    """A NumPy array if the values can be read here, else a JAX array."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(ids)):
        return jnp.asarray(ids)
    if isinstance(ids, jax.Array) and not ids.is_fully_addressable:
        return ids
    ids = np.asarray(ids)
    return ids if ids.size else ids.astype(np.int32)


def checked(ids: Any, count: int, name: str, *, repeats: bool = False) -> Any:
    """`ids` as one lane number or a vector of them. Only a vector may hold -1."""
    ids = as_array(ids)
    if ids.ndim > 1 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be lane numbers (integers, in one axis), not {ids.dtype}{list(ids.shape)}."
        )
    if not isinstance(ids, np.ndarray):
        return ids
    outside = ids[(ids < -ids.ndim) | (ids >= count)]
    if outside.size:
        raise ValueError(f"{name}: lane {outside[0]} is out of range for {count} lanes.")
    ordered = np.sort(ids[ids >= 0])
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if repeated.size and not repeats:
        raise ValueError(
            f"{name}: lane {repeated[0]} is a duplicate. Lanes must be distinct; -1 is an empty seat."
        )
    return ids.astype(np.int32)


def local(ids: jax.Array, first: Any, count: int) -> jax.Array:
    """`ids - first` as int32, with -1 for whatever is outside `count` lanes."""
    narrow = ids.astype(jnp.int32)
    inside = (narrow.astype(ids.dtype) == ids) & (narrow >= first) & (narrow < first + count)
    return jnp.where(inside, narrow - first, -1)


def without_repeats(lanes: jax.Array) -> jax.Array:
    """`lanes` with -1 for all but the first of each value. It costs the same however many lanes exist."""
    seat = jnp.arange(len(lanes), dtype=jnp.int32)
    if len(lanes) <= _MOST_PAIRWISE:
        repeated = ((lanes[:, None] == lanes[None]) & (seat[:, None] > seat[None])).any(axis=1)
    else:
        ordered, order = lax.sort((lanes, seat), num_keys=2, is_stable=False)
        repeated = (
            jnp.zeros(len(lanes), bool).at[order[1:]].set(ordered[1:] == ordered[:-1], unique_indices=True)
        )
    return jnp.where(repeated, -1, lanes)
