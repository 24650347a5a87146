"""Dense convolutions with the work around them as one launch: the twin, the interpreter and the kernel."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jpulse
from jpulse import Pulse
from tests.convert.streams import signal

pytestmark = pytest.mark.slow

KERNELS = ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)]


def convolve(layer, x, pads, stride=1, dilation=1, up=1, axes="NTC"):
    y = lax.conv_general_dilated(
        x[None], layer["kernel"], (stride,), [pads], (up,), (dilation,), (axes, "TIO", axes)
    )
    return y[0] + (layer["bias"] if axes == "NTC" else layer["bias"].T)


def residual(p, x):
    y = convolve(p[0], jax.nn.leaky_relu(x, 0.1), (9, 0), dilation=3)
    return x + convolve(p[1], jax.nn.relu(y), (3, 0))


def centred(p, x):
    y = convolve(p[0], jax.nn.elu(x), (3, 3), dilation=2)
    return (x + convolve(p[1], jax.nn.sigmoid(y), (2, 1))) * 0.5


def strided(p, x):
    return convolve(p[0], jax.nn.silu(x), (2, 1), stride=2)


def transposed(p, x):
    return jnp.tanh(convolve(p[0], jax.nn.leaky_relu(x), (2, 2), up=2))


def channels_first(p, x):
    y = convolve(p[0], jax.nn.leaky_relu(x.T), (3, 0), axes="NCT")
    return (x.T + convolve(p[1], jnp.tanh(y), (3, 0), axes="NCT")).T


def padded_first(p, x):
    return convolve(p[0], jnp.pad(jax.nn.relu(x), ((3, 0), (0, 0)), constant_values=0.5), (0, 0))


def two_branches(p, x):
    y = convolve(p[0], x, (3, 0))
    return jnp.tanh(y) * convolve(p[1], x, (3, 0)) + y


FUNCTIONS = {
    residual: 2,
    centred: 2,
    strided: 1,
    transposed: 1,
    channels_first: 2,
    padded_first: 1,
    two_branches: 2,
}
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)


def draw(width, dtype, taps=4, outputs=None):
    rng, outputs = np.random.default_rng(0), outputs or width
    array = lambda *shape: jnp.asarray(rng.normal(size=shape) / np.prod(shape[:-1]) ** 0.5, dtype)
    return [{"kernel": array(taps, width, outputs), "bias": array(1, outputs)} for _ in range(2)]


def in_lanes(stream, prepared, x, frames, seats=3):
    """One stream to its end, beside an empty seat and streams of NaN."""
    lanes, delay, pulse = stream.lanes(seats), stream.outputs.delay, stream.outputs.pulse
    steps = len(x) // frames + 1 + -(-delay // pulse)
    chunks = jnp.pad(x, ((0, steps * frames - len(x)), (0, 0)), constant_values=np.nan).reshape(
        steps, 1, frames, -1
    )
    chunks = jnp.pad(chunks, ((0, 0), (seats - 1, 0), (0, 0), (0, 0)), constant_values=np.nan)
    lengths = np.clip(len(x) - frames * np.arange(steps, dtype=np.int32), 0, frames)
    order = np.array([-1, *range(1, seats - 1), 0][-seats:])
    step = lambda state, given: lanes.step(state, prepared, given[0], length=given[1], seats=order)
    return lax.collapse(lax.scan(step, lanes.init(), (chunks, lengths))[1].data[:, -1], 0, 2)[delay:]


def assert_streams_like_float32(function, params, pulse, length, implementation, seats):
    stream, x = jpulse.pulsify(function, params, pulse, implementation=implementation), signal(pulse, length)
    got = jax.jit(functools.partial(in_lanes, stream, frames=pulse.frames, seats=seats))(
        stream.prepare(params), x
    )
    wide = jax.device_put(
        jax.tree.map(lambda x: np.asarray(x, np.float32), (params, x)), jax.devices("cpu")[0]
    )
    want = np.asarray(jax.jit(function)(*wide))
    tolerance = 4 * float(jnp.finfo(pulse.dtype).eps) * np.abs(want).max()
    np.testing.assert_allclose(np.float32(got)[: len(want)], want, atol=tolerance)
    assert not np.float32(got)[len(want) :].any()


@pytest.mark.parametrize("implementation", KERNELS)
@each_function
def test_the_kernel_equals_the_whole_signal_beside_nan(function, implementation):
    pulse = Pulse((160 if function is strided else 80, 32), "float16")
    assert_streams_like_float32(function, draw(32, "float16"), pulse, pulse.frames + 21, implementation, 2)


@each_function
def test_it_lowers_for_cuda_with_no_window_joined(function):
    params, pulse = draw(64, "bfloat16"), Pulse((256, 64), "bfloat16")
    stream = jpulse.pulsify(function, params, pulse, implementation="pallas")
    lanes, x = stream.lanes(300), jax.ShapeDtypeStruct((300, 256, 64), "bfloat16")
    traced = jax.jit(lanes.step).trace(jax.eval_shape(lanes.init), stream.prepare(params), x)
    assert stream.graph("chain").count("FusedConvolution") == FUNCTIONS[function]
    assert "after={}" not in stream.graph("chain")
    assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@each_function
def test_the_twin_gives_the_values_and_gradients(function):
    params, pulse = draw(16, "float16"), Pulse((128, 16), "float16")
    packing, x = jpulse.pulsify(function, params, pulse, implementation="interpret"), signal(pulse, 150)
    stream, frames = jpulse.pulsify(function, params, pulse), len(jax.eval_shape(function, params, x))
    streamed = lambda params, x: in_lanes(stream, packing.prepare(params), x, 128, 1)[:frames]
    loss = lambda f, *xs: jnp.sin(f(*xs).astype("float32")).sum()
    both = lambda f: jax.jit(jax.value_and_grad(functools.partial(loss, f), (0, 1)))(params, x)
    scale = lambda tree: jax.tree.map(
        lambda x, like: np.float32(x) / (np.abs(np.float32(like)).max() + 1), tree, want
    )
    want = both(function)
    chex.assert_trees_all_close(scale(both(streamed)), scale(want), atol=2e-2)


def test_it_lowers_with_64_bit_types_enabled():
    params, pulse = draw(32, "bfloat16"), Pulse((256, 32), "bfloat16")
    with jax.enable_x64():
        stream = jpulse.pulsify(strided, params, pulse, implementation="pallas")
        traced = jax.jit(stream.step).trace(stream.init(), stream.prepare(params), signal(pulse, 256))
        assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_layers_that_differ_in_a_constant_alone_do_not_share_a_program():
    def function(p, x):
        first, second = (convolve(layer, y, (3, 0)) for layer, y in zip(p, (x * x, x * 0.0)))
        return jnp.concatenate([first, second], axis=1)

    assert_streams_like_float32(function, draw(16, "float16"), Pulse((64, 16), "float16"), 70, "interpret", 1)


@pytest.mark.gpu
def test_one_stream_whose_histories_lie_at_any_address():
    params, pulse = draw(48, "float16"), Pulse((64, 48), "float16")
    stream, x = jpulse.pulsify(residual, params, pulse), signal(pulse, 128)
    state, prepared = stream.init(), stream.prepare(params)
    for chunk in np.split(x, 2):
        state, out = stream.step(state, prepared, chunk)
    np.testing.assert_allclose(np.float32(out.data), np.float32(residual(params, x)[64:]), atol=2e-2)


@pytest.mark.gpu
@settings(max_examples=8)
@given(
    st.sampled_from([(16, 16), (48, 80), (64, 32), (128, 256), (256, 128), (32, 96)]),
    st.sampled_from(
        [(1, 1, 1, 1), (3, 1, 1, 1), (11, 5, 1, 1), (8, 1, 4, 1), (6, 1, 3, 1), (8, 1, 1, 4), (6, 1, 1, 3)]
    ),
    st.sampled_from([64, 120, 256, 480]),
    st.sampled_from([1, 3, 300]),
    st.sampled_from(["bfloat16", "float16"]),
)
def test_random_shapes(widths, form, rows, seats, dtype):
    taps, dilation, stride, up = form
    pads = (taps - 1, up - 1) if up > 1 else ((taps - 1) * dilation + 1 - stride, stride - 1)
    function = lambda p, x: jnp.tanh(convolve(p[0], jax.nn.elu(x), pads, stride, dilation, up))
    params, pulse = draw(widths[0], dtype, taps, widths[1]), Pulse((rows * stride, widths[0]), dtype)
    assert_streams_like_float32(function, params, pulse, 2 * pulse.frames + 7, "pallas", seats)
