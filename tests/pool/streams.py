"""Streams for the pool's tests, each with its whole-signal result in plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

import jpulse

PULSE, LAG, ECHO = 4, 5, 11
FRAME = (3,)


def echo():
    """`gain * (x[t] + x[t - ECHO]) + offset`, computed `LAG` frames late, so that it has to drain."""
    late, ring = jpulse.Delay(LAG), jpulse.Delay(LAG + ECHO)
    chunk = jax.ShapeDtypeStruct((PULSE, *FRAME), jnp.float32)

    def step(state, gain, x, offset):
        (a, y), (b, z) = late.step(state[0], x), ring.step(state[1], x)
        return (a, b), gain * (y + z) + offset

    markers = 1.0, jpulse.Pulse(chunk.shape), jpulse.PerLane(np.zeros(FRAME, "f"))
    return jpulse.from_step(lambda: (late.init(chunk), ring.init(chunk)), step, *markers, delay=LAG)


def whole_echo(gain, x, offset):
    return gain * (x + np.pad(x, [(ECHO, 0), (0, 0)])[: len(x)]) + offset


def signal(frames, seed=0):
    return np.random.default_rng(seed).normal(size=(frames, *FRAME)).astype("f")


def finish(pool, handle, *pieces):
    """Writes the rest of a stream, drains it, and gives all its unread output."""
    if pieces:
        handle.write(*pieces)
    handle.end()
    while pool.turn():
        pass
    result = handle.read()
    assert handle.done
    handle.close()
    return result
