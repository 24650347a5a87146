"""The product with a ring in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse import _tuning

Rows = tuple[jax.Array, jax.Array, jax.Array]


def twin(
    ring: jax.Array, lanes: jax.Array, rows: Rows, shared: Any, *, contracted: bool, precision: str | None
) -> tuple[jax.Array, jax.Array]:
    """The op in plain JAX. It turns the small operand, so the ring is read as it lies."""
    head, a, slot = rows
    slot = slot.mT if contracted else slot
    window, frames = ring.shape[-2], slot.shape[-2]
    present: dict[str, Any] = {"wrap_negative_indices": False}
    new = head[:, None] * frames + jnp.arange(frames, dtype=head.dtype)[None]
    channels = (slice(None),) * (ring.ndim - 3)
    # Index arrays that a slice separates put their axes first.
    update = jnp.moveaxis(slot, -2, 1)
    ring = ring.at[lanes[:, None], *channels, new].set(update, mode="drop", unique_indices=True, **present)
    # Without this, XLA repeats a single seat's write inside the read, on a copy of the ring.
    ring = lax.optimization_barrier(ring)
    oldest = (head + 1) * frames % window

    def product(lane: jax.Array, a: jax.Array) -> jax.Array:
        dtype, own = jnp.result_type(a, ring), ring.at[lane].get(mode="clip", **present)
        wide = jnp.float32 if dtype in (jnp.bfloat16, jnp.float16) else dtype
        spec = "...mw,...wd->...md" if contracted else "...md,...wd->...mw"
        # An empty seat borrows lane 0, whose gradient must not see that seat's NaN.
        a = jnp.where(lane >= 0, a, jnp.zeros_like(a))
        y = jnp.einsum(spec, a, own, precision=precision, preferred_element_type=wide).astype(dtype)
        return jnp.where(lane >= 0, y, jnp.zeros_like(y))

    def in_groups(lanes: jax.Array, a: jax.Array) -> jax.Array:
        if len(lanes) == 1:
            return product(lanes[0], a[0])[None]
        group = max(1, _tuning.GEMM_CACHE_BYTES * len(ring) // (ring.size * ring.dtype.itemsize))
        return lax.map(lambda seat: product(*seat), (lanes, a), batch_size=group)

    def at_once(lanes: jax.Array, a: jax.Array) -> jax.Array:
        if contracted and a.shape[-2] == 1 and window > _tuning.GEMM_LONGEST_FUSED_SUM:
            return at_once(lanes, jnp.concatenate([a, a], -2))[..., :1, :]
        return product(lanes[0], a[0])[None] if len(lanes) == 1 else jax.vmap(product)(lanes, a)

    a = _turn(a, window - oldest) if contracted else a
    y = lax.platform_dependent(lanes, a, cpu=in_groups, default=at_once)
    return ring, y if contracted else _turn(y, oldest)


@jax.vmap
def _turn(x: jax.Array, start: jax.Array) -> jax.Array:
    """Each seat's last axis, read from `start` round the ring."""
    return lax.dynamic_slice_in_dim(jnp.concatenate([x, x], -1), start, x.shape[-1], -1)
