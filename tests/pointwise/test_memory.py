import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pointwise.catalogue import BINARY, CASES, finite_difference, name_of, sum_to

from jpulse import pointwise


def kept(f, *operands):
    """Where each array that the backward pass holds comes from. Scalar parameters do not count."""

    def forward(*operands):
        y, backward = jax.vjp(f, *operands)
        return y, [leaf for leaf in jax.tree.leaves(backward) if jnp.ndim(leaf)]

    jaxpr = jax.make_jaxpr(forward)(*operands).jaxpr
    y, *residuals = jaxpr.outvars
    names = {y: "output", **dict(zip(jaxpr.invars, ("left", "right")))}
    return sorted(names.get(residual, "another array") for residual in residuals)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_backward_keeps_only_what_is_declared(case, dtype):
    declared = {"nothing": [], "output": ["output"], "input": ["left", "right"][: case.arity]}[case.saves]
    assert kept(case.op, *case.inputs(0, [(4, 8), (8,)], dtype)) == declared


def test_scalar_ops_keep_nothing():
    for op in (pointwise.add, pointwise.sub, pointwise.mul, pointwise.div):
        assert kept(lambda x, op=op: op(x, 3.0), jnp.ones(8)) == []


def test_the_declaration_decides_what_is_kept():
    x = jnp.ones(8)
    assert kept(pointwise.unary(jnp.exp, jnp.exp, saves="input"), x) == ["left"]
    assert kept(pointwise.unary(jnp.expm1, lambda y: y + 1, saves="output"), x) == ["output"]
    assert kept(pointwise.unary(lambda x: 2 * x, lambda: 2, saves="nothing"), x) == []
    decay = pointwise.binary(lambda a, b: jnp.exp(a - b), lambda y: y, lambda y: -y, saves="output")
    assert kept(decay, x, x) == ["output"]
    assert jax.grad(decay, (0, 1))(1.0, 1.0) == (1, -1)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_a_donated_input_is_overwritten(case):
    inputs = case.inputs(0, [(64, 64), (64, 64)])
    operands = [jnp.array(x) for x in inputs]
    address = operands[-1].unsafe_buffer_pointer()
    compiled = jax.jit(case.op, donate_argnums=case.arity - 1).lower(*operands).compile()
    y = compiled(*operands)
    assert y.unsafe_buffer_pointer() == address
    assert compiled.memory_analysis().temp_size_in_bytes == 0
    np.testing.assert_allclose(y, case.expected(*inputs), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("broadcast", ["left", "right"])
@pytest.mark.parametrize("case", BINARY, ids=name_of)
def test_a_broadcast_gradient_needs_no_full_size_temporary(case, broadcast):
    # On a GPU, XLA does not bother to fuse the two gradients of an array of a few megabytes.
    m, n = (301, 203) if jax.default_backend() == "cpu" else (4099, 2051)
    shapes = [(m, 1), (m, n)] if broadcast == "left" else [(m, n), (n,)]
    operands = case.inputs(0, shapes)
    weights = np.random.default_rng(0).normal(size=(m, n)).astype(np.float32)
    backward = jax.jit(lambda weights, *operands: jax.vjp(case.op, *operands)[1](weights))
    compiled = backward.lower(weights, *operands).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < weights.nbytes / 8
    for i, gradient in enumerate(compiled(weights, *operands)):
        expected = sum_to(finite_difference(case.expected, operands, i) * weights, shapes[i])
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-5 * m)


@pytest.mark.parametrize("op", [pointwise.mul, pointwise.maximum])
def test_a_sixteen_bit_broadcast_gradient_needs_none_either(op):
    a, b = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((4096, 2048), (2048,)))
    compiled = jax.jit(lambda weights, a, b: jax.vjp(op, a, b)[1](weights)).lower(a, a, b).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * a.size / 4


def test_a_large_broadcast_has_forward_and_second_derivatives():
    a = np.random.default_rng(0).normal(size=(2, 131, 130)).astype(np.float32)
    loss = lambda b, a: pointwise.huber_error(a, b, 1.0).sum()
    first, second = jax.jit(jax.vmap(lambda a: (jax.jacfwd(loss)(0.0, a), jax.grad(jax.grad(loss))(0.0, a))))(
        a
    )
    np.testing.assert_allclose(first, -np.clip(a, -1, 1).sum((1, 2)), atol=1e-2)
    np.testing.assert_array_equal(second, (abs(a) < 1).sum((1, 2)))
