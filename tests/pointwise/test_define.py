import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jpulse import pointwise


def test_the_given_derivative_is_used_in_both_modes():
    straight_through = pointwise.unary(jnp.round, 1.0, saves="nothing")
    assert jax.value_and_grad(straight_through)(2.25) == (2, 1)
    assert jax.jvp(straight_through, (2.25,), (3.0,)) == (2, 3)


def test_parameters_follow_what_is_saved():
    grow = pointwise.unary(lambda x, rate: jnp.exp(rate * x), lambda y, rate: rate * y, saves="output")
    assert jax.grad(jax.grad(grow))(0.0, 3.0) == 9
    assert jax.grad(lambda x: grow(x, rate=2.0))(0.0) == 2
    assert jax.grad(grow, 1)(5.0, 0.0) == 5


@jax.numpy_dtype_promotion("standard")
def test_operands_promote_as_in_jax():
    narrow = jnp.ones(2, jnp.bfloat16)
    assert pointwise.mul(narrow, 2).dtype == pointwise.mul(narrow, narrow > 0).dtype == jnp.bfloat16
    assert pointwise.add(narrow, jnp.ones(2)).dtype == pointwise.exp(0).dtype == jnp.float32
    assert jax.grad(lambda x: pointwise.mul(x, np.int32([2, 3])).sum())(narrow).tolist() == [2, 3]


def test_ops_work_inside_scan_and_checkpoint():
    step = jax.checkpoint(lambda x, _: (pointwise.mul(pointwise.abs(x), x), None))
    assert jax.grad(lambda x: jax.lax.scan(step, x, length=2)[0])(-2.0) == 32


def test_empty_operands():
    gradient = jax.grad(lambda b: pointwise.maximum(jnp.ones((0, 2)), b).sum())(jnp.ones(2))
    assert gradient.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pointwise.unary(jnp.exp, jnp.exp, saves="both"), ValueError, "not 'both'"),
        (lambda: pointwise.exp(np.arange(3)), TypeError, "exp needs a floating-point operand"),
        (lambda: pointwise.abs(1j), TypeError, "abs takes real arrays"),
        (lambda: pointwise.abs([1.0]), TypeError, "abs takes real arrays"),
        (lambda: pointwise.add(1.0), TypeError, "add takes 2 operand"),
        (lambda: pointwise.clamp(1.0, 0.0), TypeError, "'max'"),
        (lambda: pointwise.add(np.ones(2), np.ones(3)), TypeError, r"\(2,\), \(3,\)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
