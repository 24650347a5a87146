"""Row look-up in a read-only table.

`ring` is `[lanes, *data]`, usually one lane that every seat shares. The one row is the int32 indices.
"""

import jax
import jax.numpy as jnp

from jpulse.pallas.primitive import Kernel


def twin(
    ring: jax.Array, lanes: jax.Array, rows: tuple[jax.Array], shared: tuple[()], *, axis: int
) -> tuple[jax.Array, jax.Array]:
    """The op in plain JAX."""
    (indices,) = rows
    lane = jnp.maximum(lanes, 0).reshape(-1, *[1] * (indices.ndim - 1))
    out = ring.at[lane, *[slice(None)] * axis, indices].get(mode="fill")
    # The index arrays' axes come first; all but the seat's belong where `axis` was.
    own = range(1, indices.ndim)
    return ring, jnp.moveaxis(out, own, [axis + i for i in own])


GATHER = Kernel("gather", twin, twin, lambda *a, **k: "the kernel is not written", lambda *a, **k: None, writes=False)
