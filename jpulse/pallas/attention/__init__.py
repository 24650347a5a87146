"""Ring attention as one op: its kernel, its twin, and when each runs."""

import math
from typing import Any

import jax

from jpulse import _tuning
from jpulse.pallas.attention.operands import Rows, Tables
from jpulse.pallas.attention.tiling import Tiling
from jpulse.pallas.attention.twin import twin
from jpulse.pallas.primitive import Kernel


def pallas(
    ring: jax.Array, lanes: jax.Array, rows: Any, shared: Any, *, interpret: bool, **static: Any
) -> tuple[jax.Array, jax.Array]:
    """The op as one launch."""
    from jpulse.pallas.attention import kernel  # Pallas is slow to import, and a CPU never needs it.

    seats, tables = Rows(*rows), Tables.of(shared)
    return kernel.launch(Tiling.of(seats, tables, **static), ring, lanes, seats, tables, interpret)


def unsupported(ring: Any, lanes: Any, rows: Any, shared: Any, **static: Any) -> str | None:
    """Why the kernel cannot serve these shapes."""
    seats, tables = Rows(*rows), Tables.of(shared)
    factors = (seats.q, seats.k, seats.v, seats.position_queries, tables.position_keys)
    dtypes = sorted({str(x.dtype) for x in factors if x is not None})
    if len(dtypes) > 1:
        return f"the kernel takes one dtype, not {' and '.join(dtypes)}"
    if seats.k.shape != seats.v.shape:
        return (
            f"the kernel takes keys and values of one width, not {seats.k.shape[-1]} and {seats.v.shape[-1]}"
        )
    if tables.bias is not None and tables.bias.dtype not in ("float32", "bfloat16", "float16"):
        return f"the kernel takes a bias of float32, bfloat16 or float16, not {tables.bias.dtype}"
    return Tiling.of(seats, tables, **static).unsupported()


def slower(ring: Any, lanes: Any, rows: Any, shared: Any, **static: Any) -> str | None:
    """Why the twin is the better default. A block costs about as much for a tiny window as for 64 keys."""
    blocks, window_bytes = lanes.size * ring.shape[1], math.prod(ring.shape[2:]) * ring.dtype.itemsize
    if blocks > _tuning.ATTENTION_MANY_BLOCKS and window_bytes < _tuning.ATTENTION_TINY_WINDOW_BYTES:
        return "XLA packs many tiny windows more tightly"
    panels = Tiling.of(Rows(*rows), Tables.of(shared), **static).panels
    if (
        panels * _tuning.ATTENTION_PANEL_MICROSECONDS
        > _tuning.ATTENTION_TWIN_MICROSECONDS
        + blocks * window_bytes / _tuning.ATTENTION_TWIN_BYTES_IN_A_MICROSECOND
    ):
        return "XLA spreads a few long windows over more of the GPU"
    return None


RING_ATTENTION = Kernel("ring_attention", twin, pallas, unsupported, slower)
