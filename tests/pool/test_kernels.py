"""The stream ops' kernels inside a pool, with empty seats, against one stream on XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jpulse

CHUNK = jax.ShapeDtypeStruct((2, 2, 64), jnp.float32)


def layer(implementation):
    attend = jpulse.RingAttention(6, implementation=implementation)
    delay = jpulse.Delay(9, implementation=implementation)
    gemm = jpulse.RingGemm(32, implementation=implementation)

    def step(state, x):
        a, y = attend.step(state[0], x, x, jnp.tanh(x))
        b, late = delay.step(state[1], y)
        c, scores = gemm.step(state[2], x.swapaxes(0, 1), y.swapaxes(0, 1))
        return (a, b, c), late + scores.swapaxes(0, 1) / 8

    return lambda: (attend.init(CHUNK, CHUNK), delay.init(CHUNK), gemm.init(CHUNK)), step


@pytest.mark.parametrize(
    "implementation, pulses", [("interpret", 3), pytest.param("pallas", 40, marks=pytest.mark.gpu)]
)
def test_kernels_serve_a_pool(implementation, pulses):
    pool = jpulse.Pool(
        jpulse.from_step(*layer(implementation), jpulse.Pulse(CHUNK.shape)), lanes=4, seat_counts=[3]
    )
    signals = np.random.default_rng(0).normal(size=(3, pulses, *CHUNK.shape)).astype("f")
    with pool.open() as poisoned:
        poisoned.write(signals[0, 0] * np.nan)
        pool.turn()
    handles = [pool.open() for _ in signals]
    for handle, x in zip(handles, signals):  # Each starts a turn after the last.
        handle.write(np.concatenate(x))
        pool.turn()
    while pool.turn():
        pass
    init, step = layer("xla")
    for handle, x in zip(handles, signals):
        np.testing.assert_allclose(handle.read(), np.concatenate(jax.lax.scan(step, init(), x)[1]), atol=1e-4)
