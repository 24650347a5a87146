import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensor.reference import BINARY, FOLDS, UNARY, fold, problems, spread, values

from jpulse import tensor


def check_derivatives(f, reference, arguments, rng):
    """Compares forward, reverse and second derivatives along a random line with finite differences."""
    direction = [np.asarray(rng.normal(size=np.shape(x))) for x in arguments]
    along = lambda h: reference(*(x + h * d for x, d in zip(arguments, direction)))
    weights = rng.normal(size=np.shape(along(0)))
    loss = lambda xs: jnp.sum(f(*xs) * weights)
    slope = lambda xs: sum(jnp.vdot(g, d) for g, d in zip(jax.grad(loss)(xs), direction))
    derivatives = lambda xs: (jax.jvp(f, xs, direction)[1], *jax.jvp(slope, [xs], [direction]))
    with jax.enable_x64():
        forward, reverse, second = jax.jit(derivatives)([np.asarray(x) for x in arguments])
    h = 1e-5
    first = (along(h) - along(-h)) / (2 * h)
    np.testing.assert_allclose(forward, first, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(reverse, np.sum(first * weights), rtol=1e-6, atol=1e-6)
    curvature = (along(h) - 2 * along(0) + along(-h)) / h**2
    np.testing.assert_allclose(second, np.sum(curvature * weights), rtol=1e-3, atol=1e-2)


def wide_problems(counts, reduces=True):
    return problems(counts, reduces, dtypes=[np.float64], extents=(2, 3))


@settings(max_examples=10)
@given(wide_problems(st.integers(1, 3)), st.sampled_from([0.5, 0.0]))
def test_contract(problem, beta):
    spec, operands, unary, rng = problem
    addend = values(rng, fold(spec, operands, unary).shape, np.float64)

    def contract(alpha, beta, addend, *xs):
        return tensor.contract(
            spec, *xs, unary=unary, alpha=alpha, addend=addend, beta=beta, addend_unary="sin"
        )

    reference = lambda alpha, beta, addend, *xs: alpha * fold(spec, xs, unary) + beta * np.sin(addend)
    check_derivatives(contract, reference, [1.5, beta, addend, *operands], rng)


@pytest.mark.parametrize("op", FOLDS)
def test_reduce(op):
    rng = np.random.default_rng(0)
    f = lambda a: tensor.reduce("ijk->j", a, op, unary="tanh")
    check_derivatives(f, lambda a: fold("ijk->j", [a], ["tanh"], op), [values(rng, (2, 3, 2), float)], rng)


@settings(max_examples=6)
@given(wide_problems(st.just(2), reduces=False), st.sampled_from(list(BINARY)))
def test_elementwise(problem, op):
    spec, operands, unary, rng = problem

    def reference(s, a, b):
        (a, b), _ = spread(spec, [a, b], unary)
        return BINARY[op](s[0] * a, s[1] * b)

    f = lambda s, a, b: tensor.elementwise(spec, a, b, ops=op, scales=s, unary=unary)
    check_derivatives(f, reference, [np.array([0.7, -1.3]), *operands], rng)


@pytest.mark.parametrize("op", ["min", "max"])
def test_every_tied_element_gets_the_whole_gradient(op):
    a = np.float32([2, 1, 2]) * (1 if op == "max" else -1)
    assert jax.grad(lambda a: tensor.reduce("i->", a, op))(a).tolist() == [1, 0, 1]


def test_kinks_of_unary_and_binary_ops():
    assert jax.grad(lambda a: tensor.contract(",", a, a + 1, unary=("abs", None)))(0.0) == 0
    assert jax.grad(lambda a: tensor.permute("->", a, unary="relu"))(0.0) == 0
    assert jax.grad(lambda a: tensor.elementwise(",", a, 1.0, ops="max"))(1.0) == 0.5


def test_a_product_with_zeros():
    gradient = jax.grad(lambda a: tensor.reduce("ij->i", a, "product").sum())(
        np.float32([[2, 0, 3], [0, 0, 5]])
    )
    assert gradient.tolist() == [[0, 6, 0], [0, 0, 0]]


@pytest.mark.parametrize("unary", ["identity", "exp", "sqrt", "log", "reciprocal"])
def test_zero_beta_keeps_the_addend_out_of_the_gradient(unary):
    a, c = np.ones(4, np.float32), np.float32([np.nan, np.inf, 0, 4])

    def loss(a, alpha, c, beta):
        return tensor.contract("i->i", a, alpha=alpha, addend=c, beta=beta, addend_unary=unary).sum()

    @jax.jit
    def derivatives(*xs):
        return jax.grad(loss, (0, 1, 2, 3))(*xs), jax.jvp(loss, xs, (a, 0.0, c, 0.0))[1]

    (of_a, of_alpha, of_c, of_beta), forward = derivatives(a, 2.0, c, 0.0)
    assert (of_a.tolist(), of_alpha, of_c.tolist(), forward) == ([2] * 4, 4, [0] * 4, 8)
    with np.errstate(all="ignore"):
        read = UNARY[unary](c[2:])
    np.testing.assert_allclose(of_beta, read[np.isfinite(read)].sum(), rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("alpha", [1.0, 2.0])
def test_gradients_have_the_operands_dtype(alpha, dtype):
    a, b = jnp.ones((600, 2), dtype), jnp.ones((2, 3), dtype)
    gradient = jax.jit(jax.grad(lambda b: tensor.contract("ij,jk", a, b, alpha=alpha).sum()))(b)
    assert (gradient.dtype, gradient.tolist()) == (dtype, [[600 * alpha] * 3] * 2)


def test_vmap_over_any_axis():
    rng = np.random.default_rng(0)
    a, b = values(rng, (3, 5, 3, 4)), values(rng, (4,))

    def run(a):
        return (
            tensor.contract("iij,j->i", a, b, unary="exp"),
            tensor.reduce("ijk->k", a, "min"),
            tensor.permute("ijk->kji", a),
            tensor.elementwise("iij,j->ji", a, b, ops="mul"),
        )

    diagonal = np.einsum("inij->nij", a)
    expected = np.exp(diagonal) @ np.exp(b), a.min((0, 2)), a.transpose(1, 3, 2, 0), (diagonal * b).mT
    for actual, wanted in zip(jax.jit(jax.vmap(run, 1))(a), expected):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5)
