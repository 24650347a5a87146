"""Convolutions along time."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse import _tuning
from jpulse._convert.graph.windows import Convolution, Convolution1D
from jpulse._frames import padded, window
from jpulse._types import at_least_float32
from jpulse.pallas.convolution.products import Taps, as_products

Pads = tuple[int, int]


def general(
    op: Convolution, x: jax.Array, kernel: jax.Array, pads: Pads, dilation: int, dtype: Any
) -> jax.Array:
    """The convolution, with this padding and dilation along time."""
    along_time = lambda key, value: [value if i == op.spatial else v for i, v in enumerate(op.params[key])]
    params = {
        **op.params,
        "padding": along_time("padding", pads),
        "rhs_dilation": along_time("rhs_dilation", dilation),
    }
    inputs, *taps = (kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
    is_plain = params["batch_group_count"] == max(params["lhs_dilation"]) == 1 and jnp.issubdtype(
        x.dtype, jnp.floating
    )
    if inputs == 1 and is_plain and math.prod(taps) <= _tuning.MOST_TAPS:
        return _of_one_input(x, kernel, params, at_least_float32(x.dtype, dtype)).astype(dtype)
    return lax.conv_general_dilated(x, kernel, **params)


def _of_one_input(x: jax.Array, kernel: jax.Array, params: dict[str, Any], wide: Any) -> jax.Array:
    """A convolution with one input for each output: shifted products, or for one channel a matrix product."""
    numbers, strides, dilations = (
        params[key] for key in ("dimension_numbers", "window_strides", "rhs_dilation")
    )
    channels_last = lambda spec: (spec[0], *spec[2:], spec[1])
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


def along_one_axis(
    op: Convolution1D, x: jax.Array, kernel: jax.Array, pads: Pads, dilation: int, dtype: Any, is_wide: bool
) -> jax.Array:
    """The same for `[batch, time, channels]`. It is told whether the step `is_wide`."""
    if x.dtype != kernel.dtype:  # `prepare` has widened the kernel.
        return along_one_axis(
            op, x.astype(kernel.dtype), kernel, pads, dilation, kernel.dtype, is_wide
        ).astype(dtype)
    taps = Taps(op.stride, dilation if op.up == 1 else 1, op.groups, op.precision)
    if op.up == 1:
        return as_products(taps, x, kernel, dtype, is_wide)
    # Output 0 of the full transposed convolution would need `size - 1` frames of padding.
    skipped = op.size - 1 - pads[0]
    frames = (x.shape[1] - 1) * op.up + 1 + sum(pads) - (op.size - 1)
    x = padded(x, 1, len(kernel) - 1 - skipped // op.up, 0)
    return window(as_products(taps, x, kernel, dtype, is_wide), skipped % op.up, frames, 1)
