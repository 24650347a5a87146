import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ops.stream_reference import draw, temporary_bytes

import jpulse

shapes = lambda least, rank: st.lists(st.integers(least, 3), min_size=rank, max_size=3).map(tuple)


@given(shapes(1, 1), shapes(0, 0), st.sampled_from([np.float32, np.int8, bool, np.complex64]), st.data())
def test_equals_numpy_take(shape, index_shape, dtype, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    table = draw(shape, dtype)
    indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], index_shape)
    out = jpulse.gather(table, indices, axis)
    np.testing.assert_array_equal(out, np.take(table, indices, axis), strict=True)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_every_kind_of_value_keeps_its_bits(dtype):
    size = jnp.dtype(dtype).itemsize
    bits = (np.arange(2**16) * (1 if size == 2 else 2**16 + 1)).astype(f"u{size}").reshape(-1, 4)
    out = jax.jit(jpulse.gather)(bits.view(dtype), np.arange(len(bits))[::-1])
    np.testing.assert_array_equal(np.asarray(out).view(bits.dtype), bits[::-1])


@pytest.mark.parametrize(
    "index", [3, -4, 2**32, np.array([0, 2**32 + 1]), jnp.array([[3]]), [0, -4]], ids=str
)
def test_a_concrete_index_out_of_range_raises_even_under_jit(index):
    with pytest.raises(IndexError, match="out of range for an axis of size 3"):
        jax.jit(lambda table: jpulse.gather(table, index))(np.ones((3, 2)))


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        (np.array([199, 200, -200, -201, -(2**31)], np.int32), [199, np.nan, 0, np.nan, np.nan]),
        (np.array([2**32 - 1, 5], np.uint32), [np.nan, 5]),
        (np.array([-1, 127], np.int8), [199, 127]),
    ],
)
def test_a_traced_index_out_of_range_is_filled(indices, expected):
    np.testing.assert_array_equal(jax.jit(jpulse.gather)(np.arange(200.0), indices), expected)


def test_wide_indices_are_not_wrapped():
    with jax.enable_x64():
        out = jax.jit(jpulse.gather)(np.arange(3.0), np.array([2**32 + 1, -(2**32), -1]))
    np.testing.assert_array_equal(out, [np.nan, np.nan, 2.0], strict=True)


def test_empty_operands():
    assert jpulse.gather(np.ones((3, 2)), []).shape == (0, 2)
    assert jpulse.gather(np.ones((3, 0)), [1]).shape == (1, 0)
    assert np.isnan(jax.jit(jpulse.gather)(np.ones((0, 2)), 0)).all()


@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (0, None)])
def test_vmap(in_axes):
    batches = draw((2, 3, 4)), np.array([[0, -1], [2, 2]])
    args = [x[0] if axis is None else x for x, axis in zip(batches, in_axes)]
    row = lambda i: [x if axis is None else x[i] for x, axis in zip(args, in_axes)]
    out = jax.vmap(lambda table, indices: jpulse.gather(table, indices, 1), in_axes)(*args)
    np.testing.assert_array_equal(out, [np.take(*row(i), 1) for i in range(2)])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_shared_table_is_not_copied(dtype):
    step = lambda table, indices: (table, jax.vmap(jpulse.gather, (None, 0))(table, indices))
    assert temporary_bytes(step, jax.ShapeDtypeStruct((2**16, 8), dtype), np.ones((5, 2), np.int32)) < 2**15


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_gradient_counts_each_use(dtype):
    total = lambda table, indices: jpulse.gather(table, indices).sum()
    gradient = jax.jit(jax.grad(total))(np.ones(3, dtype), np.array([2, -1, 0, 7]))
    np.testing.assert_array_equal(gradient, [1, 0, 2])


def test_bad_arguments():
    with pytest.raises(TypeError, match="indices must be integers"):
        jpulse.gather(np.ones(3), [1.0])
    with pytest.raises(TypeError, match="indices must be integers"):
        jpulse.gather(np.ones(3), [True, False, True])
    with pytest.raises(ValueError, match="axis 1 is out of range"):
        jpulse.gather(np.ones(3), 0, axis=1)
