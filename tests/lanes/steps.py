"""Steps written by hand, each keeping its state in another way. All map `[2, 8]` chunks to `[2, 8]`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jpulse

CHUNK = jax.ShapeDtypeStruct((2, 8), jnp.float32)


def stacked(state, count):
    return jax.tree.map(lambda x: jnp.stack([x] * count), state)


def ring(history):
    op = jpulse.Delay(history, overlap=1)

    def step(state, x):
        state, y = op.step(state, x)
        return state, x + y[1:] - y[:-1] / 2

    return lambda: op.init(CHUNK), step


def short_delay(_):
    return ring(1)


def nested_jits(history):
    init, step = ring(history)
    peek = jax.jit(lambda state: state.clock[0].astype(jnp.float32))  # Is handed the ring, and ignores it.

    def outer(state, x):
        state, y = jax.checkpoint(jax.jit(step))(state, x)
        return state, y + peek(state)

    return init, jax.jit(outer)


def own_carry(history):
    init, step = ring(history)

    def carry(state, x):
        inner, y = step(state["ring"], x)
        key, use = jax.random.split(state["key"])
        level = state["level"] * state["decay"] + y.mean()
        noise = jax.random.uniform(use, x.shape)
        return {**state, "ring": inner, "level": level, "key": key}, y + level + noise

    return lambda: {"ring": init(), "level": 1.0, "decay": jnp.float32(0.5), "key": jax.random.key(1)}, carry


def scan_over_layers(history):
    init, step = ring(history)

    def layers(state, x):
        y, state = lax.scan(lambda x, state: step(state, x)[::-1], x, state, reverse=True)
        return state, y

    return lambda: stacked(init(), 3), layers


def scan_over_time(history):
    init, step = scan_over_layers(history)

    def twice(state, x):
        state, ys = lax.scan(step, state, jnp.stack([x, -2 * x]))
        return state, ys[0] * ys[1]

    return init, twice


def vmap_inside_layers(history):
    init, step = ring(history)

    def heads(x, state):
        state, ys = jax.vmap(step)(state, jnp.stack([x, x**2]))
        return jnp.tanh(ys[0] - ys[1]), state

    return lambda: stacked(stacked(init(), 2), 3), lambda state, x: lax.scan(heads, x, state)[::-1]


def ring_gemm(history):
    op = jpulse.RingGemm(history // 2, "contracted")

    def step(state, x):
        return op.step(state, jnp.cos(jnp.arange(2.0 * history)).reshape(2, history), x.T)

    return lambda: op.init(jax.ShapeDtypeStruct((8, 2), jnp.float32)), step


def ring_is_also_read(history):
    init, step = ring(history)

    def spy(state, x):
        state, y = step(state, x + state.buffer.sum())
        return state, y / 9

    return init, spy


def rings_swap(history):
    init, step = ring(history)

    def swap(state, x):
        first, y = step(state[0], x)
        return (state[1], first), y

    return lambda: (init(), init()), swap


def write_is_dropped(history):
    init, step = ring(history)

    def rehearse(state, x):
        return step(state, x + step(state, -x)[1])

    return init, rehearse


def under_cond(history):
    init, step = ring(history)
    return init, lambda state, x: lax.cond(x[0, 0] > -1, step, lambda *args: args, state, x)


def unrolled_layers(history):
    init, step = ring(history)

    def layers(state, x):
        for i in range(2):
            new, x = step(jax.tree.map(lambda leaf, i=i: leaf[i], state), x)
            state = jax.tree.map(lambda leaf, new, i=i: leaf.at[i].set(new), state, new)
        return state, x

    return lambda: stacked(init(), 2), layers


def stateless(_):
    return tuple, lambda state, x: (state, 2 * x)


IN_PLACE = [ring, nested_jits, own_carry, scan_over_layers, scan_over_time, vmap_inside_layers]
GATHERED = [short_delay, ring_is_also_read, rings_swap, write_is_dropped, under_cond, unrolled_layers]


def on_host(tree):
    raw = lambda x: jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    return jax.tree.map(lambda x: np.asarray(raw(x)), tree)


def chunks(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, *CHUNK.shape)).astype("f")
