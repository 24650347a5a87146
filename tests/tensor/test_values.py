import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensor.reference import BINARY, FOLDS, UNARY, assert_rounded_once, fold, problems, spread, values

from jpulse import tensor

SCALARS = st.sampled_from([1.0, -0.75, 2.5, 0.0])


def x64_for(operands):
    return jax.enable_x64(any(x.dtype == np.float64 for x in operands))


@settings(max_examples=50)
@given(problems(st.integers(1, 4)), SCALARS, st.none() | SCALARS, st.sampled_from(list(UNARY)))
def test_contract(problem, alpha, beta, addend_unary):
    spec, operands, unary, rng = problem
    expected = alpha * fold(spec, operands, unary)
    epilogue = {}
    if beta is not None:
        addend = values(rng, expected.shape[rng.integers(2) :], operands[0].dtype, addend_unary)
        expected = expected + beta * UNARY[addend_unary](addend.astype(np.float64))
        epilogue = {"addend": addend, "beta": beta, "addend_unary": addend_unary}
    with x64_for(operands):
        actual = tensor.contract(spec, *operands, unary=unary, alpha=alpha, **epilogue)
    assert_rounded_once(actual, expected, operands)


@pytest.mark.parametrize("op", FOLDS)
@settings(max_examples=10)
@given(problems(st.just(1), extents=(2, 3, 2, 3, 1, 0)))
def test_reduce(op, problem):
    spec, operands, unary, rng = problem
    folded = fold(spec, operands, unary, op)
    addend = values(rng, folded.shape, operands[0].dtype)
    with x64_for(operands):
        actual = tensor.reduce(spec, *operands, op, unary=unary, alpha=-0.5, addend=addend, beta=3.0)
    assert_rounded_once(actual, -0.5 * folded + 3 * addend.astype(np.float64), operands)


@given(problems(st.integers(2, 3), reduces=False), st.data())
def test_elementwise(problem, data):
    spec, operands, unary, _ = problem
    scales = [data.draw(SCALARS) for _ in operands]
    ops = [data.draw(st.sampled_from(list(BINARY))) for _ in operands[1:]]
    expected, *terms = (scale * x for scale, x in zip(scales, spread(spec, operands, unary)[0]))
    for op, term in zip(ops, terms):
        expected = BINARY[op](expected, term)
    with x64_for(operands):
        actual = tensor.elementwise(spec, *operands, ops=ops, scales=scales, unary=unary)
    assert_rounded_once(actual, expected, operands)


@pytest.mark.parametrize("unary", UNARY)
@settings(max_examples=2)
@given(st.permutations("ijk"))
def test_permute(unary, order):
    spec, a = "ijk->" + "".join(order), values(np.random.default_rng(0), (2, 3, 4), unary=unary)
    assert_rounded_once(tensor.permute(spec, a, unary=unary, alpha=2.0), 2 * fold(spec, [a], [unary]), [a])


@pytest.mark.parametrize(
    ("spec", "shapes", "explicit"),
    [
        ("...ij, ...jk -> ...ik", [(5, 1, 2, 3), (4, 3, 2)], "abij,bjk->abik"),
        ("i...,i...", [(3, 2, 4), (3, 4)], "iab,ib->ab"),
        ("i...j->ji", [(2, 3, 4, 5)], "iabj->ji"),
        ("i...i->...i", [(3, 2, 3)], "iai->ai"),
        ("ij->...j", [(2, 3)], "ij->j"),
        ("b...aB", [(2, 3, 4, 5)], "bxaB->xBab"),
        ("iii", [(3, 3, 3)], "iii->"),
        ("ijij,jk", [(2, 3, 2, 3), (3, 4)], "ijij,jk->k"),
        (",", [(), ()], ",->"),
    ],
)
def test_notation(spec, shapes, explicit):
    rng = np.random.default_rng(0)
    operands = [values(rng, shape) for shape in shapes]
    expected = fold(explicit, operands, ["identity"] * len(shapes))
    assert_rounded_once(tensor.contract(spec, *operands), expected, operands)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("spec", ["ij,jk->ik", "bij,bkj->bki", "ij,j->i", "jbi,jb->ib", "ij,jk,kb->ib"])
def test_narrow_matrix_products_round_once(spec, dtype):
    rng, sizes = np.random.default_rng(0), {"b": 2, "i": 5, "j": 600, "k": 3}
    operands = [values(rng, [sizes[mode] for mode in term], dtype) for term in spec.split("->")[0].split(",")]
    expected = fold(spec, operands, ["identity"] * len(operands))
    assert_rounded_once(tensor.contract(spec, *operands), expected, operands)
    assert_rounded_once(tensor.contract(spec, *operands, alpha=0.3), 0.3 * expected, operands)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_partial_sums_of_a_long_matrix_product_are_not_rounded(dtype):
    a, b = np.random.default_rng(0).integers(-8, 9, (2, 32, 2**15)).astype(np.float64)
    actual = tensor.contract("ij,kj->ik", a.astype(dtype), b.astype(dtype))
    np.testing.assert_array_equal(actual, (a @ b.T).astype(dtype))


def test_addend_modes_and_broadcast_output_modes():
    a, c = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([10, 20])
    result = tensor.reduce("ij->ik", a, addend=c, addend_modes="i", extents={"k": 3})
    assert result.tolist() == [[16] * 3, [35] * 3]
    assert tensor.contract("ij->ji", a, addend=a, addend_modes="ij", beta=-1.0).tolist() == [[0, 0]] * 3
    assert tensor.elementwise("i,->ki", c, 1.0, extents={"k": 2}).tolist() == [[11, 21]] * 2


def test_a_permutation_is_a_real_copy():
    a = jnp.arange(4.0)
    assert tensor.permute("i->i", a).unsafe_buffer_pointer() != a.unsafe_buffer_pointer()


def test_scalars_are_run_time_values():
    a, scalars = np.float32([1, 2]), np.float32([0, 1, 2])
    run = lambda s: tensor.reduce("i->", a, alpha=s + 1, addend=np.float32(10), beta=s)
    assert jax.jit(jax.vmap(run))(scalars).tolist() == [3, 16, 29]
    assert jax.jit(lambda s: tensor.elementwise("i,i->i", a, a, scales=s))(scalars[1:]).tolist() == [3, 6]


def test_a_chain_of_factors_makes_no_outer_product():
    vector, matrix = (jax.ShapeDtypeStruct((500,) * rank, np.float32) for rank in (1, 2))
    chain = jax.jit(functools.partial(tensor.contract, "ij,kl,jk,l->i"))
    compiled = chain.lower(matrix, matrix, matrix, vector).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * matrix.size / 10
