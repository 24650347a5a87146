"""Products on the warp-level matrix unit, with float32 split into bfloat16 terms.

The left operand has a multiple of 64 rows, and the right one a multiple of 8 columns.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse.pallas import threads

# The product of the leading terms, and if there are more terms, the sum of the small products.
Sums = list[jax.Array]

_LEFT = plgpu.Layout.MMA_LHS(jnp.bfloat16)
_RIGHT = plgpu.Layout.MMA_RHS(jnp.bfloat16)
_SUM = plgpu.Layout.MMA_ACC(jnp.bfloat16)


def split(x: jax.Array, terms: int) -> list[jax.Array]:
    """16-bit values that add up to `x`, largest first."""
    if x.dtype != jnp.float32:
        return [x]
    parts = [x.astype(jnp.bfloat16)]
    while len(parts) < terms:
        x = x - parts[-1].astype(jnp.float32)
        parts.append(x.astype(jnp.bfloat16))
    return parts


def load_left(ref: Any, terms: int, *, transpose: bool, interpret: bool) -> list[jax.Array]:
    """The terms of a matrix in shared memory, or of its transpose, as a left operand."""
    ref = ref.transpose((1, 0)) if transpose else ref
    if not transpose or ref.dtype != jnp.float32:
        return split(threads.load(ref, _LEFT), terms)
    # Only 16-bit values can be transposed by the load itself.
    x = plgpu.layout_cast(threads.load(ref, plgpu.Layout.WGMMA_TRANSPOSED), plgpu.Layout.WGMMA)
    return split(x if interpret else _as_left(x), terms)


def _as_left(x: jax.Array) -> jax.Array:
    """Renames the WGMMA layout to the left operand's. Threads hold the same values in the same order."""
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=_LEFT)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)
    def rename(_: Any, x: Any) -> Any:
        layout = _LEFT.to_mgpu()
        registers = x.registers.reshape(layout.registers_shape(x.shape))
        return type(x)(_registers=registers, _layout=layout, _is_signed=None)

    return rename(x)


def load_right(ref: Any) -> jax.Array:
    """The transpose of a 16-bit matrix in shared memory, as a right operand."""
    return threads.load(ref.transpose((1, 0)), _RIGHT)


def zeros(shape: tuple[int, int], terms: int) -> Sums:
    """Empty sums."""
    return [threads.zeros(shape, jnp.float32, _SUM) for _ in range(min(terms, 2))]


def accumulate(sums: Sums, left: list[jax.Array], right: list[jax.Array], interpret: bool) -> Sums:
    """Adds `left @ right`, leaving out the products of terms that are below the precision of the last."""
    sums = list(sums)
    for i, a in enumerate(left):
        for j, b in enumerate(right[: len(left) - i]):
            k = min(i + j, 1)
            if interpret:  # The interpreter has no rule for mma.
                sums[k] += jnp.dot(a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")
            else:
                sums[k] = plgpu.mma(sums[k], a, b)
    return sums


def store_transposed(ref: Any, sums: Sums) -> None:
    """Rounds the total once, and stores its transpose in shared memory."""
    total = sums[0]
    if len(sums) > 1:
        # An infinite element has NaN for its small terms.
        total = jnp.where(jnp.abs(total) < jnp.inf, total + sums[1], total)
    if ref.dtype == jnp.float32:
        total = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
    threads.store(ref.transpose((1, 0)), total.astype(ref.dtype))
