"""The encoder: subsampling, then conformer layers.

Each stage is jitted, so that all layers share one trace, and an eager call compiles only one of them.
"""

import functools
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jpulse
from jpulse.models.nemotron._config import ACTIVATIONS, Config
from jpulse.models.nemotron._features import log_mel
from jpulse.models.nemotron._layers import causal_conv, layer_norm, linear
from jpulse.models.nemotron._params import Params, Weights


def encode(params: Params, audio: ArrayLike, lookahead: int | None = None) -> jax.Array:
    """The encoder's frames, `[frames, width]`: one for each `config.samples_per_frame` samples.

    Args:
        params: from `load`.
        audio: `[samples]`, mono, at `config.sample_rate`.
        lookahead: attention works in chunks of `lookahead + 1` frames, each of which sees all of its own
            chunk. NVIDIA trained with 0, 1, 6 and 13; more is slower to answer and more accurate. The default
            is the checkpoint's, `config.lookahead`.
    """
    return conformer(params, subsample(params, log_mel(params.config, audio)), lookahead)


def subsample(params: Params, features: jax.Array) -> jax.Array:
    """Turns `log_mel`'s frames into the conformer's input, `[frames, width]`."""
    return _subsample(params.config, params.subsampling, features)


def conformer(params: Params, x: jax.Array, lookahead: int | None = None) -> jax.Array:
    """The conformer layers alone, on `[frames, width]`."""
    lookahead = params.config.lookahead if lookahead is None else lookahead
    if isinstance(lookahead, jax.core.Tracer):
        raise TypeError("nemotron: lookahead sets shapes. Bind it with functools.partial, or make it static.")
    if not isinstance(lookahead, numbers.Integral) or lookahead < 0:
        raise ValueError(f"nemotron: lookahead is a number of frames, such as 0 or 13, not {lookahead!r}.")
    chunk = int(lookahead) + 1
    positions = _sinusoids(jpulse.relative_positions(params.config.context // chunk, 0, chunk), x.shape[-1])
    for layer in params.layers:
        x = _layer(params.config, chunk, layer, positions, x)
    return x


@functools.partial(jax.jit, static_argnums=0)
def _subsample(config: Config, weights: Weights, features: jax.Array) -> jax.Array:
    stride, activation = config.subsampling_stride, ACTIVATIONS[config.subsampling_activation]
    x = activation(causal_conv(weights["stem"], features[:, :, None], stride))
    for stage in weights["stages"]:
        x = activation(linear(stage["pointwise"], causal_conv(stage["depthwise"], x, stride)))
    x = linear(weights["out"], jax.lax.collapse(x, 1))
    return x * math.sqrt(config.width) if config.scale_input else x


def _sinusoids(distances: np.ndarray, width: int) -> jax.Array:
    angles = distances[:, None] * 10000.0 ** (-np.arange(0, width, 2) / width)
    return jnp.asarray(np.stack([np.sin(angles), np.cos(angles)], -1, dtype=np.float32).reshape(-1, width))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _layer(config: Config, chunk: int, weights: Weights, positions: jax.Array, x: jax.Array) -> jax.Array:
    x = x + 0.5 * _feed_forward(config, weights["first"], x)
    x = x + _attention(config, chunk, weights["attention"], positions, x)
    x = x + _convolution(config, weights["convolution"], x)
    x = x + 0.5 * _feed_forward(config, weights["second"], x)
    return layer_norm(weights["norm"], x)


def _feed_forward(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    hidden = linear(weights["up"], layer_norm(weights["norm"], x))
    return linear(weights["down"], ACTIVATIONS[config.activation](hidden))


def _attention(config: Config, chunk: int, weights: Weights, positions: jax.Array, x: jax.Array) -> jax.Array:
    def heads(y: jax.Array) -> jax.Array:
        return y.reshape(len(y), config.heads, config.width // config.heads)

    q, k, v = map(heads, jnp.split(linear(weights["qkv"], layer_norm(weights["norm"], x)), 3, axis=-1))
    y = jpulse.attention(
        q + weights["content_bias"][None],
        k,
        v,
        left=config.context // chunk,
        block=chunk,
        position_queries=q + weights["position_bias"][None],
        position_keys=heads(linear(weights["position"], positions)),
    )
    return linear(weights["out"], y.reshape(x.shape))


def _convolution(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    x = jax.nn.glu(linear(weights["gated"], layer_norm(weights["norm"], x)))
    x = layer_norm(weights["inner_norm"], causal_conv(weights["depthwise"], x))
    return linear(weights["out"], ACTIVATIONS[config.activation](x))
