"""A convolution along one axis in XLA.

On a chunk of a few frames a convolution library is slow, so it becomes a matrix product, which `vmap` turns
into one product for all lanes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jpulse import _tuning
from jpulse._types import at_least_float32


class Taps(NamedTuple):
    """How a convolution's taps meet its input."""

    stride: int
    dilation: int
    groups: int = 1
    precision: Any = None


def as_products(op: Taps, x: jax.Array, kernel: jax.Array, dtype: Any, is_wide: bool = False) -> jax.Array:
    """Convolves `[batch, time, channels]` with `[steps, in, up, out]`, with no padding."""
    dilation = op.dilation
    (batch, length, channels), (steps, inputs, up, outputs), stride = x.shape, kernel.shape, op.stride
    frames = (length - (steps - 1) * dilation - 1) // stride + 1
    wide = at_least_float32(x.dtype, dtype)
    einsum = lambda spec, a, b: jnp.einsum(spec, a, b, precision=op.precision, preferred_element_type=wide)
    if (
        is_wide
        and frames >= _tuning.LEAST_FRAMES_FOR_XLA_CONVOLUTION
        and inputs > 1
        and steps > 1
        and up == 1
    ):
        options = {
            "feature_group_count": op.groups,
            "precision": op.precision,
            "preferred_element_type": dtype,
        }
        numbers = ("NTC", "TIO", "NTC")
        return lax.conv_general_dilated(
            x, kernel[:, :, 0], (stride,), "VALID", None, (dilation,), numbers, **options
        )
    if op.groups == 1 and dilation == 1 and stride > 1 and steps % stride == 0:
        x, kernel = (
            x.reshape(batch, -1, stride * channels),
            kernel.reshape(-1, stride * channels, 1, outputs),
        )
        steps, stride = steps // stride, 1
    tap = lambda y, i: lax.slice_in_dim(y, i * dilation, i * dilation + (frames - 1) * stride + 1, stride, 1)
    if inputs == 1 and op.stride == stride and (op.groups > 1 or steps <= 8):
        spread = lambda y: jnp.repeat(y, outputs // channels, 2)[:, :, None].astype(wide)
        terms = [spread(tap(x, i)) * kernel[i].astype(wide)[None] for i in range(steps)]
        y = sum(terms[1:], terms[0])
        if op.groups > 1:  # XLA takes many seconds to tile a norm that it has fused with all the taps.
            y = lax.optimization_barrier(y.astype(dtype))
    elif op.groups > 1:
        taps = jnp.stack([tap(x, i) for i in range(steps)], 2).reshape(batch, frames, steps, op.groups, -1)
        y = einsum("btsgi,siugo->btugo", taps, kernel.reshape(steps, inputs, up, op.groups, -1))
    elif stride == 1 and steps > 1 and 2 * up * outputs <= x.shape[2] and x.shape[1] < 1.25 * frames:
        # With few outputs, shifting the products moves less than shifting the input.
        products = einsum("bti,siuo->btsuo", x, kernel)
        terms = [tap(products[:, :, i], i) for i in range(steps)]
        y = sum(terms[1:], terms[0])
    else:
        # A CPU fuses a stack with what feeds it, but not a concatenation along the last axis.
        taps = jnp.stack([tap(x, i) for i in range(steps)], 2).reshape(batch, frames, -1)
        y = einsum("bti,io->bto", taps, kernel.reshape(-1, up * outputs))
    return y.reshape(batch, frames * up, outputs).astype(dtype)
