import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pointwise.catalogue import CASES, KINKS, finite_difference, name_of, sum_to

import jpulse
from jpulse import pointwise


def streamed_with_gradients(model, pulse, shared, x):
    stream = jpulse.pulsify(model, shared, jpulse.Pulse((pulse, *x.shape[1:])))

    def run(shared, x):
        y, backward = jax.vjp(stream.run, shared, x)
        return y, backward(jnp.ones_like(y))

    return jax.jit(run)(shared, x)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_a_stream_matches_float64_in_values_and_gradients(case):
    """The signal ends within a pulse, where frames past the end must not bring NaN into a gradient."""
    x, *shared = operands = case.inputs(0, [(11, 3), (3,)])
    y, (of_shared, of_x) = streamed_with_gradients(lambda shared, x: case.op(x, *shared), 4, shared, x)
    np.testing.assert_allclose(y, case.expected(*operands), rtol=2e-5, atol=2e-6)
    for i, gradient in enumerate([of_x, *of_shared]):
        expected = sum_to(finite_difference(case.expected, operands, i), operands[i].shape)
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kink", KINKS)
def test_a_stream_keeps_the_gradients_at_kinks(kink):
    op, (point, *shared), (at_point, *at_shared) = KINKS[kink]
    x = np.full(5, point, np.float32)
    _, (of_shared, of_x) = streamed_with_gradients(lambda shared, x: op(x, *shared), 2, shared, x)
    assert of_x.tolist() == [at_point] * 5
    assert of_shared == [5 * slope for slope in at_shared]


def test_a_large_pulse_with_a_broadcast_operand():
    x = np.random.default_rng(0).integers(-1, 2, (150, 512)).astype(np.float32)
    floor = np.zeros(512, np.float32)
    y, (of_floor, of_x) = streamed_with_gradients(lambda b, x: pointwise.maximum(x, b), 64, floor, x)
    np.testing.assert_array_equal(y, np.maximum(x, 0))
    np.testing.assert_array_equal(of_x, (1 + x) / 2)
    np.testing.assert_array_equal(of_floor, ((1 - x) / 2).sum(0))


def test_forward_and_second_derivatives_of_a_stream():
    """The exponent is constant, so its own derivative, NaN for a negative base, must play no part."""
    x = np.linspace(-2, 2, 7 * 64, dtype=np.float32).reshape(7, 64)
    stream = jpulse.pulsify(lambda x: pointwise.powf(x, 3.0), jpulse.Pulse((2, 64)))
    first = lambda x: jax.grad(lambda x: stream.run(x).sum())(x)
    np.testing.assert_allclose(jax.grad(lambda x: first(x).sum())(x), 6 * x, rtol=1e-5)
    np.testing.assert_allclose(jax.jvp(stream.run, (x,), (np.ones_like(x),))[1], 3 * x * x, rtol=1e-5)
