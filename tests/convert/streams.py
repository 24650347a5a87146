"""Helpers that hold a stream to the whole-signal function."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jpulse


def weights(*shape, seed=0):
    draw = np.random.default_rng([seed, *shape]).normal(size=shape)
    return (draw / np.sqrt(np.prod(shape[:-1]))).astype(np.float32)


def conv(x, taps, pad, stride=1, dilation=1, up=1, groups=1, out=None):
    """On [time, channels], with a bias, so that zeros outside the signal do not stay zeros."""
    kernel = weights(taps, x.shape[1] // groups, out or x.shape[1])
    pad = pad if isinstance(pad, str) else [pad]
    numbers = ("NWC", "WIO", "NWC")
    return (
        0.3
        + lax.conv_general_dilated(x[None], kernel, (stride,), pad, (up,), (dilation,), numbers, groups)[0]
    )


def pad(x, before, after, mode="constant", **options):
    return jnp.pad(x, [(before, after)] + [(0, 0)] * (x.ndim - 1), mode, **options)


def grid(x, arrays=jnp):
    """Query and key indices."""
    return arrays.arange(len(x))[:, None], arrays.arange(len(x))[None]


def signal(pulse, length, seed=0):
    shape = list(pulse.shape)
    shape[pulse.axis] = length
    return np.random.default_rng(seed).normal(size=shape).astype(pulse.dtype)


def whole(fn, pulse, x):
    """`fn` on `x`, zero-padded to the declared multiple, and then to the next length that it accepts."""
    length = x.shape[pulse.axis]
    for extra in range(-length % pulse.multiple, 600, pulse.multiple):
        padded = np.pad(x, [(0, extra if axis == pulse.axis else 0) for axis in range(x.ndim)])
        try:
            return np.asarray(jax.jit(fn)(padded))
        except (TypeError, ValueError, AssertionError):
            continue
    raise AssertionError(f"the function accepts no length from {length} on")


def streamed(stream, pulse, x, state=None, turns=(None,), from_start=True):
    """Feeds `x` with NaN past its end, and joins the valid frames.

    Steps take each of `turns` pulses in turn, from one wide chunk. None is a single step.
    """
    state, out, parts, start = state or stream.init(), stream.outputs, [], 0
    x, width = np.moveaxis(x, pulse.axis, 0), max(count or 1 for count in turns)
    for count in itertools.islice(itertools.cycle(turns), len(x) + out.delay + 999):
        pulses, chunk_pulses = (1, 1) if count is None else (count, width)
        piece, start = x[start : start + pulses * pulse.frames], start + pulses * pulse.frames
        shape = (chunk_pulses * pulse.frames, *x.shape[1:])
        chunk = np.full(shape, np.nan if x.dtype.kind in "fc" else 99, x.dtype)
        chunk[: len(piece)] = piece
        chunk = np.moveaxis(chunk, 0, pulse.axis)
        state, (data, valid) = stream.step(state, chunk, length=len(piece), pulses=count)
        data, valid = np.moveaxis(np.asarray(data), out.axis, 0), np.asarray(valid)
        assert not data[~valid].any() and not valid[pulses * out.pulse :].any()
        parts.append((data[: pulses * out.pulse], valid[: pulses * out.pulse]))
        if stream.done(state):
            data, valid = map(np.concatenate, zip(*parts))
            if from_start:
                np.testing.assert_array_equal(np.flatnonzero(valid), out.delay + np.arange(valid.sum()))
            return np.moveaxis(data[valid], 0, out.axis)
    raise AssertionError("the stream never drains")


def assert_exact(fn, pulse, lengths=None, **options):
    stream = jpulse.pulsify(fn, pulse, **options)
    for length in lengths or (stream.min_length, stream.min_length + 5 * pulse.frames + 14):
        x = signal(pulse, max(length, stream.min_length))
        want, got = whole(fn, pulse, x), streamed(stream, pulse, x)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"at length {length}"
        tolerance = (
            2e-4 * max(1, np.abs(want[np.isfinite(want)]).max(initial=0)) if want.dtype.kind in "fc" else 0
        )
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=f"at length {length}")
    return stream
