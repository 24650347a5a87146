import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jpulse import tensor

nan, inf = np.nan, np.inf


def assert_same(actual, expected):
    """Equal in NaN and in the sign of zero too."""
    actual, expected = np.broadcast_arrays(np.asarray(actual, np.float64), np.asarray(expected, np.float64))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


# XLA takes another path for long reductions.
@pytest.mark.parametrize(("n", "dtype"), [(2, "float16"), (5000, "float32"), (5000, "float64")])
@pytest.mark.parametrize(("op", "sign"), [("min", 1), ("max", -1)])
def test_min_and_max_folds_keep_nan_and_the_sign_of_zero(op, sign, n, dtype):
    special = np.tile([-0.0, nan, -nan, -inf, -2], 3)
    a = np.zeros((15, n))
    a[np.arange(15), np.repeat([0, n // 2, n - 1], 5)] = special
    a = (sign * a).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        assert_same(tensor.reduce("ij->i", a, op), sign * special)
        assert_same(tensor.reduce("ji->i", a.T, op), sign * special)


@pytest.mark.parametrize("unary", ["relu", "abs", "sqrt", "exp", "log", "tanh", "reciprocal"])
def test_a_long_sum_keeps_nan_through_its_unary_op(unary):
    a = np.ones((3, 5000), np.float32)
    a[1, 77] = nan
    assert np.isnan(tensor.reduce("ij->i", a, unary=unary)).tolist() == [False, True, False]


def test_elementwise_nan_and_signed_zeros():
    a, b = np.float32([nan, 1, 0.0, -0.0]), np.float32([1, nan, -0.0, 0.0])
    assert_same(tensor.elementwise("i,i->i", a, b, ops="min"), [nan, nan, -0.0, -0.0])
    assert_same(tensor.elementwise("i,i->i", a, b, ops="max"), [nan, nan, 0.0, 0.0])
    assert_same(tensor.permute("i->i", a, unary="relu"), [nan, 1, 0.0, 0.0])


@pytest.mark.parametrize("n", [1, 2, 16, 300])
def test_sums_start_from_plus_zero(n):
    zeros, ones = np.full((n, n), -0.0, np.float32), np.ones((n, n), np.float32)
    specs = ["ij,jk->ik", "ij,ij->i", "ij,kl->ik"]
    sums = jax.jit(lambda a, b: [tensor.contract(spec, a, b) for spec in specs] + [tensor.reduce("ij->j", a)])
    for result in sums(zeros, ones) + sums(-zeros, -ones):
        assert_same(result, 0.0)
    assert_same(tensor.contract("ij,j->i", zeros, ones[0]), 0.0)
    assert_same(tensor.contract("ij,jk->ik", zeros[:1], ones), 0.0)


def test_minus_zero_survives_where_nothing_is_summed():
    zeros, ones = np.full(2, -0.0, np.float32), np.ones(2, np.float32)
    assert_same(tensor.contract("i,j->ij", zeros, ones), -0.0)
    assert_same(tensor.reduce("i->i", zeros), -0.0)
    assert_same(tensor.reduce("ii->i", np.diag(zeros)), -0.0)


@pytest.mark.parametrize("beta", [0.0, -0.0, 0])
def test_zero_beta_ignores_the_addend(beta):
    a, c = np.float32([1, 2, 3, -0.0, -0.0]), np.float32([nan, inf, -inf, 1, -1])
    run = lambda beta: tensor.contract("i->i", a, addend=c, beta=beta)
    for result in (run(beta), jax.jit(run)(beta), jax.jit(lambda: run(beta))()):
        assert_same(result, a)
    assert_same(run(2.0), [nan, inf, -inf, 2, -2])


def test_other_zero_scalars_do_not_hide_nan():
    a = np.float32([nan, inf, 1])
    run = lambda: (tensor.permute("i->i", a, alpha=0.0), tensor.elementwise("i,->i", a, 0.0, scales=(0, 1)))
    for result in run() + jax.jit(run)():
        assert_same(result, [nan, nan, 0.0])


@pytest.mark.parametrize(("op", "empty"), [("sum", 0.0), ("product", 1.0), ("min", inf), ("max", -inf)])
def test_empty_reductions_get_the_epilogue(op, empty):
    a, c = np.ones((2, 0), np.float32), np.float32([1, 2])
    assert_same(tensor.reduce("ij->i", a, op, alpha=2.0, addend=c, beta=3.0), 2 * empty + 3 * c)
    assert_same(tensor.reduce("ij->i", a, op, alpha=0.0), 0.0 * empty)
    assert tensor.reduce("ij->j", a, op).shape == (0,)


def test_an_empty_sum_has_no_terms_to_hold_nan():
    empty, nans = np.ones((2, 0), np.float32), np.full((2, 1), nan, np.float32)
    assert tensor.contract("ij,ij->i", empty, nans).tolist() == [0, 0]
    assert tensor.contract("ij,ik->i", empty, nans).tolist() == [0, 0]


def test_values_off_the_diagonal_are_not_read():
    a = np.float32([[1, nan], [-1, 4]])
    value, gradient = jax.value_and_grad(lambda a: tensor.contract("ii", a, unary="sqrt"))(a)
    assert (value, gradient.tolist()) == (3, [[0.5, 0], [0, 0.25]])


def test_sixteen_bit_inputs_do_not_overflow_on_the_way():
    a = np.full((2, 2), 300, np.float16)
    assert_same(tensor.contract("ij,jk->ik", a, a, alpha=1e-3), 180)
    assert_same(tensor.contract("ij,jk->ik", a, a, out_dtype=np.float32), 180_000)
    assert_same(tensor.reduce("ij->i", a, "product", alpha=1e-3), 90)


def test_compute_dtype_sets_the_arithmetic():
    a, b = np.float32([1e8]), np.float32([1])
    cancel = lambda *xs, **types: tensor.elementwise("i,i,i->i", *xs, scales=(1, 1, -1), **types)
    with jax.enable_x64():
        assert cancel(a, b, a).tolist() == cancel(a, b, a, compute_dtype="f4", out_dtype="f8").tolist() == [0]
        wide = cancel(a, b, a, compute_dtype=np.dtype(np.float64))
        assert (wide.tolist(), wide.dtype) == ([1], np.float32)
        assert cancel(a, b.astype(np.float64), a, compute_dtype=np.float32).tolist() == [1]


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_float64_is_rounded_once_to_sixteen_bits(dtype):
    eps = float(jnp.finfo(dtype).eps)
    a = np.array([1 + eps / 2 + 2**-40, 1 + 1.5 * eps - 2**-40, 1 + eps / 2, -0.0, nan, 1e300])
    with jax.enable_x64():
        assert_same(tensor.permute("i->i", a, out_dtype=dtype), [1 + eps, 1 + eps, 1, -0.0, nan, inf])


def test_float64_is_rounded_once_to_a_subnormal():
    with jax.enable_x64():
        assert_same(tensor.permute("->", np.array(2**-25 + 2**-60), out_dtype=np.float16), 2**-24)
