"""Convolutions along time.

On a chunk of a few frames a convolution library is slow, so one-dimensional ones become matrix products,
which `vmap` turns into one product for all lanes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.graph import Node
from jpulse._convert.nodes.windows import Sliding

MOST_TAPS = 32


@dataclasses.dataclass(frozen=True)
class Convolution(Sliding):
    """Any `conv_general_dilated`. `params` are its own, and time is spatial axis `spatial`."""

    params: Any = None
    spatial: int = 0
    label = "convolution"

    def slide(
        self, node: Node, x: jax.Array, pads: tuple[int, int], dilation: int, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        along_time = lambda key, value: [
            value if i == self.spatial else v for i, v in enumerate(self.params[key])
        ]
        changed = {
            "padding": along_time("padding", pads),
            "rhs_dilation": along_time("rhs_dilation", dilation),
        }
        return lax.conv_general_dilated(x, fixed[0], **{**self.params, **changed})


def phases(kernel: jax.Array, shape: Sequence[int], up: int) -> jax.Array:
    """`[taps, in, out]` as `[steps, in, up, out]`: the taps that meet a frame, by phase of the output."""
    steps, (size, inputs, outputs) = shape[0], kernel.shape
    padded = jnp.pad(kernel, ((steps * up - size, 0), (0, 0), (0, 0)))
    return padded.reshape(steps, up, inputs, outputs)[:, ::-1].transpose(0, 2, 1, 3)


@dataclasses.dataclass(frozen=True)
class TapProducts(Sliding):
    """A convolution of `[batch, time, channels]` with a kernel laid out by `phases`."""

    groups: int = 1
    precision: Any = None
    label = "convolution"

    def slide(
        self, node: Node, x: jax.Array, pads: tuple[int, int], dilation: int, fixed: Sequence[jax.Array]
    ) -> jax.Array:
        (kernel,), dtype = fixed, node.types[0].dtype
        if self.up == 1:
            return self._products(x, kernel, dilation).astype(dtype)
        # Output 0 of the full transposed convolution would need `size - 1` frames of padding.
        skipped = self.size - 1 - pads[0]
        frames = (x.shape[1] - 1) * self.up + 1 + sum(pads) - (self.size - 1)
        first = skipped // self.up
        x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (len(kernel) - 1 - first, 0, 0), (0, 0, 0)])
        y = self._products(x, kernel, 1).astype(dtype)
        return lax.slice_in_dim(y, skipped % self.up, skipped % self.up + frames, axis=1)

    def _products(self, x: jax.Array, kernel: jax.Array, dilation: int) -> jax.Array:
        (batch, length, channels), (steps, inputs, up, outputs), stride = x.shape, kernel.shape, self.stride
        frames = (length - (steps - 1) * dilation - 1) // stride + 1
        wide = jnp.promote_types(x.dtype, jnp.float32) if x.dtype.itemsize < 4 else x.dtype
        einsum = lambda spec, a, b: jnp.einsum(
            spec, a, b, precision=self.precision, preferred_element_type=wide
        )
        if self.groups == 1 and dilation == 1 and stride > 1 and steps % stride == 0:
            x, kernel = (
                x.reshape(batch, -1, stride * channels),
                kernel.reshape(-1, stride * channels, 1, outputs),
            )
            steps, stride = steps // stride, 1
        tap = lambda y, i: lax.slice_in_dim(
            y, i * dilation, i * dilation + (frames - 1) * stride + 1, stride, 1
        )
        if inputs == 1 and self.stride == stride and (self.groups > 1 or steps <= 8):
            spread = lambda y: jnp.repeat(y, outputs // channels, 2)[:, :, None].astype(wide)
            terms = [spread(tap(x, i)) * kernel[i].astype(wide)[None] for i in range(steps)]
            y = sum(terms[1:], terms[0])
        elif self.groups > 1:
            taps = jnp.stack([tap(x, i) for i in range(steps)], 2).reshape(
                batch, frames, steps, self.groups, -1
            )
            y = einsum("btsgi,siugo->btugo", taps, kernel.reshape(steps, inputs, up, self.groups, -1))
        elif stride == 1 and steps > 1 and 2 * up * outputs <= x.shape[2] and x.shape[1] < 1.25 * frames:
            # With few outputs, shifting the products moves less than shifting the input.
            products = einsum("bti,siuo->btsuo", x, kernel)
            terms = [tap(products[:, :, i], i) for i in range(steps)]
            y = sum(terms[1:], terms[0])
        else:
            taps = lax.concatenate([tap(x, i) for i in range(steps)], 2)
            y = einsum("bti,io->bto", taps, kernel.reshape(-1, up * outputs))
        return y.reshape(batch, frames * up, outputs)
