"""A run of products with the work between them, as one op.

On a few frames each of them takes less time than a launch, so one persistent kernel does them all. On more,
the twin runs them link by link. Rows and ring are as for a fused region. The shared operands lie in packed
buffers: `places` has each one's buffer, and the element at which it starts.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jpulse import _tuning
from jpulse.pallas.chain.links import Chain, Linear
from jpulse.pallas.chain.tiling import Tiling
from jpulse.pallas.fused import FUSED, FUSED_WITH_HISTORY
from jpulse.pallas.platform import resident_blocks
from jpulse.pallas.primitive import Implementation, Kernel

Places = tuple[tuple[int, int], ...]


def twin(
    ring: jax.Array,
    lanes: jax.Array,
    rows: Any,
    shared: Any,
    *,
    chain: Chain,
    places: Places,
    frames: int,
    precision: str | None,
    regions: Implementation,
) -> tuple[jax.Array, list[jax.Array]]:
    """XLA's products, and each region in the implementation that `regions` names."""
    values = list(rows)
    for link in chain.links:
        given, buffers = [values[i] for i in link.rows], [shared[places[i][0]] for i in link.shared]
        starts = tuple(places[i][1] for i in link.shared)
        if isinstance(link.work, Linear):
            values.append(_multiply(link.work, given[0], buffers[0], starts[0], precision))
            continue
        flat, static = (
            [x.reshape(-1) for x in buffers],
            {"region": link.work, "frames": frames, "starts": starts},
        )
        if not link.pays:
            values += FUSED.twin(ring, lanes, given, flat, **static)[1]
        elif link.has_history:
            ring, results = FUSED_WITH_HISTORY.in_twin(
                ring, lanes, given, flat, implementation=regions, **static
            )
            values += results
        else:
            values += FUSED.in_twin(
                np.zeros(1, np.float32), lanes, given, flat, implementation=regions, **static
            )[1]
    return ring, [values[i] for i in chain.results]


def _multiply(
    linear: Linear, x: jax.Array, buffer: jax.Array, start: int, precision: str | None
) -> jax.Array:
    first = start // linear.inputs
    weights, precision = (
        lax.slice_in_dim(buffer, first, first + linear.outputs),
        linear.precision or precision,
    )
    return lax.dot_general(x, weights, (((2,), (1,)), ((), ())), precision or "default", linear.dtype)


def _tiling(
    lanes: Any,
    shared: Any,
    resident: int,
    *,
    chain: Chain,
    places: Places,
    frames: int,
    precision: Any,
    **_: Any,
) -> Tiling:
    return Tiling(chain, lanes.size * frames, tuple(shared[i].dtype for i, _ in places), precision, resident)


def pallas(
    ring: jax.Array,
    lanes: jax.Array,
    rows: Any,
    shared: Any,
    *,
    interpret: bool,
    places: Places,
    **static: Any,
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """The op as one launch. The interpreter cannot run blocks that wait for each other, so it gets one."""
    from jpulse.pallas.chain import kernel  # Pallas is slow to import, and a CPU never needs it.

    tiling = _tiling(lanes, shared, 1 if interpret else resident_blocks(), places=places, **static)
    buffers, starts = zip(*places)
    return kernel.launch(
        ring,
        lanes,
        rows,
        shared,
        np.array(starts, np.int32),
        tiling=tiling,
        buffers=buffers,
        interpret=interpret,
    )


def unsupported(ring: Any, lanes: Any, rows: Any, shared: Any, **static: Any) -> str | None:
    """Why the kernel cannot serve these shapes."""
    return _tiling(lanes, shared, resident_blocks(), **static).unsupported()


def slower(ring: Any, lanes: Any, rows: Any, shared: Any, *, frames: int, **_: Any) -> str | None:
    """Why the twin is the better default."""
    if lanes.size * frames > _tuning.CHAIN_MOST_ROWS:
        return "each block would repeat too much work between the products"
    return None


CHAIN, CHAIN_WITH_HISTORY = (
    Kernel(name, twin, pallas, unsupported, slower, writes, many_results=True, is_optional=True)
    for name, writes in (("chain", False), ("chain_with_history", True))
)
