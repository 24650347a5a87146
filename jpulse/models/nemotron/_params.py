"""The model's weights: read from a transformers checkpoint, or drawn at random."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jpulse.models import _checkpoint
from jpulse.models.nemotron._config import Config
from jpulse.models.nemotron._saved_config import read_config

DEFAULT_SOURCE = "nvidia/nemotron-speech-streaming-en-0.6b"

Weights = dict[str, Any]
# Gives the tensor of this name and shape, both as transformers has them.
Take = Callable[[str, tuple[int, ...]], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Params:
    """A pytree of weights. `config` is static, so it can set shapes under `jax.jit`."""

    subsampling: Weights
    layers: list[Weights]
    decoder: Weights
    config: Config = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Params({self.config})"


def load(
    source: _checkpoint.Source = DEFAULT_SOURCE,
    *,
    revision: str | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Params:
    """Reads a checkpoint of transformers' `NemotronAsrStreamingForRNNT`, saved with its processor.

    Args:
        source: a hub name or a folder.
        revision: a branch, tag or commit of a hub name.
        dtype: of the weights and the activations. The front end, norms and sums are always float32.
    """
    dtype, checkpoint = _floating(dtype), _checkpoint.Checkpoint(source, revision)
    config, tensors = read_config(checkpoint), checkpoint.tensors()

    def take(name: str, shape: tuple[int, ...]) -> jax.Array:
        if tensors[name].shape != shape:
            raise ValueError(f"{name} in {source} is {tensors[name].shape}, but its config implies {shape}")
        return jax.device_put(tensors.pop(name).astype(dtype, copy=False))

    return _assemble(config, take)


def random_params(key: jax.Array, config: Config | None = None, *, dtype: DTypeLike = jnp.float32) -> Params:
    """Seeded weights that keep activations near unit scale, for tests and benchmarks."""
    dtype, count = _floating(dtype), itertools.count()

    def take(name: str, shape: tuple[int, ...]) -> jax.Array:
        centre = 1.0 if len(shape) == 1 and name.endswith("weight") else 0.0
        spread = 0.1 if len(shape) == 1 else math.sqrt(3 / math.prod(shape[1:]))
        return _draw(key, next(count), centre, spread, shape, dtype)

    return _assemble(config or Config(), take)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _draw(
    key: jax.Array, index: int, centre: float, spread: float, shape: tuple[int, ...], dtype: np.dtype
) -> jax.Array:
    # Drawn flat: the generator compiles far more slowly at higher ranks.
    noise = jax.random.uniform(jax.random.fold_in(key, index), (math.prod(shape),), jnp.float32, -1, 1)
    return (centre + spread * noise).astype(dtype).reshape(shape)


def _floating(dtype: DTypeLike) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"nemotron: dtype must be a float type such as bfloat16, not {np.dtype(dtype)}.")
    return np.dtype(dtype)


def _assemble(config: Config, take: Take) -> Params:
    layers = [_layer(config, take, f"encoder.layers.{i}") for i in range(config.layers)]
    return Params(_subsampling(config, take), layers, _decoder(config, take), config)


def _affine(take: Take, name: str, shape: tuple[int, ...], bias: bool = True) -> Weights:
    """A linear layer or convolution, turned from `[outputs, inputs, *taps]` to `[*taps, inputs, outputs]`."""
    weight = take(f"{name}.weight", shape).transpose(*range(2, len(shape)), 1, 0)
    return {"weight": weight, "bias": take(f"{name}.bias", shape[:1]) if bias else None}


def _pointwise(take: Take, name: str, shape: tuple[int, ...], bias: bool = True) -> Weights:
    """A convolution with one tap, as the linear layer that it is."""
    layer = _affine(take, name, shape, bias)
    return layer | {"weight": layer["weight"].reshape(shape[1], shape[0])}


def _subsampling(config: Config, take: Take) -> Weights:
    name, channels = "encoder.subsampling", config.subsampling_channels
    kernel = (channels, 1, config.subsampling_taps, config.subsampling_taps)
    stages = [
        {
            "depthwise": _affine(take, f"{name}.layers.{i}.depthwise_conv", kernel),
            "pointwise": _pointwise(take, f"{name}.layers.{i}.pointwise_conv", (channels, channels, 1, 1)),
        }
        for i in range(config.subsampling_stages - 1)
    ]
    bins = config.mel_bins
    for _ in range(config.subsampling_stages):
        bins = (bins + config.subsampling_stride - 2) // config.subsampling_stride + 1
    out = _affine(take, f"{name}.linear", (config.width, channels * bins))
    # Here channels are the last axis, where transformers flattens [channels, bins].
    out["weight"] = out["weight"].reshape(channels, bins, -1).swapaxes(0, 1).reshape(bins * channels, -1)
    return {"stem": _affine(take, f"{name}.conv_in", kernel), "stages": stages, "out": out}


def _layer(config: Config, take: Take, name: str) -> Weights:
    width, heads = config.width, (config.heads, config.width // config.heads)

    def norm(part: str) -> Weights:
        return {key: take(f"{name}.{part}.{key}", (width,)) for key in ("weight", "bias")}

    def linear(part: str, inputs: int = width, outputs: int = width) -> Weights:
        return _affine(take, f"{name}.{part}", (outputs, inputs), config.linear_bias)

    def feed_forward(part: str) -> Weights:
        return {
            "norm": norm(f"norm_{part}"),
            "up": linear(f"{part}.linear1", outputs=config.hidden),
            "down": linear(f"{part}.linear2", inputs=config.hidden),
        }

    projections = [linear(f"self_attn.{x}_proj") for x in "qkv"]
    conv, biased = f"{name}.conv", config.convolution_bias
    return {
        "first": feed_forward("feed_forward1"),
        "attention": {
            "norm": norm("norm_self_att"),
            "qkv": jax.tree.map(lambda *xs: jnp.concatenate(xs, axis=-1), *projections),
            "position": _affine(take, f"{name}.self_attn.relative_k_proj", (width, width), bias=False),
            "content_bias": take(f"{name}.self_attn.bias_u", heads),
            "position_bias": take(f"{name}.self_attn.bias_v", heads),
            "out": linear("self_attn.o_proj"),
        },
        "convolution": {
            "norm": norm("norm_conv"),
            "gated": _pointwise(take, f"{conv}.pointwise_conv1", (2 * width, width, 1), biased),
            "depthwise": _affine(take, f"{conv}.depthwise_conv", (width, 1, config.taps), biased),
            "inner_norm": norm("conv.norm"),
            "out": _pointwise(take, f"{conv}.pointwise_conv2", (width, width, 1), biased),
        },
        "second": feed_forward("feed_forward2"),
        "norm": norm("norm_out"),
    }


def _decoder(config: Config, take: Take) -> Weights:
    width = config.decoder_width

    def gates(part: str) -> Weights:
        weight = take(f"decoder.lstm.weight_{part}", (4 * width, width))
        return {"weight": weight.T, "bias": take(f"decoder.lstm.bias_{part}", (4 * width,))}

    return {
        "embedding": take("decoder.embedding.weight", (config.vocabulary_size, width)),
        "lstm": [
            {"input": gates(f"ih_l{i}"), "state": gates(f"hh_l{i}")} for i in range(config.decoder_layers)
        ],
        "from_lstm": _affine(take, "decoder.decoder_projector", (width, width)),
        "from_encoder": _affine(take, "encoder_projector", (width, config.width)),
        "head": _affine(take, "joint.head", (config.vocabulary_size, width)),
    }
