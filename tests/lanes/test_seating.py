import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lanes import steps
from lanes.steps import chunks, on_host
from lanes.toy_kernel import SLOTS, WIDTH, reference, window_sum

import jpulse

name = lambda make: make.__name__


@pytest.mark.parametrize(
    "make", [*steps.IN_PLACE, *steps.GATHERED, steps.ring_gemm, steps.stateless], ids=name
)
def test_each_stream_gets_what_it_would_alone(make):
    init, step = make(10)
    lanes, step, rng = jpulse.Lanes(init, step, 5), jax.jit(step), np.random.default_rng(0)
    state, alone = lanes.init(), [init()] * 5
    for turn in range(24):
        seats, x = rng.permutation([0, 1, 2, 3, 4, -1])[:4], chunks(4, turn)
        x[seats <= 0] = np.nan  # Lane 0 and the empty seats are bad neighbours.
        before = on_host(state)
        state, y = lanes.step(state, x, seats=seats)
        for row, lane in enumerate(seats):
            want = np.zeros_like(x[row])
            if lane >= 0:
                alone[lane], want = step(alone[lane], x[row])
            np.testing.assert_allclose(y[row], want, rtol=1e-4, atol=1e-4)
        idle = np.setdiff1d(range(5), seats)
        for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(on_host(state))):
            assert old[idle].tobytes() == new[idle].tobytes()
    assert np.isfinite(y[seats > 0]).all()


def scratch_bytes(function, state, *args, **kwargs):
    compiled = jax.jit(function, donate_argnums=0).lower(state, *args, **kwargs).compile()
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


@pytest.mark.parametrize("seats", [1, 4])
@pytest.mark.parametrize("make", steps.IN_PLACE, ids=name)
def test_a_turn_copies_no_ring(make, seats):
    history = 2**14
    lanes = jpulse.Lanes(*make(history), 64)
    used = scratch_bytes(lanes.step, jax.eval_shape(lanes.init), chunks(seats), seats=np.arange(seats))
    assert used < history * 8 * 4 / 4


@pytest.mark.parametrize("seats", [1, 4])
@pytest.mark.parametrize("make", [*steps.GATHERED, steps.ring_gemm], ids=name)
def test_a_turn_needs_no_more_memory_among_more_lanes(make, seats):
    lanes = jpulse.Lanes(*make(32), 2**16)
    assert (
        scratch_bytes(lanes.step, jax.eval_shape(lanes.init), chunks(seats), seats=np.arange(seats)) < 2**16
    )


def test_reset_and_put_touch_only_their_lanes():
    init, step = steps.ring(32)
    lanes = jpulse.Lanes(init, step, 2**16)
    state = jax.eval_shape(lanes.init)
    assert scratch_bytes(lanes.reset, state, np.arange(4)) < 2**16
    assert scratch_bytes(lanes.put, state, 3, init()) < 2**16


@pytest.mark.parametrize("make", [steps.short_delay, steps.vmap_inside_layers], ids=name)
def test_gradients_through_turns(make):
    init, step = make(10)
    lanes, xs = jpulse.Lanes(init, step, 4), chunks(24).reshape(8, 3, 2, 8)

    def seated(xs):
        turn = lambda state, x: lanes.step(state, x, seats=[3, -1, 1])
        return (jax.lax.scan(turn, lanes.init(), xs)[1] ** 2).sum()

    def alone(xs):
        return (jax.vmap(lambda xs: jax.lax.scan(step, init(), xs)[1], 1)(xs[:, ::2]) ** 2).sum()

    chex.assert_trees_all_close(*[jax.jit(jax.grad(f))(xs) for f in (seated, alone)], atol=1e-4, rtol=1e-4)


def test_an_empty_seat_adds_nothing_to_gradients():
    def step(state, gain, x):
        return (state[0] + x, state[1]), jnp.sin(gain * (state[0] + x))

    lanes = jpulse.Lanes(lambda: (0.0, jax.random.key(0)), step, 3, in_axes=(None, 0))
    state = jnp.array([np.nan, 1, 2]), lanes.init()[1]
    loss = lambda gain, x: lanes.step(state, gain, x, seats=[-1, 2])[1].sum()
    x = jnp.array([np.nan, 1])
    np.testing.assert_allclose(jax.grad(loss)(1.0, x), 3 * np.cos(3), rtol=1e-5)
    np.testing.assert_allclose(jax.grad(loss, 1)(1.0, x), [0, np.cos(3)], rtol=1e-5)


def test_vmap_over_pools():
    lanes = jpulse.Lanes(*steps.vmap_inside_layers(10), 3)
    xs, seats = chunks(32).reshape(2, 8, 2, 2, 8), np.array([[2, 0], [-1, 1]])
    run = lambda xs, seats: jax.lax.scan(lambda s, x: lanes.step(s, x, seats=seats), lanes.init(), xs)
    both = jax.vmap(run)(xs, seats)
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], both), run(xs[1], seats[1]), atol=1e-5)


def toy_lanes(implementation, gain_axis):
    def step(state, x, gain):
        ring, y = window_sum(state[0], (state[1] % SLOTS, x), (gain,), implementation=implementation)
        return (ring, state[1] + 1), y

    return jpulse.Lanes(lambda: (jnp.ones((SLOTS, WIDTH)), 0), step, 4, in_axes=(0, gain_axis))


@pytest.mark.parametrize("gain_axis", [None, 0])
@pytest.mark.parametrize("implementation", [None, "interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_a_kernel_is_seated(implementation, gain_axis):
    lanes, rng = toy_lanes(implementation, gain_axis), np.random.default_rng(0)
    x, gains = rng.normal(size=(2, 3, WIDTH)).astype("f")
    gain = gains if gain_axis == 0 else gains[0]
    (rings, _), y = lanes.step(lanes.init(), x, gain, seats=[3, -1, 0])
    for row, lane in [(0, 3), (2, 0)]:
        want = reference(jnp.ones((SLOTS, WIDTH)), 0, x[row], np.broadcast_to(gain, x.shape)[row])
        chex.assert_trees_all_close((rings[lane], y[row]), want, atol=1e-5)
    assert (rings[1:3] == 1).all() and not y[1].any()


def test_seats_are_one_launch_on_the_whole_pool():
    lanes, x = toy_lanes(None, None), np.ones((3, WIDTH), "f")
    traced = jax.jit(lanes.step).trace(lanes.init(), x, x[0], seats=np.arange(3))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    (launch,) = [line for line in lines if "custom_call @mosaic_gpu" in line]
    assert f"tensor<4x{SLOTS}x{WIDTH}xf32>" in launch
    assert not any(f"tensor<3x{SLOTS}x{WIDTH}xf32>" in line for line in lines)
