"""Convolutions along time.

On a chunk of a few frames a convolution library is slow, so one-dimensional ones become matrix products,
which `vmap` turns into one product for all lanes.
"""

import dataclasses
import math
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
        params, (kernel,) = {**self.params, **changed}, fixed
        inputs, *taps = (kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
        is_plain = params["batch_group_count"] == max(params["lhs_dilation"]) == 1
        if (
            inputs == 1
            and is_plain
            and math.prod(taps) <= MOST_TAPS
            and jnp.issubdtype(x.dtype, jnp.floating)
        ):
            return _of_one_input(x, kernel, params).astype(node.types[0].dtype)
        return lax.conv_general_dilated(x, kernel, **params)


def _of_one_input(x: jax.Array, kernel: jax.Array, params: dict[str, Any]) -> jax.Array:
    """A convolution with one input for each output: shifted products, or for one channel a matrix product."""
    numbers, strides, dilations = (
        params[key] for key in ("dimension_numbers", "window_strides", "rhs_dilation")
    )
    channels_last = lambda spec: (spec[0], *spec[2:], spec[1])
    wide = jnp.promote_types(x.dtype, jnp.float32)
    kernel = kernel.transpose(*numbers.rhs_spec[2:], *numbers.rhs_spec[1::-1])
    pads = [(0, 0, 0), *((low, high, 0) for low, high in params["padding"]), (0, 0, 0)]
    x = lax.pad(x.transpose(channels_last(numbers.lhs_spec)), np.zeros((), x.dtype), pads)
    windows, outputs = [], kernel.shape[-1]
    for tap in np.ndindex(kernel.shape[:-2]):
        behind = np.subtract(kernel.shape[:-2], 1) - tap
        starts, limits = np.multiply(tap, dilations), x.shape[1:-1] - behind * dilations
        windows.append(x[:, *map(slice, starts, np.maximum(starts, limits), strides)])
    taps = kernel.reshape(-1, outputs)
    if x.shape[-1] == 1 < outputs:
        options = {key: params[key] for key in ("precision", "preferred_element_type")}
        y = jnp.dot(jnp.concatenate(windows, -1), taps, **options)
    else:
        spread = lambda window: jnp.repeat(window.astype(wide), outputs // x.shape[-1], -1)
        terms = [spread(w) * lax.broadcast_to_rank(tap.astype(wide), x.ndim) for w, tap in zip(windows, taps)]
        y = sum(terms[1:], terms[0])
    return y.transpose(np.argsort(channels_last(numbers.out_spec)))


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
            return self._products(x, kernel, dilation, dtype)
        # Output 0 of the full transposed convolution would need `size - 1` frames of padding.
        skipped = self.size - 1 - pads[0]
        frames = (x.shape[1] - 1) * self.up + 1 + sum(pads) - (self.size - 1)
        first = skipped // self.up
        x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (len(kernel) - 1 - first, 0, 0), (0, 0, 0)])
        y = self._products(x, kernel, 1, dtype)
        return lax.slice_in_dim(y, skipped % self.up, skipped % self.up + frames, axis=1)

    def _products(self, x: jax.Array, kernel: jax.Array, dilation: int, dtype: Any) -> jax.Array:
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
            if self.groups > 1:  # XLA takes many seconds to tile a norm that it has fused with all the taps.
                y = lax.optimization_barrier(y.astype(dtype))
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
            # A CPU fuses a stack with what feeds it, but not a concatenation along the last axis.
            taps = jnp.stack([tap(x, i) for i in range(steps)], 2).reshape(batch, frames, -1)
            y = einsum("bti,io->bto", taps, kernel.reshape(-1, up * outputs))
        return y.reshape(batch, frames * up, outputs).astype(dtype)
