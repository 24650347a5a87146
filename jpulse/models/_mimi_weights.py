"""Mimi's sizes, and its parameters: read from a transformers checkpoint, or drawn at random."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jpulse.models import _checkpoint, _settings

Params = dict[str, Any]
# Gives the checkpoint's tensor of this name, which has this shape.
Reader = Callable[..., np.ndarray]

DEFAULT_SOURCE = "kyutai/mimi"
SAMPLE_RATE = 24000
CODEBOOKS = 32
CODEBOOK_SIZE = 2048
HEAD_DIM = 64
NORM_EPSILON = 1e-5
ROTARY_BASE = 10000.0
WINDOW = 250

_WIDTH, _CODE_WIDTH, _LAYERS = 512, 256, 8
# The channels at each stage's faster end, and its stride, from the audio inwards.
_STAGES = ((64, 4), (128, 5), (256, 6), (512, 8))

# The settings that change the result but not the shape of any tensor that is read.
_FIXED = {
    "model_type": "mimi",
    "attention_bias": False,
    "head_dim": HEAD_DIM,
    "frame_rate": 12.5,
    "_frame_rate": 12.5,
    "hidden_act": "gelu",
    "is_causal": True,
    "norm_eps": NORM_EPSILON,
    "num_attention_heads": _WIDTH // HEAD_DIM,
    "num_hidden_layers": _LAYERS,
    "num_quantizers": CODEBOOKS,
    "num_residual_layers": 1,
    "num_semantic_quantizers": 1,
    "pad_mode": "constant",
    "partial_rotary_factor": 1,
    "rope_parameters": {"rope_theta": ROTARY_BASE, "rope_type": "default"},
    "rope_scaling": None,
    "rope_theta": ROTARY_BASE,
    "sampling_rate": SAMPLE_RATE,
    "sliding_window": WINDOW,
    "trim_right_ratio": 1.0,
    "use_causal_conv": True,
    "use_conv_shortcut": False,
    "use_streaming": False,
}
# Sizes that the tensors' shapes are checked for, then settings that have no effect on this architecture.
_INERT = """
    audio_channels codebook_dim codebook_size compress hidden_size intermediate_size kernel_size
    last_kernel_size num_filters num_key_value_heads residual_kernel_size upsample_groups upsampling_ratios
    vector_quantization_hidden_dimension
    dilation_growth_rate is_encoder_decoder layer_scale_initial_scale normalize
""".split()


def load(source: _checkpoint.Source = DEFAULT_SOURCE, *, revision: str | None = None) -> Params:
    """Mimi's float32 parameters, from a checkpoint of transformers' `MimiModel`.

    Args:
        source: a hub name, or a folder with `config.json` and `model.safetensors` or its shards.
        revision: a branch, tag or commit of a hub name.
    """
    checkpoint = _checkpoint.Checkpoint(source, revision)
    config = checkpoint.settings("config.json")
    if config.get("sliding_window", WINDOW) is None:  # Here null does not mean the default.
        config["sliding_window"] = math.inf
    _settings.check(str(checkpoint), config, _FIXED, _INERT)
    return jax.device_put(_arrange(checkpoint.tensors().read))


def random_params(key: jax.Array) -> Params:
    """Full-size parameters with no download, scaled so that every layer has a say in the result."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))

    def draw(name: str, *shape: int) -> np.ndarray:
        noise = rng.standard_normal(shape, np.float32)
        if name.endswith(("layernorm.weight", "cluster_usage")):
            return 1 + noise / 10
        return noise / (10 if len(shape) == 1 else math.sqrt(math.prod(shape[1:])))

    return jax.device_put(_arrange(draw))


def _arrange(read: Reader) -> Params:
    inner = 2 * _STAGES[-1][0]
    # The checkpoint numbers the activations between layers too.
    encoder = {
        "first": _conv(read, "encoder.layers.0", 7, 1, _STAGES[0][0]),
        "stages": [
            _residual_block(read, f"encoder.layers.{3 * n + 1}", width)
            | {"resample": _conv(read, f"encoder.layers.{3 * n + 3}", 2 * stride, width, 2 * width)}
            for n, (width, stride) in enumerate(_STAGES)
        ],
        "last": _conv(read, "encoder.layers.14", 3, inner, _WIDTH),
        "transformer": [_layer(read, f"encoder_transformer.layers.{n}") for n in range(_LAYERS)],
        "downsample": read("downsample.conv.weight", _WIDTH, _WIDTH, 4).T,
    }
    decoder = {
        "upsample": _by_phase(read("upsample.conv.weight", _WIDTH, 1, 4))[..., 0].mT,
        "transformer": [_layer(read, f"decoder_transformer.layers.{n}") for n in range(_LAYERS)],
        "first": _conv(read, "decoder.layers.0", 7, _WIDTH, inner),
        "stages": [
            _residual_block(read, f"decoder.layers.{3 * n + 3}", width)
            | {"resample": _transposed_conv(read, f"decoder.layers.{3 * n + 2}", stride, width)}
            for n, (width, stride) in enumerate(reversed(_STAGES))
        ],
        "last": _conv(read, "decoder.layers.14", 3, _STAGES[0][0], 1),
    }
    return {
        "encoder": encoder,
        "semantic": _quantizer(read, "quantizer.semantic_residual_vector_quantizer", 1),
        "acoustic": _quantizer(read, "quantizer.acoustic_residual_vector_quantizer", CODEBOOKS - 1),
        "decoder": decoder,
    }


def _conv(read: Reader, name: str, taps: int, inputs: int, outputs: int) -> Params:
    kernel = read(f"{name}.conv.weight", outputs, inputs, taps)
    return {"kernel": kernel.T, "bias": read(f"{name}.conv.bias", outputs)}


def _transposed_conv(read: Reader, name: str, stride: int, width: int) -> Params:
    kernel = _by_phase(read(f"{name}.conv.weight", 2 * width, width, 2 * stride))
    return {"kernel": kernel.reshape(2, 2 * width, -1), "bias": read(f"{name}.conv.bias", width)}


def _by_phase(kernel: np.ndarray) -> np.ndarray:
    """A transposed kernel `[in, out, 2 * stride]` as `[previous frame or this one, in, stride, out]`."""
    return kernel.reshape(*kernel.shape[:2], 2, -1).transpose(2, 0, 3, 1)[::-1]


def _residual_block(read: Reader, name: str, width: int) -> Params:
    return {
        "narrow": _conv(read, f"{name}.block.1", 3, width, width // 2),
        "widen": _conv(read, f"{name}.block.3", 1, width // 2, width),
    }


def _layer(read: Reader, name: str) -> Params:
    def norm(part: str) -> Params:
        return {"scale": read(f"{name}.{part}.weight", _WIDTH), "bias": read(f"{name}.{part}.bias", _WIDTH)}

    *qkv, out = (read(f"{name}.self_attn.{part}_proj.weight", _WIDTH, _WIDTH).T for part in "qkvo")
    return {
        "attention_norm": norm("input_layernorm"),
        "qkv": np.concatenate(qkv, axis=1),
        "out": out,
        "attention_scale": read(f"{name}.self_attn_layer_scale.scale", _WIDTH),
        "mlp_norm": norm("post_attention_layernorm"),
        "expand": read(f"{name}.mlp.fc1.weight", 4 * _WIDTH, _WIDTH).T,
        "contract": read(f"{name}.mlp.fc2.weight", _WIDTH, 4 * _WIDTH).T,
        "mlp_scale": read(f"{name}.mlp_layer_scale.scale", _WIDTH),
    }


def _quantizer(read: Reader, name: str, count: int) -> Params:
    def codebook(n: int) -> np.ndarray:
        sums = read(f"{name}.layers.{n}.codebook.embed_sum", CODEBOOK_SIZE, _CODE_WIDTH)
        usage = read(f"{name}.layers.{n}.codebook.cluster_usage", CODEBOOK_SIZE)
        return sums / np.maximum(usage, 1e-5)[:, None]

    return {
        "in": read(f"{name}.input_proj.weight", _CODE_WIDTH, _WIDTH, 1).T[0],
        "codebooks": [codebook(n) for n in range(count)],
        "out": read(f"{name}.output_proj.weight", _WIDTH, _CODE_WIDTH, 1).T[0],
    }
