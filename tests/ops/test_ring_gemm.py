import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.stream_reference import LATE_CLOCKS, clock_at, draw, ring_products, scan, temporary_bytes

import jpulse

both_rings = pytest.mark.parametrize("ring", ["rows", "contracted"])


def inputs(ring, steps, slots, u, m=2, width=3, leading=((), ()), dtype=np.float32):
    a, slot = ((m, width), (u, width)) if ring == "rows" else ((m, slots * u), (width, u))
    return draw((steps, *leading[0], *a), dtype), draw((steps, *leading[1], *slot), dtype, seed=1)


@both_rings
@settings(max_examples=10)
@given(
    slots=st.integers(1, 5),
    u=st.integers(1, 4),
    m=st.integers(1, 3),
    leading=st.sampled_from(
        [((2, 3), (2, 3)), ((2, 3), (2, 1)), ((2, 3), (3,)), ((), (2,)), ((2, 1), (1, 3))]
    ),
)
def test_equals_its_definition(ring, slots, u, m, leading):
    op, (a, new) = jpulse.RingGemm(slots, ring), inputs(ring, 2 * slots + 1, slots, u, m, leading=leading)
    y = scan(op, op.init(new[0]), a, new)[1]
    np.testing.assert_allclose(y, ring_products(a, new, slots, ring), atol=1e-5)


@both_rings
def test_lanes_at_different_positions_cross_every_counter_limit(ring):
    op, (a, new) = jpulse.RingGemm(7, ring), inputs(ring, 16, 7, 3, leading=[(len(LATE_CLOCKS),)] * 2)
    states = jax.vmap(op.init)(new[0])._replace(clock=jnp.stack([clock_at(n) for n in LATE_CLOCKS]))
    y = jax.vmap(lambda state, *xs: scan(op, state, *xs)[1], (0, 1, 1), 1)(states, a, new)
    np.testing.assert_allclose(y, ring_products(a, new, 7, ring), atol=1e-5)


@both_rings
@pytest.mark.parametrize("seats", [[5], [6, -1, 0, 3]])
def test_seated_lanes_alone_change(ring, seats):
    op, (a, new) = jpulse.RingGemm(3, ring), inputs(ring, 4, 3, 2, leading=[(len(seats),)] * 2)
    lanes = jpulse.Lanes(lambda: op.init(new[0, 0]), op.step, 7)
    state, step, live = lanes.init(), jax.jit(lanes.step), np.array(seats) >= 0
    for i, expected in enumerate(ring_products(a, new, 3, ring)):
        state, y = step(state, a[i], new[i], seats=np.array(seats))
        np.testing.assert_allclose(y[live], expected[live], atol=1e-5)
    assert not np.any(lanes.take(state, 1).buffer)


@both_rings
def test_gradient(ring):
    op, (a, new) = jpulse.RingGemm(3, ring), inputs(ring, 5, 3, 2)
    weights = draw(ring_products(a, new, 3, ring).shape, seed=2)
    gradients = jax.grad(lambda *xs: (scan(op, op.init(new[0]), *xs)[1] * weights).sum(), (0, 1))(a, new)
    # The product is linear in each operand.
    da, dnew = draw(a.shape, seed=3), draw(new.shape, seed=4)
    expected = [(ring_products(*xs, 3, ring) * weights).sum() for xs in ((da, new), (a, dnew))]
    np.testing.assert_allclose([np.vdot(gradients[0], da), np.vdot(gradients[1], dnew)], expected, rtol=1e-4)


def test_empty_seats_reach_no_gradient():
    op, (a, new) = jpulse.RingGemm(2), inputs("rows", 3, 2, 1)
    lanes, seats = jpulse.Lanes(lambda: op.init(new[0]), op.step, 2), np.array([-1, 0, -1])
    a[[0, 2]] = new[[0, 2]] = np.nan
    gradient = jax.grad(lambda new: lanes.step(lanes.init(), a, new, seats=seats)[1][1].sum())(new)
    np.testing.assert_allclose(gradient[:, 0], [np.zeros(3), a[1].sum(0), np.zeros(3)], atol=1e-6)


def test_one_row_against_a_long_contracted_ring():
    op, (a, new) = jpulse.RingGemm(3, "contracted", "xla"), inputs("contracted", 4, 3, 100, m=1)
    y = scan(op, op.init(new[0]), a, new)[1]
    np.testing.assert_allclose(y, ring_products(a, new, 3, "contracted"), atol=1e-4)


def test_integers_are_exact():
    op, (a, new) = jpulse.RingGemm(2), inputs("rows", 3, 2, 1, dtype=np.int32)
    y = scan(op, op.init(new[0]), a, new)[1]
    assert y.dtype == np.int32
    np.testing.assert_array_equal(y, ring_products(a, new, 2, "rows"))


def test_an_empty_product_leaves_the_state_alone():
    op, slot = jpulse.RingGemm(3), np.ones((2, 4), np.float32)
    before, _ = op.step(op.init(slot), slot, slot)
    after, y = op.step(before, slot[:0], -slot)
    assert y.shape == (0, 6)
    jax.tree.map(np.testing.assert_array_equal, after, before)


@both_rings
@pytest.mark.parametrize("lanes", [(), (3,)])
def test_a_donated_step_never_copies_the_ring(ring, lanes):
    op, (a, new) = jpulse.RingGemm(2**12, ring), inputs(ring, 1, 2**12, 1, 1, 128, [lanes] * 2)
    init, step = (jax.vmap(op.init), jax.vmap(op.step)) if lanes else (op.init, op.step)
    state = jax.eval_shape(init, new[0])
    assert temporary_bytes(step, state, a[0], new[0]) < state.buffer.size * 4 / 10


def step_once(op, first, a, slot):
    return op.step(op.init(np.ones(first)), np.ones(a), np.ones(slot))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jpulse.RingGemm(0), "slots must be at least 1"),
        (lambda: jpulse.RingGemm(2, "columns"), "ring must be one of"),
        (lambda: jpulse.RingGemm(2).init(np.ones(3)), r"a slot is \[..., u, K\]"),
        (lambda: jpulse.RingGemm(2**31).init(np.ones((1, 1))), "at most"),
        (lambda: step_once(jpulse.RingGemm(2), (1, 4), (1, 4), (2, 4)), "does not fit this state"),
        (lambda: step_once(jpulse.RingGemm(2, "contracted"), (4, 3), (1, 3), (4, 3)), r"\[..., m, 6\]"),
        (lambda: step_once(jpulse.RingGemm(2), (2, 1, 4), (3, 1, 4), (2, 1, 4)), "do not broadcast"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
