"""Kyutai's Mimi codec: 24 kHz audio to 12.5 frames of codes a second, and back.

It computes what transformers' `MimiModel` does, in the dtype of its parameters. Signals are
`[time, channels]`, and convolution kernels `[width, in, out]`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jpulse
from jpulse.models._audio import one_channel
from jpulse.models._mimi_weights import (
    CODEBOOK_SIZE,
    CODEBOOKS,
    DEFAULT_SOURCE,
    HEAD_DIM,
    NORM_EPSILON,
    ROTARY_BASE,
    SAMPLE_RATE,
    WINDOW,
    Params,
    load,
    random_params,
)

__all__ = [
    "DEFAULT_SOURCE",
    "FRAME",
    "SAMPLE_RATE",
    "decode",
    "encode",
    "latents",
    "load",
    "quantize",
    "random_params",
]

FRAME = 1920
"""Samples in one frame of codes, which is 80 ms."""


def encode(params: Params, audio: ArrayLike, codebooks: int = 8) -> jax.Array:
    """`audio[samples]` to `codes[ceil(samples / FRAME), codebooks]`, with 1 to 32 codebooks."""
    return quantize(params, latents(params, audio), codebooks)


def latents(params: Params, audio: ArrayLike) -> jax.Array:
    """`audio[samples]` to the `[ceil(samples / FRAME), 512]` vectors that `quantize` turns into codes."""
    audio = one_channel("Mimi", audio)
    return _encoder(params["encoder"], audio)


@functools.partial(jax.jit, static_argnames="codebooks")
def quantize(params: Params, latents: jax.Array, codebooks: int = 8) -> jax.Array:
    """The int32 codes of `latents`: one semantic code, then acoustic ones that each refine those before."""
    if not 1 <= codebooks <= CODEBOOKS:
        raise ValueError(f"Mimi has 1 to {CODEBOOKS} codebooks, not {codebooks}.")
    codes = []
    for quantizer, count in ((params["semantic"], 1), (params["acoustic"], codebooks - 1)):
        residual = latents @ quantizer["in"]
        for book in quantizer["codebooks"][:count]:
            products = jnp.einsum("td,nd->tn", residual, book, preferred_element_type=jnp.float32)
            half_norms = jnp.square(book.astype(jnp.float32)).sum(1) / 2
            codes.append(jnp.argmax(products - half_norms, 1).astype(jnp.int32))
            residual -= book[codes[-1]]
    return jnp.stack(codes, 1)


def decode(params: Params, codes: ArrayLike) -> jax.Array:
    """`codes[frames, codebooks]` to `audio[frames * FRAME]`.

    A code of 2048 or more raises `ValueError`, or gives NaN when it is traced.
    """
    codes = codes if isinstance(codes, jax.Array) else np.asarray(codes)
    if codes.ndim != 2 or not codes.size or codes.shape[1] > CODEBOOKS or codes.dtype.kind not in "iu":
        raise ValueError(
            f"Mimi's codes are integers, [frames, 1 to {CODEBOOKS} codebooks], "
            f"not {codes.dtype}{list(codes.shape)}."
        )
    if not isinstance(codes, jax.core.Tracer):
        low, high = np.asarray(codes).min(), np.asarray(codes).max()
        if low < 0 or high >= CODEBOOK_SIZE:
            raise ValueError(f"Mimi's codes run from 0 to {CODEBOOK_SIZE - 1}, not from {low} to {high}.")
    return _decoder(params["decoder"], _dequantize(params, codes))


@jax.jit
def _dequantize(params: Params, codes: jax.Array) -> jax.Array:
    def project(quantizer: Params, codes: jax.Array) -> jax.Array:
        books = quantizer["codebooks"][: codes.shape[1]]
        rows = [
            book.at[codes[:, n]].get(mode="fill", wrap_negative_indices=False) for n, book in enumerate(books)
        ]
        return functools.reduce(jnp.add, rows) @ quantizer["out"]

    x = project(params["semantic"], codes[:, :1])
    return x + project(params["acoustic"], codes[:, 1:]) if codes.shape[1] > 1 else x


@jax.jit
def _encoder(params: Params, audio: jax.Array) -> jax.Array:
    x = _conv(params["first"], audio.astype(params["downsample"].dtype)[:, None])
    for stage in params["stages"]:
        x = jax.nn.elu(_residual_block(stage, x))
        x = _conv(stage["resample"], x, stride=len(stage["resample"]["kernel"]) // 2)
    x = _conv(params["last"], jax.nn.elu(x))
    for layer in params["transformer"]:
        x = _transformer_layer(layer, x)
    return _convolve(jnp.pad(x, ((2, 1), (0, 0)), "edge"), params["downsample"], 2, (0, 0))


@jax.jit
def _decoder(params: Params, x: jax.Array) -> jax.Array:
    # A depthwise transposed convolution: each frame and the one before it make two frames.
    previous = jnp.pad(x, ((1, 0), (0, 0)))[:-1]
    x = previous[:, None] * params["upsample"][0] + x[:, None] * params["upsample"][1]
    x = x.reshape(-1, x.shape[-1])
    for layer in params["transformer"]:
        x = _transformer_layer(layer, x)
    x = _conv(params["first"], x)
    for stage in params["stages"]:
        x = _residual_block(stage, _transposed_conv(stage["resample"], jax.nn.elu(x)))
    return _conv(params["last"], jax.nn.elu(x))[:, 0]


@jax.jit
def _transformer_layer(params: Params, x: jax.Array) -> jax.Array:
    qkv = (_layer_norm(params["attention_norm"], x) @ params["qkv"]).reshape(len(x), -1, HEAD_DIM)
    q, k, v = jnp.split(qkv, 3, axis=1)
    q, k = jpulse.rotary(q, base=ROTARY_BASE), jpulse.rotary(k, base=ROTARY_BASE)
    attended = jpulse.attention(q, k, v, left=WINDOW - 1).reshape(x.shape)
    x += attended @ params["out"] * params["attention_scale"]
    hidden = jax.nn.gelu(_layer_norm(params["mlp_norm"], x) @ params["expand"], approximate=False)
    return x + hidden @ params["contract"] * params["mlp_scale"]


def _layer_norm(params: Params, x: jax.Array) -> jax.Array:
    normal = jax.nn.standardize(x.astype(jnp.float32), epsilon=NORM_EPSILON)
    scale, bias = (params[name].astype(jnp.float32) for name in ("scale", "bias"))
    return (normal * scale + bias).astype(x.dtype)


def _residual_block(params: Params, x: jax.Array) -> jax.Array:
    hidden = jax.nn.elu(_conv(params["narrow"], jax.nn.elu(x)))
    return x + hidden @ params["widen"]["kernel"][0] + params["widen"]["bias"]


def _conv(params: Params, x: jax.Array, stride: int = 1) -> jax.Array:
    """A causal convolution. The right pad completes a last, partial stride, and is otherwise unread."""
    kernel = params["kernel"]
    return _convolve(x, kernel, stride, (len(kernel) - stride, stride - 1)) + params["bias"]


def _transposed_conv(params: Params, x: jax.Array) -> jax.Array:
    """A causal transposed convolution, as a plain one that gives a whole stride of outputs at each frame."""
    return _convolve(x, params["kernel"], 1, (1, 0)).reshape(-1, len(params["bias"])) + params["bias"]


def _convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: tuple[int, int]) -> jax.Array:
    layout = ("NWC", "WIO", "NWC")
    return jax.lax.conv_general_dilated(x[None], kernel, (stride,), [padding], dimension_numbers=layout)[0]
