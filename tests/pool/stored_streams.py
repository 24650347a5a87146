"""A stream for each kind of state, caught at several moments. `stored/N/` has their snapshots in format N.

Run with a folder to write a new format's. Those of format 1 are from commit 3fc7e9e. Nothing here may change.
"""

import pathlib
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jpulse

GAIN, PULSE, LENGTH = np.float32(1.5), 4, 47
MOMENTS = {"begun": (6, 1, False), "midway": (34, 6, False), "draining": (LENGTH, 12, True)}


def delayed(x, frames):
    return jnp.pad(x, ((frames, 0), (0, 0)))[:-frames]


def histories(x):
    ahead = jnp.pad(x, ((0, 9), (0, 0)))[9:]
    return delayed(x, 1) + delayed(jnp.sin(x), 21) + ahead + delayed(jnp.tile(x, (1, 200)), 3)[:, :8]


def edges(x):
    y = jnp.pad(x - x[:3].mean(0), ((5, 5), (0, 0)), "reflect")
    return jnp.concatenate([y[10:] * y[:-10], 2 * x[-2:]])


def recurrences(x):
    y = lax.scan(lambda c, u: ((c[0] / 2 + u, c[1] + 1), c[0] + c[1].astype("f")), (x[0], np.int32(0)), x)[1]
    narrow = lax.cummax(x.astype(jnp.bfloat16), 0).astype("f")
    return y + narrow + jnp.cumsum(x, 0) + lax.cumlogsumexp(x, 0) + jpulse.linear_recurrence(0.9, x)


def noise(x):
    def cell(key, frame):
        key, own = jax.random.split(key)
        return key, frame + jax.random.uniform(own, frame.shape)

    return lax.scan(cell, jax.random.key(3), x)[1]


def attention(x):
    heads = jpulse.rotary(x.reshape(-1, 2, 4))
    narrow = heads.astype(jnp.bfloat16)
    blocks = jpulse.attention(heads, heads[:, :1], heads[:, 1:, :2], left=2, right=1, block=2)
    return jnp.concatenate([jpulse.attention(narrow, narrow, narrow, left=9).astype("f"), blocks], 2)


def bands(x):
    back = jnp.arange(len(x))[:, None] - jnp.arange(len(x))[None]
    seen = (back >= -2) & (back < 7)
    return jax.nn.softmax(jnp.where(seen, jnp.tanh(x @ x.T), -1e9)) @ x


def rates(x):
    frames = x[2 * jnp.arange(len(x) // 2 - 2)[:, None] + jnp.arange(5)]
    places = 2 * jnp.arange(len(frames))[:, None] + jnp.arange(5)
    return jnp.zeros((2 * len(frames) + 3, 8)).at[places].add(jnp.tanh(frames))


DELAY = jpulse.Delay(13)
CHUNK = jax.ShapeDtypeStruct((PULSE, 8), np.float32)
custom = jpulse.custom_stream(lambda x: delayed(x, 13), init=DELAY.init, step=DELAY.step)


def converted(function):
    whole = lambda gain, x, offset: function(gain * x + offset[None])
    make = lambda: jpulse.pulsify(whole, GAIN, jpulse.Pulse(CHUNK.shape), jpulse.PerLane(np.zeros(8, "f")))
    return make, whole


def by_hand():
    def step(state, gain, x, offset):
        past, y = DELAY.step(state["past"], gain * x + offset[None])
        return {"past": past, "key": state["key"]}, y

    init = lambda: {"past": DELAY.init(CHUNK), "key": jax.random.key(0)}
    markers = GAIN, jpulse.Pulse(CHUNK.shape), jpulse.PerLane(np.zeros(8, "f"))
    return jpulse.from_step(init, step, *markers, delay=13)


def nested():
    inner = converted(histories)[0]()
    options = {"done": inner.done, "delay": inner.outputs.delay}
    return jpulse.from_step(inner.init, inner.step, *inner.arguments, **options)


STREAMS = {f.__name__: converted(f) for f in (histories, edges, recurrences, noise, attention, bands, rates)}
STREAMS["custom"] = converted(custom)
STREAMS["by hand"] = by_hand, converted(lambda x: x)[1]
STREAMS["nested"] = nested, converted(histories)[1]
SIGNAL = np.sin(0.37 * np.arange(LENGTH * 8, dtype="f")).reshape(LENGTH, 8)
OFFSET = np.linspace(-1, 1, 8, dtype="f")

if __name__ == "__main__":
    for name, (make, _) in STREAMS.items():
        pool = jpulse.Pool(make(), GAIN, lanes=1)
        for moment, (written, turns, ended) in MOMENTS.items():
            with pool.open(OFFSET) as handle:
                handle.write(SIGNAL[:written])
                if ended:
                    handle.end()
                for _ in range(turns):
                    pool.turn()
                snapshot, path = (
                    handle.snapshot(),
                    pathlib.Path(sys.argv[1], f"{name}-{moment}".replace(" ", "-")),
                )
                snapshot.save(path) if hasattr(snapshot, "save") else path.write_bytes(pickle.dumps(snapshot))
