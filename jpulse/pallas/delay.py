"""The delay line on a ring of chunks: write this chunk's slot, then read windows of earlier frames.

`ring` is `[lanes, slots, pulse, *frame]`. The rows are `head`, the slot that the chunk takes, and the chunk
`[pulse, *frame]`. Window `i` has `frames` frames and begins `lags[i]` frames before the chunk.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jpulse.pallas.primitive import Kernel

Rows = tuple[jax.Array, jax.Array]


def twin(
    ring: jax.Array, lanes: jax.Array, rows: Rows, shared: tuple[()], *, lags: tuple[int, ...], frames: int, **_: Any
) -> tuple[jax.Array, jax.Array]:
    """The op in plain JAX."""
    head, x = rows
    _, slots, pulse, *frame = ring.shape
    ring = ring.at[lanes, head].set(x, mode="drop", wrap_negative_indices=False)
    # Without this, XLA repeats a single seat's write inside the read, on a copy of the ring.
    ring = jax.lax.optimization_barrier(ring)

    def window(lag: int) -> jax.Array:
        first, skip = divmod(-lag, pulse)
        count = -(-(skip + frames) // pulse)
        slot = (head[:, None] + (slots + first) + jnp.arange(count, dtype=head.dtype)[None]) % slots
        chunks = ring.at[lanes[:, None], slot].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return chunks.reshape(len(lanes), count * pulse, *frame)[:, skip : skip + frames]

    return ring, jnp.stack([window(lag) for lag in lags], 1)


DELAY = Kernel("delay", twin, twin, lambda *a, **k: "the kernel is not written", lambda *a, **k: None)
