"""The stream ops by their definitions, in NumPy, and helpers to drive them."""

import jax
import jax.numpy as jnp
import numpy as np

LATE_CLOCKS = (0, 5, 2**24 - 3, 2**31 - 4, 2**32 - 5, 2**40 - 2)


def draw(shape, dtype=np.float32, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    if jnp.issubdtype(dtype, jnp.inexact):
        return values.astype(dtype)
    return values > 0 if dtype is bool else (values * 30).astype(dtype)


def delayed(chunks, delay, overlap, axis=0):
    """Each step's output of a delay line, for `chunks` stacked on a first axis."""
    chunks = [np.moveaxis(x, axis, 0) for x in chunks]
    history, outputs = np.zeros((delay + overlap, *chunks[0].shape[1:]), chunks[0].dtype), []
    for x in chunks:
        joined = np.concatenate([history, x])
        outputs.append(np.moveaxis(joined[: len(x) + overlap], 0, axis))
        history = joined[len(x) :]
    return np.stack(outputs)


def ring_products(activations, new_slots, slots, ring):
    """Each step's `a @ window.mT` in float64."""
    window, outputs = [np.zeros(new_slots[0].shape)] * slots, []
    for a, slot in zip(activations, new_slots):
        window = [*window[1:], slot.astype(np.float64)]
        outputs.append(a.astype(np.float64) @ np.concatenate(window, -2 if ring == "rows" else -1).mT)
    return np.stack(outputs)


def scan(op, state, *inputs):
    """`op.step` over the first axis of `inputs`."""
    return jax.jit(lambda state, xs: jax.lax.scan(lambda s, x: op.step(s, *x), state, xs))(state, inputs)


def clock_at(count):
    return jnp.array(np.array([count % 2**32, count // 2**32], np.uint32))


def temporary_bytes(step, state, *args):
    """What a donated step allocates beyond its arguments and its fresh results."""
    memory = jax.jit(step, donate_argnums=0).lower(state, *args).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
