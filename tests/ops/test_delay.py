import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ops.stream_reference import LATE_CLOCKS, clock_at, delayed, draw, scan, temporary_bytes

import jpulse


@given(st.integers(0, 30), st.integers(0, 40), st.integers(1, 6), st.integers(-3, 2))
def test_equals_its_definition(delay, overlap, pulse, axis):
    shape = [2, 3, 2]
    shape[axis] = pulse
    op, xs = jpulse.Delay(delay, overlap, axis), draw((2 * (delay + overlap) // pulse + 4, *shape))
    np.testing.assert_array_equal(scan(op, op.init(xs[0]), xs)[1], delayed(xs, delay, overlap, axis))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.complex64, jnp.bfloat16])
@pytest.mark.parametrize("delay", [1, 11])
def test_any_dtype(dtype, delay):
    op, xs = jpulse.Delay(delay, 1), draw((9, 2), dtype)
    ys = scan(op, op.init(jax.ShapeDtypeStruct((2,), dtype)), xs)[1]
    assert ys.dtype == dtype
    np.testing.assert_array_equal(ys, delayed(xs, delay, 1))


def test_lanes_at_different_positions_cross_every_counter_limit():
    op, xs = jpulse.Delay(17, 2), draw((30, 3, len(LATE_CLOCKS)))
    assert op.is_ring(xs[0, :, 0])
    states = jax.vmap(op.init, 1)(xs[0])._replace(clock=jnp.stack([clock_at(n) for n in LATE_CLOCKS]))
    states, ys = jax.vmap(lambda state, xs: scan(op, state, xs), (0, 2), (0, 2))(states, xs)
    np.testing.assert_array_equal(ys, delayed(xs, 17, 2))
    np.testing.assert_array_equal(states.clock, [clock_at(n + 30) for n in LATE_CLOCKS])


@pytest.mark.parametrize("dilation", [1, 21])
def test_taps_are_slices_of_the_output(dilation):
    op, xs, starts = jpulse.Delay(1, 2 * dilation, axis=1), draw((30, 2, 4)), (0, dilation, 2 * dilation)
    step = lambda buffer, row: op.taps(buffer, *row, starts)
    _, taps = jax.lax.scan(step, op.buffer(xs[0]), (jnp.stack([clock_at(n) for n in range(30)]), xs))
    for start, tap in zip(starts, taps, strict=True):
        np.testing.assert_array_equal(tap, delayed(xs, 1, 2 * dilation, 1)[..., start : start + 4])


@pytest.mark.parametrize("delay", [1, 13])
def test_gradient(delay):
    op, xs, weights = jpulse.Delay(delay, 1), draw((10, 2)), draw((10, 3))
    gradient = jax.grad(lambda xs: (scan(op, op.init(xs[0]), xs)[1] * weights).sum())(xs)
    expected = [(delayed(unit.reshape(10, 2), delay, 1) * weights).sum() for unit in np.eye(20)]
    np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-6)


@pytest.mark.parametrize("lanes", [(), (1,), (3,)])
@pytest.mark.parametrize(("dtype", "axis"), [(jnp.float32, 0), (jnp.bfloat16, 1)])
def test_a_donated_step_never_copies_a_long_history(lanes, dtype, axis):
    op, x = jpulse.Delay(2**20 + 3, 5, axis), jax.ShapeDtypeStruct((8, 8), dtype)
    args = jax.eval_shape(op.init, x), x
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*lanes, *x.shape), x.dtype), args)
    step = jax.vmap(op.step) if lanes else op.step
    scanned = lambda state, x: jax.lax.scan(lambda state, _: step(state, x), state, length=3)
    assert temporary_bytes(step, *args) < 2**15
    assert temporary_bytes(scanned, *args) < 2**15


def test_taps_never_copy_a_long_overlap():
    op, x = jpulse.Delay(overlap=2**20), jax.ShapeDtypeStruct((4, 8), jnp.float32)
    taps = lambda buffer, clock, x: op.taps(buffer, clock, x, (0, 2**19, 2**20))
    assert temporary_bytes(taps, jax.eval_shape(op.buffer, x), clock_at(0), x) < 2**15


def test_a_short_history_is_shifted():
    assert not jpulse.Delay(overlap=6).is_ring(np.ones(1))
    assert jpulse.Delay(overlap=6).explain(np.ones(1)) == "xla (a short history is shifted)"
    assert jpulse.Delay(2**10, implementation="xla").explain(np.ones(16)) == "xla (asked for)"


@pytest.mark.parametrize(
    ("delay", "chunk"),
    [
        (2, np.ones((4, 5))),
        (2, np.ones((4, 3), int)),
        (2, np.ones(4)),
        (40, np.ones((5, 3))),
        (40, np.ones((40, 3))),
    ],
)
def test_a_chunk_that_does_not_fit_the_state(delay, chunk):
    op = jpulse.Delay(delay)
    with pytest.raises(ValueError, match="does not fit this state"):
        op.step(op.init(np.ones((4, 3))), chunk)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jpulse.Delay(-1), ValueError, "delay must be at least 0"),
        (lambda: jpulse.Delay(overlap=1.5), TypeError, "overlap must be a static integer"),
        (lambda: jpulse.Delay(implementation="triton"), ValueError, "implementation must be"),
        (lambda: jpulse.Delay(axis=1).init(np.ones(3)), ValueError, "axis 1 is out of range"),
        (lambda: jpulse.Delay(1).init(np.ones(0)), ValueError, "has no frames"),
        (lambda: jpulse.Delay(2**31).init(np.ones(1)), ValueError, "at most"),
        (
            lambda: jpulse.Delay(0, 2).taps(np.ones(2), clock_at(0), np.ones(1), [3]),
            ValueError,
            "from 0 to 2",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
