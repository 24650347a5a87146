"""Weights as `prepare` lays them out: packed for the chain kernel on a GPU, and widened on a CPU."""

import concurrent.futures
import functools
import os
import pickle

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
from tests.convert.streams import signal, weights

pytestmark = pytest.mark.slow

KERNELS = ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)]
TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2, "float16": 5e-3}


def norm(gain, x):
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * gain


def convolve(kernel, x, groups=1):
    pads, numbers = [(len(kernel) - 1, 0)], ("NTC", "TIO", "NTC")
    return lax.conv_general_dilated(x[None], kernel, (1,), pads, None, None, numbers, groups)[0]


def feed_forward(p, x):
    return x + jax.nn.silu(norm(p["gain"], x) @ p["up"] + p["bias"]) @ p["down"]


def gated(p, x):
    return (jax.nn.relu(norm(p["gain"], x) @ p["up"]) * (norm(p["gain"], x) @ p["gate"])) @ p["down"]


def conformer(p, x):
    y = convolve(p["taps"], jax.nn.glu(norm(p["gain"], x) @ p["up"]), x.shape[1])
    return x + jax.nn.silu(y) @ p["out"]


def filter_last(p, x):
    return norm(p["gain"], convolve(p["taps"], x @ p["out"], x.shape[1]))


def attention(p, x):
    q, k, v = (jnp.einsum("tc,chd->thd", norm(p["gain"], x), p[name]) for name in "qkv")
    return x + jnp.einsum("thd,ohd->to", jpulse.attention(q, k, v, left=5), p["heads"])


def late_reader(p, x):
    y = jnp.tanh(x @ p["out"])
    return (y + jnp.pad(y, ((2, 0), (0, 0)))[:-2]) @ p["up"]


def tied(p, x):
    return jnp.tanh(x @ p["up"]) @ p["up"].T + x @ p["out"] @ p["out"]


def recurrent(p, x):
    cell = lambda h, x: (jnp.tanh(h @ p["out"] + x),) * 2
    return lax.scan(cell, jnp.zeros_like(x[0]), convolve(p["kernel"], x))[1]


def narrow(p, x):
    return jnp.tanh(x @ p["odd"]) @ p["back"]


# Each function, and how many launches its step has on one lane.
FUNCTIONS = {
    feed_forward: 1,
    gated: 1,
    conformer: 1,
    filter_last: 1,
    attention: 3,
    late_reader: 2,
    tied: 1,
    recurrent: 0,
    narrow: 0,
}
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)


def draw(width, dtype="float32", seed=0):
    heads = width // 64
    shapes = {"up": (width, 2 * width), "gate": (width, 2 * width), "down": (2 * width, width)}
    shapes |= {"out": (width, width), "odd": (width, 37), "back": (37, width), "kernel": (3, width, width)}
    shapes |= {"gain": (1, width), "bias": (1, 2 * width), "taps": (4, 1, width)}
    shapes |= dict.fromkeys(["q", "k", "v", "heads"], (width, heads, 64))
    rng = np.random.default_rng(seed)
    scale = lambda shape: max(shape[0], np.prod(shape[:-1]) // heads) ** -0.5
    return {name: jnp.asarray(rng.normal(size=shape) * scale(shape), dtype) for name, shape in shapes.items()}


def assert_equals_whole(got, function, params, x, slack=1):
    """The reference is the function in float32 on the CPU, from the same rounded numbers."""
    wide = jax.device_put(
        jax.tree.map(lambda x: np.asarray(x, np.float32), (params, x)), jax.devices("cpu")[0]
    )
    want = np.asarray(jax.jit(function)(*wide))
    np.testing.assert_allclose(
        np.float32(got), want, atol=slack * TOLERANCES[x.dtype.name] * np.abs(want).max()
    )


def stepped(stream, prepared, x, frames):
    step, state, outputs = jax.jit(stream.step, donate_argnums=0), stream.init(), []
    for chunk in np.split(x, len(x) // frames):
        state, out = step(state, prepared, chunk)
        outputs.append(out.data)
    return np.concatenate(outputs)


def launches(step, *args):
    """The kernels in a step's program for CUDA. Layers that are alike count once."""
    return jax.jit(step).trace(*args).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("implementation", [None, *KERNELS])
@each_function
def test_a_step_on_prepared_weights_equals_the_whole_signal(function, implementation, dtype):
    params, pulse = draw(128, dtype), Pulse((2, 128), dtype)
    stream, x = jpulse.pulsify(function, params, pulse, implementation=implementation), signal(pulse, 6)
    assert_equals_whole(stepped(stream, stream.prepare(params), x, 2), function, params, x)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each_function
def test_all_between_two_attentions_is_one_launch(function, dtype):
    params, pulse = draw(512, dtype), Pulse((3, 512), dtype)
    stream = jpulse.pulsify(function, params, pulse, implementation="pallas")
    assert (
        launches(stream.step, stream.init(), stream.prepare(params), signal(pulse, 3)) == FUNCTIONS[function]
    )


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(("function", "seats"), [(conformer, 3), (filter_last, 3), (conformer, 6)])
def test_seated_lanes_beside_nan_and_empty_seats(function, seats, implementation):
    params, pulse = draw(128), Pulse((1, 128))
    stream, x = jpulse.pulsify(function, params, pulse, implementation=implementation), signal(pulse, 3)
    lanes, prepared, outputs = stream.lanes(6), stream.prepare(params), []
    state = jax.tree.map(lambda leaf: leaf.at[1].set(7), lanes.init())
    step = jax.jit(lanes.step, donate_argnums=0)
    for chunk in np.split(x, 3):
        chunks = np.stack([chunk, *[np.full_like(chunk, np.nan)] * (seats - 1)])
        state, out = step(state, prepared, chunks, seats=np.array([2, -1, 0, 3, 4, 5][:seats]))
        outputs.append(out.data[0])
    assert_equals_whole(np.concatenate(outputs), function, params, x)
    assert all((leaf[1] == 7).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_long_sums_are_split_and_outlast_shared_memory(dtype, implementation):
    shapes = [(2048, 128), (128, 2048), (2048, 256)]
    params = [jnp.asarray(weights(*shape, seed=i), dtype) for i, shape in enumerate(shapes)]
    function, pulse = lambda p, x: jnp.tanh(x @ p[0]) @ p[1] @ p[2], Pulse((1, 2048), dtype)
    stream, x = jpulse.pulsify(function, params, pulse, implementation=implementation), signal(pulse, 1)
    assert_equals_whole(stepped(stream, stream.prepare(params), x, 1), function, params, x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layers", "width", "batch", "dtype"),
    [
        ([attention, feed_forward], 384, (1, 1), "float32"),
        ([conformer, attention], 1024, (2, 1), "bfloat16"),
        ([feed_forward, conformer], 640, (1, 2), "float16"),
        ([feed_forward], 1536, (1, 1), "bfloat16"),
        ([conformer, feed_forward], 1024, (40, 2), "bfloat16"),
    ],
)
def test_stacks_are_right_and_the_same_on_every_run(layers, width, batch, dtype):
    def function(params, x):
        for layer, own in zip(layers, params):
            x = layer(own, x)
        return x

    (count, frames), params = batch, [draw(width, dtype, seed) for seed in range(len(layers))]
    stream = jpulse.pulsify(function, params, pulse := Pulse((frames, width), dtype))
    x, prepared = signal(pulse, 4 * count * frames).reshape(4, count, frames, width), stream.prepare(params)
    lanes = stream.lanes(count)
    run = jax.jit(lambda w, x: lax.scan(lambda state, x: lanes.step(state, w, x), lanes.init(), x)[1].data)
    first, *others = (np.asarray(run(prepared, x)) for _ in range(20))
    assert all(other.tobytes() == first.tobytes() for other in others)
    assert_equals_whole(first[:, -1].reshape(-1, width), function, params, x[:, -1].reshape(-1, width))


@pytest.mark.gpu
def test_two_pools_turn_at_once_on_one_card():
    params, pulse = draw(1024, "bfloat16"), Pulse((1, 1024), "bfloat16")
    stream, x = jpulse.pulsify(conformer, params, pulse), signal(pulse, 2000)

    def serve(pool):
        with pool.open() as handle:
            handle.write(x)
            assert sum(iter(pool.turn, 0)) == len(x)
            return handle.read()

    with concurrent.futures.ThreadPoolExecutor() as threads:
        for got in threads.map(serve, [jpulse.Pool(stream, params, lanes=1) for _ in range(2)]):
            assert_equals_whole(got, conformer, params, x)


def stack(params, x):
    for layer in params:
        x = conformer(layer, feed_forward(layer, x))
    return x


def test_the_number_of_arrays_does_not_grow_with_the_layers():
    params = [draw(128, seed=seed) for seed in range(4)]
    stream = jpulse.pulsify(stack, params, Pulse((2, 128)), implementation="pallas")
    assert len(jax.tree.leaves(stream.prepare(params))) == 2


def test_products_with_one_input_are_merged():
    params = draw(128)
    graph = jpulse.pulsify(attention, params, Pulse((2, 128))).graph("chain")
    assert "128x384" in graph and graph.count("reduce_sum") == 2


@pytest.mark.parametrize("function", [conformer, attention, tied])
def test_gradients_reach_the_weights_through_the_packing(function):
    params, pulse = draw(128), Pulse((2, 128))
    packing = jpulse.pulsify(function, params, pulse, implementation="interpret")
    stream, x = jpulse.pulsify(function, params, pulse), signal(pulse, 6)

    def in_steps(params, x):
        step = lambda state, chunk: stream.step(state, packing.prepare(params), chunk)
        return lax.scan(step, stream.init(), x.reshape(3, 2, 128))[1].data

    gradient = lambda f: jax.jit(jax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1)))(params, x)
    chex.assert_trees_all_close(gradient(in_steps), gradient(function), atol=2e-4)


@pytest.mark.parametrize("function", [feed_forward, recurrent])
def test_a_cpu_keeps_16_bit_matrices_in_float32(function):
    params, pulse = draw(128, "float16"), Pulse((2, 128), "float16")
    stream = jpulse.pulsify(function, params, pulse, implementation="xla")
    matrices = [x for x in jax.tree.leaves(stream.prepare(params)) if x.size >= 128 * 128]
    assert {x.dtype.name for x in matrices} == {"float32" if jax.default_backend() == "cpu" else "float16"}


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_snapshot_moves_between_layouts(by_hand):
    params, pulse, x = (
        draw(128, "bfloat16"),
        Pulse((2, 128), "bfloat16"),
        signal(Pulse((2, 128), "bfloat16"), 8),
    )
    stream = jpulse.pulsify(conformer, params, pulse)

    def pool(implementation):
        prepared = jax.jit(jpulse.pulsify(conformer, params, pulse, implementation=implementation).prepare)(
            params
        )
        served = (
            jpulse.from_step(stream.init, stream.step, prepared, pulse, done=stream.done)
            if by_hand
            else stream
        )
        return jpulse.Pool(served, pickle.loads(pickle.dumps(prepared)) if by_hand else prepared, lanes=1)

    first, second = pool("xla"), pool("pallas")
    with first.open() as handle:
        handle.write(x)
        first.turn()
        snapshot = handle.snapshot()
    with second.resume(snapshot) as handle:
        assert sum(iter(second.turn, 0)) == 3
        assert_equals_whole(handle.read(), conformer, params, x)


def test_a_pool_on_several_devices_takes_new_weights_in_another_layout():
    params, pulse = draw(128), Pulse((2, 128))
    stream, packing = (jpulse.pulsify(conformer, params, pulse, implementation=x) for x in (None, "pallas"))
    pool, x = (
        jpulse.Pool(stream, packing.prepare(draw(128, seed=1)), lanes=4, devices=jax.devices("cpu")),
        signal(pulse, 6),
    )
    pool.update(stream.prepare(params).unpacked())
    with pool.open() as handle:
        handle.write(x)
        assert sum(iter(pool.turn, 0)) == 3
        assert_equals_whole(handle.read(), conformer, params, x)


def test_a_chain_lowers_with_64_bit_types_enabled():
    params, pulse = draw(128), Pulse((2, 128))
    with jax.enable_x64():
        stream = jpulse.pulsify(conformer, params, pulse, implementation="pallas")
        assert launches(stream.step, stream.init(), stream.prepare(params), signal(pulse, 2)) == 1


def shifted(x, frames):
    return jnp.pad(x, ((frames, 0), (0, 0)), constant_values=0.25)[: len(x)]


STAGES = [
    feed_forward,
    attention,
    filter_last,
    narrow,
    recurrent,
    lambda p, x: x @ p["out"],
    lambda p, x: x @ p["out"].T * p["gain"],
    lambda p, x: (x @ p["gate"])[:, ::2] - (shifted(x, 1) @ p["up"])[:, 1::2],
    lambda p, x: jnp.pad(x @ p["up"], ((0, 2), (0, 0)))[2:, :128] + (x @ p["gate"])[:, 128:],
    lambda p, x: convolve(p["kernel"], x) + p["gain"],
    lambda p, x: convolve(p["kernel"], jax.nn.elu(x)) - x,
    lambda p, x: convolve(p["kernel"], jnp.pad(x, ((0, 1), (0, 0))))[1:],
    lambda p, x: lax.cond(p["gain"][0, 0] > 0, lambda: x @ p["out"], lambda: shifted(x, 2)),
    lambda p, x: jax.nn.leaky_relu(x),
    lambda p, x: jnp.where(x > 0, 0.5 * x, -0.0) + jnp.tanh(x),
    lambda p, x: shifted(x, 3),
    lambda p, x: x + x[:1],
]


@settings(max_examples=int(os.environ.get("JPULSE_GRAPHS", 8)))
@given(
    st.lists(
        st.tuples(st.sampled_from(STAGES), st.integers(0, 3), st.integers(0, 2)), min_size=2, max_size=6
    ),
    st.sampled_from([1, 3, 64, 128]),
    st.sampled_from(["pallas", "xla"]),
    st.integers(5, 200),
)
def test_random_graphs_on_either_layout(stages, frames, prepared_by, length):
    def function(params, x):
        values = [x]
        for stage, skip, layer in stages:
            values.append(stage(params[layer], values[-1]) + (values[-skip:][0] if skip else 0))
        return values[-1]

    params, pulse = [draw(128, "float16", seed) for seed in range(3)], Pulse((frames, 128), "float16")
    prepared = jpulse.pulsify(function, params, pulse, implementation=prepared_by).prepare(params)
    stream, x = jpulse.pulsify(function, params, pulse), signal(pulse, length)
    steps = (length + stream.outputs.delay) // frames + 1
    chunks = np.pad(x, ((0, steps * frames - length), (0, 0)), constant_values=np.nan).reshape(
        steps, frames, -1
    )
    step = lambda w, state, given: stream.step(state, w, given[0], length=given[1])
    lengths = np.clip(length - frames * np.arange(steps, dtype=np.int32), 0, frames)
    out = jax.jit(lambda w: lax.scan(functools.partial(step, w), stream.init(), (chunks, lengths))[1])(
        prepared
    )
    for got in (np.asarray(out.data)[np.asarray(out.valid)], stream.run(prepared, x)):
        assert_equals_whole(got, function, params, x, slack=4)
