import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pointwise.catalogue import CASES, KINKS, finite_difference, name_of, sum_to

from jpulse import pointwise

SHAPES = (3, 8), (8,)
assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6)


def test_every_op_has_a_case():
    assert {case.name for case in CASES} == set(pointwise.__all__) - {"unary", "binary", "Saves"}


@functools.cache
def derivatives(case):
    """The value, both kinds of first derivative, and the second derivatives of each element."""
    wrt = tuple(range(case.arity))

    def run(weights, *operands):
        y, backward = jax.vjp(case.op, *operands)
        forward = jax.jvp(case.op, operands, tuple(jnp.ones_like(x) for x in operands))[1]
        flat = [jnp.broadcast_to(x, y.shape).ravel() for x in operands]
        return y, backward(weights), forward, jax.vmap(jax.jacrev(jax.grad(case.op, wrt), wrt))(*flat)

    return jax.jit(run)


@pytest.mark.parametrize("case", CASES, ids=name_of)
@given(seed=st.integers(0, 2**32))
def test_values_and_derivatives_match_float64(case, seed):
    operands = case.inputs(seed, SHAPES)
    weights = np.random.default_rng(seed).normal(size=SHAPES[0]).astype(np.float32)
    y, gradients, forward, second = derivatives(case)(weights, *operands)
    slopes = [finite_difference(case.expected, operands, i) for i in range(case.arity)]

    assert_close(y, case.expected(*operands))
    assert_close(forward, sum(slopes), atol=1e-5)
    for i, operand in enumerate(operands):
        assert_close(gradients[i], sum_to(slopes[i] * weights, operand.shape), atol=1e-5)
        slope = lambda *xs, i=i: finite_difference(case.expected, xs, i, 1e-4)
        for j in range(case.arity):
            expected = finite_difference(slope, operands, j, 1e-4).ravel()
            assert_close(second[i][j], expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float64])
def test_each_dtype_is_kept_and_rounded_once(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        operands = [case.inputs(0, SHAPES, dtype) for case in CASES]
        results = jax.jit(lambda all_: [case.op(*xs) for case, xs in zip(CASES, all_)])(operands)
    rtol, atol = (1e-12, 1e-14) if dtype == jnp.float64 else (0.501 * float(jnp.finfo(dtype).eps), 1e-6)
    for case, xs, y in zip(CASES, operands, results):
        assert y.dtype == dtype
        assert_close(np.asarray(y, np.float64), case.expected(*xs), rtol=rtol, atol=atol, err_msg=case.name)


@pytest.mark.parametrize("kink", KINKS)
def test_gradients_at_kinks(kink):
    op, point, expected = KINKS[kink]
    wrt = tuple(range(len(point)))
    reverse, forward = jax.jit(lambda *xs: (jax.grad(op, wrt)(*xs), jax.jacfwd(op, wrt)(*xs)))(*point)
    assert list(reverse) == list(forward) == expected


def test_accurate_gelu_has_the_true_gradient():
    assert_close(jax.grad(pointwise.accurate_gelu)(1.0), 1.0833155)


@pytest.mark.parametrize("gelu", [pointwise.fast_gelu, pointwise.accurate_gelu])
def test_gelu_gradients_far_out(gelu):
    assert jax.vmap(jax.grad(gelu))(np.float32([-1e30, -100, 100, 1e30])).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("repeats", [1, 20_000])
def test_nan_and_signed_zeros(repeats):
    tile = lambda *values: np.tile(np.float32(values), repeats)
    bits = lambda x: np.asarray(x).view(np.int32)
    a, b = tile(np.nan, 1, -np.nan, 0.0, -0.0), tile(1, np.nan, np.nan, -0.0, 0.0)
    assert (bits(pointwise.maximum(a, b)) == bits(tile(np.nan, np.nan, -np.nan, 0.0, 0.0))).all()
    assert (bits(pointwise.minimum(a, b)) == bits(tile(np.nan, np.nan, -np.nan, -0.0, -0.0))).all()
    np.testing.assert_array_equal(pointwise.relu(a), tile(np.nan, 1, np.nan, 0, 0))
    assert not np.signbit(pointwise.relu(a)[4::5]).any()
    np.testing.assert_array_equal(pointwise.clamp(a, 0.25, 0.5), tile(np.nan, 0.5, np.nan, 0.25, 0.25))
    np.testing.assert_array_equal(pointwise.nans_to(a, 7), tile(7, 1, 7, 0, 0))


def test_gradients_at_nan():
    assert jax.grad(pointwise.maximum, (0, 1))(np.nan, 1.0) == (0.5, 0.5)
    assert jax.grad(pointwise.nans_to, (0, 1))(np.nan, 2.0) == (0, 1)
    assert jax.grad(lambda x: pointwise.sqrt(pointwise.relu(x)))(-1.0) == 0


def test_powers_at_zero_and_below():
    for power in (pointwise.powf, pointwise.powi):
        assert [jax.grad(power)(0.0, n) for n in (0, 1, 2)] == [0, 1, 0]
        assert [jax.grad(jax.grad(power))(0.0, n) for n in (0, 1, 2)] == [0, 0, 2]
    assert jax.jit(jax.value_and_grad(pointwise.powi))(-2.0, 3) == (-8, 12)
    with pytest.raises(TypeError, match="integer exponent"):
        pointwise.powi(2.0, 0.5)


def test_parameters_are_differentiable():
    assert_close(jax.grad(pointwise.powf, 1)(2.0, 3.0), 8 * np.log(2))
    assert jax.grad(pointwise.huber_error, 2)(5.0, 1.0, 1.5) == 2.5
    x = np.float32([-3, -2, 0, 4])
    assert jax.grad(lambda low, high: pointwise.clamp(x, max=high, min=low).sum(), (0, 1))(-1.0, 1.0) == (
        2,
        1,
    )


def test_bce_is_finite_for_large_logits():
    assert pointwise.bce_with_logits(np.float32([-1e4, 1e4]), 0.25).tolist() == [2500, 7500]


def test_a_broadcast_gradient_is_summed_in_float32():
    x = jnp.ones((1024, 2), jnp.bfloat16)
    gradient = jax.grad(lambda b: pointwise.add(x, b).astype(jnp.float32).sum())(x[0])
    assert gradient.dtype == jnp.bfloat16
    assert gradient.tolist() == [1024, 1024]
