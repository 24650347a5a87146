"""The small layers that the encoder and the decoder are made of. Channels are the last axis."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jpulse.models.nemotron._params import Weights


def linear(layer: Weights, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    weight = layer["weight"]
    return _add_bias(layer, jnp.matmul(x.astype(weight.dtype), weight, preferred_element_type=out_dtype))


def causal_conv(layer: Weights, x: jax.Array, stride: int = 1) -> jax.Array:
    """A depthwise convolution over all axes but the last. Output `i` ends at input `i * stride`."""
    weight = layer["weight"]
    axes = "TF"[: x.ndim - 1]
    y = lax.conv_general_dilated(
        x[None].astype(weight.dtype),
        weight,
        window_strides=(stride,) * len(axes),
        padding=[(taps - 1, stride - 1) for taps in weight.shape[:-2]],
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=x.shape[-1],
    )
    return _add_bias(layer, y[0])


def layer_norm(layer: Weights, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
    centred = wide - wide.mean(-1, keepdims=True)
    unit = centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
    return _add_bias(layer, unit * layer["weight"].astype(unit.dtype)[None]).astype(x.dtype)


def _add_bias(layer: Weights, x: jax.Array) -> jax.Array:
    return x if layer["bias"] is None else x + lax.broadcast_to_rank(layer["bias"].astype(x.dtype), x.ndim)
