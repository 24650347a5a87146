import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pool.streams import finish

import jpulse
from jpulse import Chunk, PerLane, Pulse


def stateless(function, *args, **options):
    return jpulse.from_step(tuple, lambda state, *args: (state, function(*args)), *args, **options)


def test_every_dtype_crosses_unchanged():
    dtypes = [bool, np.int8, np.uint16, jnp.bfloat16, np.float16, np.int32, np.float32, np.complex64]
    pool = jpulse.Pool(stateless(lambda xs: xs, [Pulse((3, 1), dtype) for dtype in dtypes]), lanes=1)
    values = np.random.default_rng(0).integers(0, 5, (10, 1))
    xs = [values.astype(dtype) for dtype in dtypes]
    xs[-1] *= 1 - 2j
    for got, x in zip(finish(pool, pool.open(), xs), xs, strict=True):
        assert got.dtype == x.dtype and np.array_equal(got, x)


def test_64_bits_cross_unchanged():
    with jax.enable_x64():
        pool = jpulse.Pool(stateless(lambda x: (x, x.astype(int)), Pulse(3, np.float64)), lanes=1)
        x = 2.0**40 + np.arange(7) / 3
        same, whole = finish(pool, pool.open(), x)
    assert np.array_equal(same, x) and np.array_equal(whole, x.astype(int))


@pytest.fixture(scope="module")
def two_rates():
    def mix(audio, video):
        low = video["light"] * video["gain"].sum(0)
        return {"fast": audio + jnp.repeat(low, 3), "slow": low[::2]}

    pulses = Pulse((2, 6), axis=-1), {"light": Pulse(2), "gain": Pulse((4, 2), axis=1)}
    return jpulse.Pool(stateless(mix, *pulses, axis={"fast": 1, "slow": 0}, min_length=2), lanes=1)


@pytest.mark.parametrize("frames", [2, 6, 13, 17, 18])
def test_inputs_at_two_rates_on_any_axis(two_rates, frames):
    draw = lambda *shape: np.random.default_rng(shape).normal(size=shape).astype("f")
    slow = -(-frames // 3)
    audio, light, gain, handle = draw(2, frames), draw(slow), draw(4, slow), two_rates.open()
    handle.write(audio[:, :1], None)
    with pytest.raises(ValueError, match="at least 2 frames"):
        handle.end()
    handle.write(audio[:, 1:], {"light": light, "gain": None})
    assert two_rates.turn() == 0
    with pytest.raises(ValueError, match=f"Input 1 has 0 frames, but {frames} frames .* go with {slow}"):
        handle.end()
    with pytest.raises(ValueError, match="shape"):
        handle.write(audio, {"light": light, "gain": gain[:3]})
    got, low = finish(two_rates, handle, None, {"light": None, "gain": gain}), light * gain.sum(0)
    np.testing.assert_allclose(got["fast"], audio + np.repeat(low, 3)[:frames], atol=1e-5)
    np.testing.assert_allclose(got["slow"], low[::2], atol=1e-5)


@pytest.mark.parametrize("multiple", [2, 3, 10])
def test_a_signal_is_padded_to_its_multiple(multiple):
    pool = jpulse.Pool(stateless(lambda x: x + 1, Pulse(4, multiple=multiple)), lanes=1)
    for frames in range(13):
        x = np.arange(1, frames + 1, dtype="f")
        assert finish(pool, pool.open(), x).tolist() == (np.pad(x, (0, -frames % multiple)) + 1).tolist()


def test_a_step_that_ends_its_own_stream():
    def step(state, x, *, length):
        """Keeps the positive frames, and adds their sum in a step of its own after the end."""
        total, ended = state
        valid = (jnp.arange(3) < length) & (x > 0)
        data = jnp.where(valid, x, 0)
        last = (ended == 1) & (jnp.arange(3) == 0)
        return (total + data.sum(), ended + jnp.int32(length < 3)), Chunk(
            data + jnp.where(last, total, 0), valid | last
        )

    stream = jpulse.from_step(lambda: (0.0, 0), step, Pulse(3), done=lambda state: state[1] > 1)
    pool = jpulse.Pool(stream, lanes=1)
    assert finish(pool, pool.open(), [1, -2, 3, -1, -1, -1, 5]).tolist() == [1, 3, 5, 9]


def test_shared_static_and_per_lane_arguments():
    def speak(layer, who, x, scale):
        return layer["act"](x + layer["table"][who["id"]]) * scale + jax.random.uniform(who["key"])

    layer, who = (
        {"act": jnp.abs, "table": np.array([-10, -20], "f")},
        {"id": np.int32(0), "key": jax.random.key(0)},
    )
    pool = jpulse.Pool(stateless(speak, layer, PerLane(who), Pulse(2), 1.0), layer, 3.0, lanes=2)
    x, keys = np.arange(5, dtype="f"), jax.random.split(jax.random.key(1))
    for i, handle in enumerate([pool.open({"id": i, "key": keys[i]}) for i in range(2)]):
        want = 3 * (10 * (i + 1) - x) + jax.random.uniform(keys[i])
        np.testing.assert_allclose(finish(pool, handle, x), want, rtol=1e-6)


def test_lanes_of_a_described_step_end_separately():
    op = jpulse.Delay(3)
    stream = jpulse.from_step(lambda: op.init(np.zeros(2, "f")), op.step, Pulse(2), delay=3)
    lanes, x = stream.lanes(3), np.array([[1, np.nan], [1, 2], [7, 7]], "f")
    state, done, valid = lanes.init(), [], []
    for length in ([1, 2, 2], [2, 0, 2], [2, 2, 2]):
        state, out = lanes.step(state, x, seats=[2, 0, -1], length=length)
        done.append(lanes.done(state).tolist())
        valid.append([row[mask].tolist() for row, mask in zip(*jax.device_get(out))])
        assert not np.asarray(out.data)[~np.asarray(out.valid)].any()
    assert valid == [[[], [], []], [[1], [1], []], [[], [2], []]]
    assert done == [[False, False, False], [False, False, True], [True, False, True]]
    with pytest.raises(ValueError, match="pulse of 2 frames, not 3"):
        lanes.step(state, x, length=[2, 3, 0])


@pytest.mark.parametrize(
    "function, args, options, message",
    [
        (lambda x: x, (1.0,), {}, "must be a Pulse"),
        (jnp.sum, (Pulse(2),), {}, "no frames along axis 0"),
        (lambda x: Chunk(x, x > 0), (Pulse(2),), {}, "Chunks if `done` is given"),
        (lambda x: x, (Pulse(2),), {"delay": -1}, "delay must be"),
    ],
)
def test_from_step_refuses(function, args, options, message):
    with pytest.raises(ValueError, match=message):
        stateless(function, *args, **options)


def test_a_static_per_lane_leaf_cannot_change():
    pool = jpulse.Pool(stateless(lambda x, power: x**power, Pulse(2), PerLane(2)), lanes=1)
    with pytest.raises(ValueError, match="static, and cannot become 3"):
        pool.open(3)
    assert finish(pool, pool.open(2), [3.0]).tolist() == [9]
