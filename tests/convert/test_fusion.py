"""Runs of frame-by-frame work that become one launch: the twin, the interpreter and the kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jpulse
from jpulse import Pulse
from jpulse.testing import assert_streams
from tests.convert.streams import assert_exact, signal, streamed, weights

KERNELS = ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)]


def like(x, *shape, seed=0):
    return jnp.asarray(weights(*shape, seed=seed), x.dtype)


def dense(x, out=None):
    return x @ like(x, x.shape[1], out or x.shape[1]) + like(x, 1, out or x.shape[1])


def norm(x):
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * like(x, 1, x.shape[1], seed=1)


def depthwise(x, taps, dilation=1, after=0):
    pads, width = [((taps - 1) * dilation - after, after)], x.shape[-1]
    batch, kernel, numbers = x.reshape(1, -1, width), like(x, taps, 1, width), ("NTC", "TIO", "NTC")
    return lax.conv_general_dilated(batch, kernel, (1,), pads, None, (dilation,), numbers, width)[0]


def residual(x):
    x += 0.5 * dense(x)
    return x + dense(norm(norm(x)))


def conformer(x):
    return dense(jax.nn.silu(norm(depthwise(jax.nn.glu(dense(x, 2 * x.shape[1])), 5))))


def split_after_filter(x):
    a, b = jnp.split(depthwise(dense(x, 384), 4), [128], axis=1)
    return dense(jnp.tanh(a), 128) + dense(jax.nn.leaky_relu(b), 128)


def heads(x):
    q, k, v = jnp.split(dense(x, 3 * x.shape[1]).reshape(len(x), -1, 64), 3, axis=1)
    return jpulse.attention(q + like(x, 1, *q.shape[1:]), k, v, left=5).reshape(x.shape)


def variance(x):
    y = dense(x)
    return (y - y.mean(1, keepdims=True)) / jnp.sqrt(y.var(1, keepdims=True))


def shared_history(x):
    y = jnp.tanh(x)[None]
    return norm(depthwise(y, 3)) + norm(depthwise(y, 2))


# Each function, and how many launches its step has.
FUNCTIONS = {
    "residual": (residual, 1),
    "conformer": (conformer, 1),
    "split after a filter": (split_after_filter, 1),
    "a gate after a filter": (lambda x: jax.nn.glu(depthwise(dense(x, 256), 3)), 1),
    "heads": (heads, 1),
    "variance": (variance, 1),
    "relu": (lambda x: norm(jax.nn.relu(dense(x))), 1),
    "the tail of erfc": (lambda x: norm(lax.erfc(x) * jnp.exp(jnp.maximum(x, 0) ** 2)), 1),
    "softmax": (lambda x: jnp.exp(x - x.max(1, keepdims=True)) ** 2 * x[:, :1], 1),
    "two filters in a row": (lambda x: depthwise(jnp.tanh(depthwise(x, 3, dilation=2)), 2), 2),
    "look-ahead": (lambda x: x + norm(depthwise(x * x, 5, after=2)), 1),
    "a history with two readers": (shared_history, 1),
    "a scalar that leaves": (lambda x: jnp.cos(jnp.sum(x * x, 1)), 0),
    "norms by head": (lambda x: jax.nn.standardize(x.reshape(len(x), 2, -1)), 0),
}


def launches(stream, pulse):
    return str(jax.make_jaxpr(stream.step)(stream.init(), signal(pulse, pulse.frames))).count("jpulse_fused")


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow
def test_the_twin_keeps_every_promise(name):
    (function, count), pulse = FUNCTIONS[name], Pulse((3, 256))
    assert launches(jpulse.pulsify(function, pulse), pulse) == count
    assert launches(jpulse.pulsify(function, pulse, implementation="xla"), pulse) == 0
    assert_streams(function, pulse, pulses=[1], lengths=[11], tolerance=3e-4)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("name", [name for name, (_, count) in FUNCTIONS.items() if count])
def test_the_kernel_equals_the_whole_signal(name, implementation):
    assert_exact(FUNCTIONS[name][0], Pulse((3, 256)), [7], implementation=implementation)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", [name for name, (_, count) in FUNCTIONS.items() if count])
def test_it_lowers_for_cuda(name, dtype):
    stream = jpulse.pulsify(FUNCTIONS[name][0], Pulse((2, 384), dtype), implementation="pallas")
    lanes, x = stream.lanes(5), jnp.zeros((3, 2, 384), dtype)
    traced = jax.jit(lanes.step).trace(jax.eval_shape(lanes.init), x, seats=jnp.arange(3))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def conformer_in_float64(x, dtype):
    """`conformer`, from the same rounded weights."""
    draw = lambda *shape, seed=0: weights(*shape, seed=seed).astype(dtype).astype(np.float64)
    width, sigmoid = x.shape[1], lambda x: 1 / (1 + np.exp(-x))
    a, b = np.split(x.astype(np.float64) @ draw(width, 2 * width) + draw(1, 2 * width), 2, axis=1)
    padded = np.pad(a * sigmoid(b), ((4, 0), (0, 0)))
    y = sum(padded[i : i + len(x)] * tap for i, tap in enumerate(draw(5, 1, width)))
    y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5) * draw(1, width, seed=1)
    return y * sigmoid(y) @ draw(width, width) + draw(1, width)


@pytest.mark.parametrize("implementation", [None, *KERNELS])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2e-2), (jnp.float16, 2e-3)]
)
def test_seated_lanes_match_float64_beside_nan_and_empty_seats(dtype, tolerance, implementation):
    pulse, seats = Pulse((2, 640), dtype), np.array([2, -1, 0])
    lanes, x = jpulse.pulsify(conformer, pulse, implementation=implementation).lanes(3), signal(pulse, 8)
    step, outputs = jax.jit(lanes.step, donate_argnums=0), []
    state = jax.tree.map(lambda leaf: leaf.at[1].set(7), lanes.init())
    for chunk in np.split(x, 4):
        state, out = step(state, np.stack([chunk, *[np.full_like(chunk, np.nan)] * 2]), seats=seats)
        outputs.append(out.data[0])
    want = conformer_in_float64(x, dtype)
    np.testing.assert_allclose(np.float64(np.concatenate(outputs)), want, atol=tolerance * np.abs(want).max())
    assert all((leaf[1] == 7).all() for leaf in jax.tree.leaves(state))


def test_a_turn_leaves_the_histories_in_their_pool():
    lanes = jpulse.pulsify(conformer, Pulse((2, 512))).lanes(2048)
    state, x = jax.eval_shape(lanes.init), jnp.zeros((2, 2, 512))
    compiled = jax.jit(lanes.step, donate_argnums=0).lower(state, x, seats=jnp.arange(2)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 4 * 512 * 4 // 8


def test_a_batch_that_xla_splits_among_devices_gets_the_twin():
    stream = jpulse.pulsify(residual, Pulse((2, 128)))
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "lanes")
    state, x = stream.lanes(4).init(), np.zeros((4, 2, 128), np.float32)

    def has_kernel(*operands):
        return (
            "mosaic_gpu"
            in jax.jit(jax.vmap(stream.step)).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
        )

    assert has_kernel(state, x)
    assert not has_kernel(*jax.device_put((state, x), jax.NamedSharding(mesh, jax.P("lanes"))))


STAGES = [
    dense,
    norm,
    jax.nn.silu,
    jax.nn.relu,
    jax.nn.gelu,
    lambda x: lax.erf(x) - jnp.minimum(x, 0.5),
    lambda x: jnp.where(x > 0, x, -abs(x) / 3),
    lambda x: jnp.tile(jax.nn.glu(x), 2),
    lambda x: jnp.pad(x, ((1, 0), (0, 0)))[:-1],
    lambda x: x.reshape(len(x), 2, -1).swapaxes(1, 2).reshape(x.shape),
    functools.partial(depthwise, taps=3),
    functools.partial(depthwise, taps=4, after=1),
    functools.partial(depthwise, taps=2, dilation=2),
]


@pytest.mark.parametrize("implementation", [None, *KERNELS])
@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.sampled_from(STAGES), st.integers(0, 3)), min_size=3, max_size=7), st.integers(1, 3)
)
def test_random_runs_with_skip_connections(implementation, stages, frames):
    def function(x):
        values = [x]
        for stage, skip in stages:
            values.append(stage(values[-1]) + (values[-skip:][0] if skip else 0))
        return norm(values[-1])

    pulse = Pulse((frames, 256))
    x = signal(pulse, 5)
    got = streamed(jpulse.pulsify(function, pulse, implementation=implementation), pulse, x)
    np.testing.assert_allclose(got, jax.jit(function)(x), atol=2e-4)


def test_lanes_on_a_mesh_keep_the_kernel_and_their_results():
    mesh, pulse = jax.sharding.Mesh(np.array(jax.devices("cpu")), "lanes"), Pulse((2, 128))
    lanes = jpulse.pulsify(conformer, pulse).lanes(4, mesh=mesh)
    x = signal(pulse, 8).reshape(4, 2, 128)
    np.testing.assert_allclose(lanes.step(lanes.init(), x)[1].data, jax.vmap(conformer)(x), atol=1e-4)
    traced = jax.jit(lanes.step).trace(lanes.init(), x)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("x64", [False, True])
def test_a_vmap_over_the_weights(x64):
    def model(gain, x):
        return norm(depthwise(x * gain, 3)) + gain

    pulse, gains = Pulse((2, 128)), weights(3, 1, 128)
    with jax.enable_x64(x64):
        stream, x = jpulse.pulsify(model, gains[0], pulse), signal(pulse, 7)
        got, want = (jax.vmap(f, (0, None))(gains, x) for f in (stream.run, model))
        assert (
            "mosaic_gpu"
            in jax.jit(stream.run).trace(gains[0], x).lower(lowering_platforms=("cuda",)).as_text()
        )
    np.testing.assert_allclose(got, want, atol=1e-4)
