import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lanes import steps
from lanes.steps import chunks, on_host

import jpulse


def add(total, x):
    return total + x, total + x


def counters(n, **options):
    return jpulse.Lanes(lambda: jnp.zeros(()), add, n, **options)


traced_step = jax.jit(counters(5).step)


@given(st.sampled_from([6, 300]), st.integers(0, 99))
def test_traced_seats_that_are_bad_count_as_empty(count, seed):
    seats, x = np.random.default_rng(seed).integers(-3, 8, count), np.arange(1, count + 1, dtype="f")
    state, y = traced_step(jnp.zeros(5), x, seats=seats)
    want_state, want_y = np.zeros(5), np.zeros(count)
    for row, lane in enumerate(seats):
        if 0 <= lane < 5 and not want_state[lane]:
            want_state[lane] = want_y[row] = x[row]
    np.testing.assert_array_equal(state, want_state)
    np.testing.assert_array_equal(y, want_y)


def test_wide_seat_numbers_do_not_wrap():
    with jax.enable_x64():
        state, _ = jax.jit(counters(5).step)(jnp.zeros(5), jnp.ones(2), seats=np.array([2**32 + 1, 2]))
    assert state.tolist() == [0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    "seats, message",
    [
        ([1, 1], "duplicate"),
        (jnp.array([0, 5]), "out of range"),
        ([-2, 0], "out of range"),
        ([2**32, 1], "out of range"),
        ([0.0, 1.0], "integers"),
        ([True, False], "integers"),
        ([[0, 1]], "one axis"),
        (0, "vector"),
        ([0, 1, 2], "each of 3 seats"),
        (None, "each of 5 seats"),
    ],
)
def test_concrete_seats_that_are_bad_are_refused(seats, message):
    with pytest.raises(ValueError, match=message):
        counters(5).step(jnp.zeros(5), jnp.ones(2), seats=seats)


def test_no_seats_at_all():
    lanes = jpulse.Lanes(*steps.own_carry(10), 3)
    state, y = lanes.step(lanes.init(), chunks(0), seats=[])
    assert y.shape == (0, 2, 8)
    chex.assert_trees_all_equal(on_host(lanes.reset(state, [])), on_host(lanes.init()))


def test_arguments_shared_per_seat_and_static_trace_once():
    traces = []

    def step(total, layer, x, *, length):
        traces.append(layer["act"])
        return total, layer["act"](x * layer["gain"] + layer["bias"]).sum() + jnp.float32(length)

    axes = ({"act": None, "gain": None, "bias": 0}, 1)
    lanes, x = jpulse.Lanes(lambda: 0.0, step, 4, in_axes=axes), np.array([[1, -2], [3, -4]], "f")
    for gain, length in [(2.0, 5), (3.0, 6)]:
        layer = {"act": jnp.abs, "gain": gain, "bias": np.array([0, 1], "f")}
        _, y = lanes.step(lanes.init(), layer, x, seats=[3, 1], length=length)
        assert y.tolist() == [4 * gain + length, 6 * gain - 2 + length]
    assert len(traces) == 1
    _, y = lanes.step(lanes.init(), {**layer, "act": jax.nn.relu}, x, seats=[3, 1], length=[1, 2])
    assert y.tolist() == [13, 2]


def test_without_seats_every_lane_steps():
    lanes = counters(3)
    state, _ = lanes.step(lanes.init(), jnp.array([1.0, 2.0, 3.0]))
    assert lanes.step(state, jnp.ones(3))[1].tolist() == [2, 3, 4]


@pytest.fixture(scope="module")
def used():
    lanes = jpulse.Lanes(*steps.own_carry(10), 4)
    state = lanes.init()
    for turn in range(8):
        state, _ = lanes.step(state, chunks(4, turn) * np.array([1, np.nan, 1, 1], "f")[:, None, None])
    return lanes, state


@pytest.mark.parametrize("ids", [1, [1, -1, 1], np.array([False, True, False, False])])
def test_reset_leaves_nothing_and_spares_the_others(used, ids):
    lanes, state = used
    after = on_host(lanes.reset(state, ids))
    for old, new, fresh in zip(*map(jax.tree.leaves, (on_host(state), after, on_host(lanes.init())))):
        np.testing.assert_array_equal(new[1], fresh[1])
        np.testing.assert_array_equal(new[[0, 2, 3]], old[[0, 2, 3]])


def test_a_live_stream_moves_to_other_lanes(used):
    lanes, state = used
    init, step = steps.own_carry(10)
    other, x = jpulse.Lanes(init, step, 9), chunks(1)
    moved = other.put(other.init(), 7, lanes.take(state, 3))
    want = lanes.step(state, x, seats=[3])[1]
    np.testing.assert_array_equal(other.step(moved, x, seats=[7])[1], want)
    np.testing.assert_allclose(step(lanes.take(state, 3), x[0])[1], want[0], rtol=1e-5)
    swapped = lanes.put(state, [0, 3], lanes.take(state, [3, 0]))
    np.testing.assert_array_equal(lanes.step(swapped, x, seats=[0])[1], want)


def test_lanes_out_of_range_are_refused_or_touch_nothing():
    lanes, state = counters(3), jnp.array([1.0, 2.0, 3.0])
    for lane in (-1, 3):
        with pytest.raises(ValueError, match="out of range"):
            lanes.take(state, lane)
        with pytest.raises(ValueError, match="out of range"):
            lanes.put(state, lane, state[0])
        assert jax.jit(lanes.take)(state, lane) == 0
        assert jax.jit(lanes.put)(state, lane, state[0]).tolist() == [1, 2, 3]
        assert jax.jit(lanes.reset)(state, lane).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="out of range"):
        lanes.reset(state, [3])


def test_a_state_that_does_not_fit_shows_both_structures():
    lanes, (init, _) = jpulse.Lanes(*steps.ring(10), 2), steps.ring(20)
    with pytest.raises(ValueError, match=r"(?s)expected: .*float32\[7, 16\].*given: .*float32\[12, 16\]"):
        lanes.put(lanes.init(), 0, init())
    with pytest.raises(ValueError, match="not a state of these lanes"):
        lanes.step(init(), chunks(2))
    widening = jpulse.Lanes(lambda: jnp.zeros((), int), add, 2)
    with (
        pytest.raises(ValueError, match=r"(?s)expected: int32\[\].*given: +float32\[\]"),
        jax.numpy_dtype_promotion("standard"),
    ):
        widening.step(widening.init(), jnp.ones(2))


def test_done_repr_and_construction():
    assert counters(2, done=lambda total: total > 1).done(jnp.array([0.0, 2.0])).tolist() == [False, True]
    assert repr(counters(2)) == "Lanes(2 lanes of 4 bytes)"
    with pytest.raises(TypeError, match="`done` function"):
        counters(2).done(jnp.zeros(2))
    with pytest.raises(ValueError, match="at least 1"):
        counters(0)
    with pytest.raises(TypeError, match="function of no arguments"):
        jpulse.Lanes(jnp.zeros(()), add, 2)
