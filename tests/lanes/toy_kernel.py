"""The smallest op that uses all of the kernel plumbing: `ring[head] = x`, then `sum(ring) * gain`."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse.pallas.primitive import Kernel

SLOTS, WIDTH = 4, 128


def twin(ring, lanes, rows, shared):
    (head, x), (gain,) = rows, shared
    ring = ring.at[jnp.where(lanes < 0, len(ring), lanes), head].set(x, mode="drop")
    return ring, jnp.where(lanes[:, None] < 0, 0, ring[lanes].sum(1) * gain)


def pallas(ring, lanes, rows, shared, *, interpret):
    ring = jax.new_ref(ring)

    def body(lanes, head, x, gain, out):
        seat = lax.axis_index("seat")
        lane = lanes[seat]
        out[seat] = jnp.zeros(WIDTH, out.dtype)

        @pl.when(lane >= 0)
        def _():
            ring[lane, head[seat]] = x[seat]
            out[seat] = sum(ring[lane, slot] for slot in range(SLOTS)) * gain[...]

    out = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(rows[1].shape, rows[1].dtype),
        grid=lanes.shape,
        grid_names=("seat",),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(lanes, *rows, *shared)
    return jax.freeze(ring), out


window_sum = Kernel(
    "window_sum",
    twin,
    pallas,
    unsupported=lambda ring, *_: None if ring.shape[1:] == (SLOTS, WIDTH) else "another ring shape",
    slower=lambda ring, *_: "half precision" if ring.dtype == jnp.float16 else None,
)


def reference(ring, head, x, gain):
    ring = ring.at[head].set(x)
    return ring, ring.sum(0) * gain
