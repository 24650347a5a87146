"""Plain models of common kinds at full size, written as their papers have them. Nothing was tuned to them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jpulse

BF16 = jnp.bfloat16


class Model(NamedTuple):
    """`function(params, x)`, with the shape of each weight in place of it."""

    function: Callable
    shapes: Any
    pulse: jpulse.Pulse

    def params(self):
        """Seeded arrays that keep a signal's scale. The last axis of each is its outputs."""
        shapes, tree = jax.tree.flatten(self.shapes, is_leaf=lambda x: isinstance(x, tuple))
        return tree.unflatten([_draw(i, shape, self.pulse.dtype) for i, shape in enumerate(shapes)])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(seed, shape, dtype):
    noise = jax.random.uniform(jax.random.key(seed), (np.prod(shape),), minval=-1)
    return (noise * (3 / np.prod(shape[:-1]) if shape[1:] else 0.3) ** 0.5).astype(dtype).reshape(shape)


def rms_norm(gain, x):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * (1 + gain)


def convolve(kernel, x, dilation=1, up=1):
    """Causal, and depthwise if the kernel has one input."""
    pads, groups = [((len(kernel) - 1) * dilation, up - 1)], x.shape[1] // kernel.shape[1]
    return lax.conv_general_dilated(
        x[None], kernel, (1,), pads, (up,), (dilation,), ("NTC", "TIO", "NTC"), groups
    )[0]


def stack(layer, shapes, layers, pulse):
    function = lambda params, x: functools.reduce(lambda x, own: layer(own, x), params, x)
    return Model(function, [shapes] * layers, pulse)


def decoder(layers, width, hidden, kv_heads, window):
    """Grouped heads of 64, separate q, k and v, rotary positions and a gated feed-forward layer."""

    def layer(p, x):
        y = rms_norm(p["first"], x)
        q, k, v = ((y @ p[name]).reshape(len(x), -1, 64) for name in "qkv")
        x += (
            jpulse.attention(jpulse.rotary(q), jpulse.rotary(k), v, left=window - 1).reshape(x.shape)
            @ p["out"]
        )
        y = rms_norm(p["second"], x)
        return x + (jax.nn.silu(y @ p["gate"]) * (y @ p["up"])) @ p["down"]

    shapes = dict.fromkeys(["q", "out"], (width, width)) | dict.fromkeys("kv", (width, 64 * kv_heads))
    shapes |= dict.fromkeys(["gate", "up"], (width, hidden)) | dict.fromkeys(["first", "second"], (width,))
    return stack(layer, shapes | {"down": (hidden, width)}, layers, jpulse.Pulse((1, width), BF16))


def state_space(layers, width, states=16, rank=48):
    """Mamba's block."""

    def layer(p, x):
        u, gate = jnp.split(rms_norm(p["gain"], x) @ p["in"], 2, axis=1)
        u = jax.nn.silu(convolve(p["taps"], u))
        low, b, c = jnp.split((u @ p["select"]).astype(jnp.float32), [rank, rank + states], axis=1)
        dt = jax.nn.softplus((low.astype(x.dtype) @ p["dt"]).astype(jnp.float32) - 2)
        decay = jnp.exp(-dt[:, None] * jnp.exp(p["log_rates"].astype(jnp.float32)))
        h = jpulse.linear_recurrence(decay, (dt * u.astype(jnp.float32))[:, None] * b[:, :, None])
        return x + (((h * c[:, :, None]).sum(1).astype(x.dtype) + u) * jax.nn.silu(gate)) @ p["out"]

    inner = 2 * width
    shapes = {"gain": (width,), "in": (width, 2 * inner), "taps": (4, 1, inner), "out": (inner, width)}
    shapes |= {"select": (inner, rank + 2 * states), "dt": (rank, inner), "log_rates": (states, inner)}
    return stack(layer, shapes, layers, jpulse.Pulse((1, width), BF16))


def grus(layers, width, frames):
    def layer(p, x):
        def cell(h, given):
            (r, z, n), (hr, hz, hn) = jnp.split(given, 3), jnp.split(h @ p["loop"], 3)
            h += jax.nn.sigmoid(z + hz) * (jnp.tanh(n + jax.nn.sigmoid(r + hr) * hn) - h)
            return h, h

        return lax.scan(cell, jnp.zeros(width), x @ p["in"] + p["bias"])[1]

    shapes = {"in": (width, 3 * width), "loop": (width, 3 * width), "bias": (3 * width,)}
    return stack(layer, shapes, layers, jpulse.Pulse((frames, width)))


def separator(layers, width, hidden, frames):
    """Conv-TasNet's blocks, with a norm for each frame."""

    def function(params, x):
        for number, p in enumerate(params):
            y = rms_norm(p["first"], jax.nn.relu(x @ p["in"] + p["bias"]))
            y = rms_norm(p["second"], jax.nn.leaky_relu(convolve(p["taps"], y, 2 ** (number % 6))))
            x += y @ p["out"]
        return x

    shapes = {"in": (width, hidden), "taps": (3, 1, hidden), "out": (hidden, width)}
    shapes |= dict.fromkeys(["first", "second", "bias"], (hidden,))
    return Model(function, [shapes] * layers, jpulse.Pulse((frames, width), BF16))


def vocoder(width, ups, frames, bins=80):
    """HiFi-GAN's generator, causal, with one stack of residual blocks at each rate."""
    biased = lambda p, x, **options: convolve(p["kernel"], x, **options) + p["bias"]

    def function(params, x):
        x = biased(params["first"], x)
        for up, stage in zip(ups, params["stages"]):
            x = biased(stage["up"], jax.nn.leaky_relu(x, 0.1), up=up)
            for dilation, (a, b) in zip((1, 3, 5), stage["blocks"]):
                x += biased(
                    b, jax.nn.leaky_relu(biased(a, jax.nn.leaky_relu(x, 0.1), dilation=dilation), 0.1)
                )
        return jnp.tanh(biased(params["last"], jax.nn.leaky_relu(x)) / 8)

    conv = lambda taps, inputs, outputs: {"kernel": (taps, inputs, outputs), "bias": (outputs,)}
    stages = [
        {"up": conv(2 * up, 2 * n, n), "blocks": [[conv(7, n, n)] * 2] * 3}
        for up, n in zip(ups, width // 2 ** np.arange(1, len(ups) + 1))
    ]
    shapes = {"first": conv(7, bins, width), "stages": stages, "last": conv(7, width >> len(ups), 1)}
    return Model(function, shapes, jpulse.Pulse((frames, bins), BF16))


# Each name has a model, and the numbers of lanes at which it is timed.
MODELS = {
    "decoder of 1B": (lambda: decoder(16, 2048, 8192, 8, 256), (1, 4)),
    "decoder of 180M": (lambda: decoder(12, 1024, 4096, 4, 256), (1, 384)),
    "state-space stack": (lambda: state_space(12, 640), (1, 384)),
    "GRUs": (lambda: grus(3, 384, 6), (1, 768)),
    "separator": (lambda: separator(18, 128, 512, 12), (1, 384)),
    "vocoder": (lambda: vocoder(512, (8, 8, 2, 2), 8), (1, 256)),
}
