"""The product with a ring: write this step's slot, then multiply by the window, oldest frame first.

`ring` is `[lanes, *channels, window, width]`. The rows are `head`, the slot that is replaced,
`a[*channels, m, width or window]` and the slot `[*channels, u, width]`.
"""

import jax
import jax.numpy as jnp

from jpulse.pallas.primitive import Kernel

Rows = tuple[jax.Array, jax.Array, jax.Array]


def twin(
    ring: jax.Array, lanes: jax.Array, rows: Rows, shared: tuple[()], *, contracted: bool, precision: str | None
) -> tuple[jax.Array, jax.Array]:
    """The op in plain JAX. It turns the small operand, so the ring is read as it lies."""
    head, a, slot = rows
    window, frames = ring.shape[-2], slot.shape[-2]
    present = {"wrap_negative_indices": False}
    new = head[:, None] * frames + jnp.arange(frames, dtype=head.dtype)[None]
    channels = (slice(None),) * (ring.ndim - 3)
    # Index arrays that a slice separates put their axes first.
    update = jnp.moveaxis(slot, -2, 1)
    ring = ring.at[lanes[:, None], *channels, new].set(update, mode="drop", **present)
    # Without this, XLA repeats a single seat's write inside the read, on a copy of the ring.
    ring = jax.lax.optimization_barrier(ring)
    oldest = (head + 1) * frames % window

    def product(a: jax.Array, ring: jax.Array) -> jax.Array:
        dtype = jnp.result_type(a, ring)
        wide = jnp.float32 if dtype in (jnp.bfloat16, jnp.float16) else dtype
        spec = "...mw,...wd->...md" if contracted else "...md,...wd->...mw"
        return jnp.einsum(spec, a, ring, precision=precision, preferred_element_type=wide).astype(dtype)

    if contracted:
        a = _turn(a, window - oldest)
    if 3 * len(lanes) < len(ring):
        y = product(a, ring.at[lanes].get(mode="fill", fill_value=0, **present))
    else:
        # Multiplying the idle lanes too costs less than a copy of the seated ones, which moves them thrice.
        by_lane = jnp.zeros((len(ring), *a.shape[1:]), a.dtype).at[lanes].set(a, mode="drop", **present)
        y = product(by_lane, ring).at[lanes].get(mode="fill", fill_value=0, **present)
    return ring, y if contracted else _turn(y, oldest)


@jax.vmap
def _turn(x: jax.Array, start: jax.Array) -> jax.Array:
    """Each seat's last axis, read from `start` round the ring."""
    return jax.lax.dynamic_slice_in_dim(jnp.concatenate([x, x], -1), start, x.shape[-1], -1)


RING_GEMM = Kernel("ring_gemm", twin, twin, lambda *a, **k: "the kernel is not written", lambda *a, **k: None)
