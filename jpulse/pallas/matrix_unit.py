"""Products on the warp-level matrix unit, with float32 split into bfloat16 terms.

The left operand has a multiple of 64 rows, and the right one a multiple of 8 columns.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse._jax_internals import with_layout
from jpulse.pallas import threads

LEFT = plgpu.Layout.MMA_LHS(jnp.bfloat16)
RIGHT = plgpu.Layout.MMA_RHS(jnp.bfloat16)
SUM = plgpu.Layout.MMA_ACC(jnp.bfloat16)


def split(x: jax.Array, terms: int, interpret: bool) -> list[jax.Array]:
    """16-bit values that add up to `x`, largest first."""
    if x.dtype != jnp.float32:
        return [x]
    # The interpreter runs on XLA, which on a GPU would drop a cast there and back, and so the small terms.
    rounded = lambda x: lax.reduce_precision(x, 8, 7) if interpret else x.astype(jnp.bfloat16)
    parts = [rounded(x)]
    while len(parts) < terms:
        x = x - parts[-1].astype(jnp.float32)
        parts.append(rounded(x))
    return [part.astype(jnp.bfloat16) for part in parts]


def load_left(ref: Any, terms: int, *, transpose: bool, interpret: bool) -> list[jax.Array]:
    """The terms of a matrix in shared memory, or of its transpose, as a left operand."""
    ref = ref.transpose((1, 0)) if transpose else ref
    if not transpose or ref.dtype != jnp.float32:
        return split(threads.load(ref, LEFT), terms, interpret)
    # Only 16-bit values can be transposed by the load itself.
    x = plgpu.layout_cast(threads.load(ref, plgpu.Layout.WGMMA_TRANSPOSED), plgpu.Layout.WGMMA)
    return split(x if interpret else _as_left(x), terms, interpret)


def _as_left(x: jax.Array) -> jax.Array:
    """Renames the WGMMA layout to the left operand's. Threads hold the same values in the same order."""
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=LEFT)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)
    def rename(_: Any, x: Any) -> Any:
        return with_layout(x, LEFT.to_mgpu())

    return rename(x)


def load_right(ref: Any) -> jax.Array:
    """The transpose of a 16-bit matrix in shared memory, as a right operand."""
    return threads.load(ref.transpose((1, 0)), RIGHT)


def zeros(shape: tuple[int, int]) -> jax.Array:
    """Zeros in the layout of a product."""
    return threads.zeros(shape, jnp.float32, SUM)


def product(operands: Iterable[tuple[list[jax.Array], list[jax.Array]]], interpret: bool) -> jax.Array:
    """The float32 sum of `left @ right` over pairs of operands, each a list of terms.

    Products below the precision of the last term are left out. The other small ones are summed apart.
    """
    sums: dict[bool, jax.Array] = {}
    for left, right in operands:
        for i, a in enumerate(left):
            for j, b in enumerate(right[: len(left) - i]):
                small = i + j > 0
                so_far = sums[small] if small in sums else zeros((a.shape[0], b.shape[1]))
                sums[small] = _multiply_add(so_far, a, b, interpret)
    total = sums[False]
    # An infinite element has NaN for its small terms.
    return jnp.where(jnp.abs(total) < jnp.inf, total + sums[True], total) if True in sums else total


def _multiply_add(total: jax.Array, a: jax.Array, b: jax.Array, interpret: bool) -> jax.Array:
    if interpret:  # The interpreter has no rule for mma.
        return total + jnp.dot(a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")
    return plgpu.mma(total, a, b)


def store_transposed(ref: Any, total: jax.Array) -> None:
    """Rounds a product, and stores its transpose in shared memory."""
    if ref.dtype == jnp.float32:
        total = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
    threads.store(ref.transpose((1, 0)), total.astype(ref.dtype))
