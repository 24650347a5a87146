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


def network(gain, x, offset):
    """Look-ahead, a ring, attention, a recurrence and a stride: every kind of state that `pulsify` keeps."""
    x = gain * (jnp.pad(x, [(0, 2), (0, 0)])[2:] + jnp.pad(x, [(ECHO, 0), (0, 0)])[:-ECHO]) + offset
    x = jpulse.attention(*[jnp.tanh(x)[:, None]] * 3, left=5, right=1)[:, 0]
    return jax.lax.scan(lambda level, frame: (level / 2 + frame,) * 2, offset, x)[1][::2]


def pulsified():
    return jpulse.pulsify(network, 1.0, jpulse.Pulse((PULSE, *FRAME)), jpulse.PerLane(np.zeros(FRAME, "f")))


def whole_network(gain, x, offset):
    x = np.tanh(gain * (np.pad(x, [(0, 2), (0, 0)])[2:] + np.pad(x, [(ECHO, 0), (0, 0)])[:-ECHO]) + offset)
    level, levels = offset, []
    for i, query in enumerate(x):
        seen = x[max(i - 5, 0) : i + 2]
        weights = np.exp(seen @ query / np.sqrt(len(query)))
        level = level / 2 + weights @ seen / weights.sum()
        levels.append(level)
    return np.array(levels[::2])
