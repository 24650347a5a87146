"""The product with a ring: write this step's slot, then multiply by the window, oldest frame first.

`ring` is `[lanes, *channels, window, width]`. The rows are `head`, the slot that is replaced,
`a[*channels, m, width or window]` and the slot: `[*channels, u, width]`, or its transpose if `contracted`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jpulse import _tuning
from jpulse.pallas.primitive import Kernel
from jpulse.pallas.ring_gemm.tiling import Tiling
from jpulse.pallas.ring_gemm.twin import Rows, twin


def pallas(
    ring: jax.Array, lanes: jax.Array, rows: Rows, shared: Any, *, interpret: bool, **static: Any
) -> tuple[jax.Array, jax.Array]:
    """The op as one launch."""
    from jpulse.pallas.ring_gemm import kernel  # Pallas is slow to import, and a CPU never needs it.

    return kernel.launch(Tiling.of(ring, rows, **static), ring, lanes, *rows, interpret)


def unsupported(ring: Any, lanes: Any, rows: Any, shared: Any, **static: Any) -> str | None:
    """Why the kernel cannot serve these shapes."""
    if rows[1].dtype != ring.dtype:
        return f"the kernel takes one dtype, not {rows[1].dtype} and {ring.dtype}"
    return Tiling.of(ring, rows, **static).unsupported()


def slower(ring: Any, lanes: Any, rows: Any, shared: Any, **static: Any) -> str | None:
    """Why the twin is the better default."""
    tiling, single = Tiling.of(ring, rows, **static), ring.dtype == jnp.float32
    blocks = lanes.size * math.prod(ring.shape[1:-2])
    if blocks <= _tuning.MULTIPROCESSORS and (
        single or not tiling.contracted or tiling.window > _tuning.GEMM_LONGEST_LONE_WINDOW
    ):
        return "XLA spreads a few windows over more of the GPU"
    # When only some lanes are seated, the twin copies their rings first.
    if lanes.size == ring.shape[0] and min(tiling.window, tiling.width) < _tuning.GEMM_LEAST_SIDE:
        return "XLA is as fast on a small window"
    if tiling.rows == 1 and tiling.window <= (
        _tuning.GEMM_LONGEST_FUSED_SUM if single else _tuning.GEMM_LONGEST_NARROW_SUM
    ):
        return "XLA is as fast on one row of `a`"
    return None


RING_GEMM = Kernel("ring_gemm", twin, pallas, unsupported, slower)
