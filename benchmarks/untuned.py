"""Models of the kinds that users write, in shapes that no kernel or rule was tuned to."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jpulse

LAYERS = 4


@dataclasses.dataclass(frozen=True)
class Model:
    """`function(params, x)`, which must remember `history` values and takes in `fresh` more in a step."""

    function: Callable
    params: Any
    pulse: jpulse.Pulse
    history: int
    fresh: int


def weights(shapes, dtype):
    """Seeded arrays that keep a signal's scale. The last axis of each is its outputs."""
    rng = np.random.default_rng(0)
    draw = lambda shape: (rng.standard_normal(shape, np.float32) / np.prod(shape[:-1]) ** 0.5).astype(dtype)
    return jax.tree.map(draw, shapes, is_leaf=lambda x: isinstance(x, tuple))


def normalise(x):
    return jax.nn.standardize(x.astype(jnp.float32), algorithm="stable").astype(x.dtype)


def transformer(heads, kv_heads, dim, window, pulse, dtype):
    """Rotary positions, and a sliding window that includes a query's own frame."""
    width, keys = heads * dim, kv_heads * dim

    def function(layers, x):
        for layer in layers:
            q, k, v = ((normalise(x) @ layer[name]).reshape(len(x), -1, dim) for name in "qkv")
            y = jpulse.attention(jpulse.rotary(q), jpulse.rotary(k), v, left=window - 1)
            x += y.reshape(x.shape) @ layer["out"]
            x += jax.nn.gelu(normalise(x) @ layer["up"]) @ layer["down"]
        return x

    layer = {"q": (width, width), "k": (width, keys), "v": (width, keys), "out": (width, width)}
    params = weights([layer | {"up": (width, 3 * width), "down": (3 * width, width)}] * LAYERS, dtype)
    held = LAYERS * 2 * keys
    return Model(function, params, jpulse.Pulse((pulse, width), dtype), held * (window - 1), held * pulse)


def convolve(x, kernel, dilation=1, **options):
    pad, axes = (len(kernel) - 1) * dilation, ("NTC", "TIO", "NTC")
    return lax.conv_general_dilated(x[None], kernel, (1,), [(pad, 0)], None, (dilation,), axes, **options)[0]


def separable(channels, taps, pulse, dtype):
    """Depthwise convolutions, each with three times the dilation of the last, between pointwise ones."""
    dilations = [3**layer for layer in range(LAYERS)]

    def function(layers, x):
        for layer, dilation in zip(layers, dilations):
            y = convolve(x, layer["depthwise"], dilation, feature_group_count=channels)
            x += jax.nn.silu(normalise(y)) @ layer["pointwise"]
        return x

    params = weights([{"depthwise": (taps, 1, channels), "pointwise": (channels, channels)}] * LAYERS, dtype)
    history, fresh = channels * (taps - 1) * sum(dilations), channels * pulse * LAYERS
    return Model(function, params, jpulse.Pulse((pulse, channels), dtype), history, fresh)


def recurrent(channels, taps, pulse, dtype):
    """A convolution and then a gated recurrence, in each layer."""

    def function(layers, x):
        for layer in layers:

            def cell(h, inputs, layer=layer):
                gate, proposal = jnp.split(inputs + h @ layer["loop"], 2)
                h += jax.nn.sigmoid(gate) * (jnp.tanh(proposal) - h)
                return h, h

            x = lax.scan(cell, jnp.zeros(channels, dtype), convolve(x, layer["conv"]))[1]
        return x

    layer = {"conv": (taps, channels, 2 * channels), "loop": (channels, 2 * channels)}
    history, fresh = LAYERS * channels * taps, LAYERS * channels * pulse
    pulse = jpulse.Pulse((pulse, channels), dtype)
    return Model(function, weights([layer] * LAYERS, dtype), pulse, history, fresh)


# Each name has a model, and its many lanes. Every one is also timed with 3.
MODELS = {
    "heads of 40, window 37, f32": (lambda: transformer(6, 6, 40, 37, 3, jnp.float32), 3000),
    "heads of 80, window 101, f16": (lambda: transformer(5, 5, 80, 101, 5, jnp.float16), 3000),
    "grouped heads of 96, window 1,024, f16": (lambda: transformer(8, 2, 96, 1024, 4, jnp.float16), 500),
    "heads of 64, window 4,096, f32": (lambda: transformer(4, 2, 64, 4096, 1, jnp.float32), 50),
    "depthwise, 7 taps, f16": (lambda: separable(200, 7, 6, jnp.float16), 3000),
    "convolution and recurrence, f32": (lambda: recurrent(112, 5, 10, jnp.float32), 3000),
}
