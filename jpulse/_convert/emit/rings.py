"""Reads and writes many entries of a ring at once, for wide steps and for snapshots.

`head` is the place that the next entry takes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse._frames import counting, keep


def read(ring: jax.Array, head: jax.Array, back: int, count: int, axis: int) -> jax.Array:
    """`count` entries, oldest first, from `back` entries before the head on."""
    return jnp.take(ring, (head + counting(-back, count)) % ring.shape[axis], axis, mode="clip")


def write(ring: jax.Array, head: jax.Array, entries: jax.Array, count: Any, axis: int) -> jax.Array:
    """The ring once the first `count` of the entries have gone in."""
    size, given = ring.shape[axis], entries.shape[axis]
    if given >= size:
        newest = count - 1 - (head + count - 1 - counting(0, size)) % size
        return keep(newest >= 0, jnp.take(entries, newest, axis, mode="clip"), ring, axis)
    places = jnp.where(counting(0, given) < count, (head + counting(0, given)) % size, size)
    ring, entries = lax.optimization_barrier((ring, entries))
    return ring.at[(slice(None),) * axis + (places,)].set(entries, mode="drop", wrap_negative_indices=False)


def filled(empty: jax.Array, head: jax.Array, entries: jax.Array, axis: int) -> jax.Array:
    """A ring whose newest entries are these."""
    count = entries.shape[axis]
    return write(empty, head - count, entries, count, axis)
