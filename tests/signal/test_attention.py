import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jpulse


def reference(q, k, v, *, left, right=0, block=1, bias=None, position_queries=None, position_keys=None):
    """One query and head at a time, in float64."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    time, heads, dim = q.shape
    asking = q if position_queries is None else position_queries
    y = np.zeros((time, heads, v.shape[-1]))
    for i, h in np.ndindex(time, heads):
        j = np.array([j for j in range(time) if -right <= i // block - j // block <= left], int)
        rows, shared = i - j + (right + 1) * block - 1, h // (heads // k.shape[1])
        scores = k[j, shared] @ q[i, h]
        if position_keys is not None:
            scores += position_keys[rows, h] @ asking[i, h]
        weights = np.exp(scores / dim**0.5 + (0 if bias is None else bias[h, rows]))
        y[i, h] = weights / weights.sum() @ v[j, shared]
    return y


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@settings(max_examples=10)
@given(
    time=st.integers(1, 200),
    left=st.integers(0, 80),
    right=st.integers(-3, 3),
    block=st.sampled_from([1, 2, 7, 70]),
    tables=st.integers(0, 3),
)
@example(time=150, left=5, right=1, block=14, tables=3)
@example(time=131, left=3, right=-2, block=1, tables=2)
@example(time=5, left=9, right=-9, block=2, tables=1)
def test_equals_the_definition(time, left, right, block, tables):
    window = {"left": left, "right": max(right, -left), "block": block}
    rows = len(jpulse.relative_positions(**window))
    q, k, v, *extra = normal(
        0, (time, 4, 6), (time, 2, 6), (time, 2, 3), (4, rows), (rows, 4, 6), (time, 4, 6)
    )
    extra = dict(zip(["bias", "position_keys", "position_queries"][:tables], extra))
    y = jax.jit(functools.partial(jpulse.attention, **window))(q, k, v, **extra)
    np.testing.assert_allclose(y, reference(q, k, v, **window, **extra), atol=1e-5)


def test_batch_axes_and_scale():
    q, k, v, bias, keys = normal(1, *[(2, 3, 70, 2, 4)] * 3, (2, 6), (6, 2, 4))
    options = {"left": 5, "bias": bias, "position_keys": keys}
    y = jax.jit(lambda *x: jpulse.attention(*x, scale=1.0, **options))(q, k, v)
    for n in np.ndindex(2, 3):
        np.testing.assert_allclose(y[n], reference(2 * q[n], k[n], v[n], **options), atol=1e-5)


def test_bfloat16_sums_in_float32():
    q, k, v = (x.astype(jnp.bfloat16) for x in normal(2, *[(300, 1, 64)] * 3))
    y = jax.jit(functools.partial(jpulse.attention, left=10**12))(q, k, v)
    assert y.dtype == jnp.bfloat16
    np.testing.assert_allclose(y.astype(np.float32), reference(q, k, v, left=300), atol=1e-2)


def test_a_query_that_sees_nothing_gives_zeros_and_no_gradient():
    (x,) = normal(3, (6, 1, 2))
    blind = lambda x: jpulse.attention(x, x, x, left=3, right=-2)[:2]
    y, gradient = jax.jit(lambda x: (blind(x), jax.grad(lambda x: blind(x).sum())(x)))(x)
    np.testing.assert_array_equal(y, 0)
    np.testing.assert_array_equal(gradient, 0)


def test_memory_is_linear_in_time():
    def scratch(time):
        x = jax.ShapeDtypeStruct((time, 1, 8), np.float32)
        compiled = jax.jit(lambda x: jpulse.attention(x, x, x, left=32)).lower(x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(2**16) < 17 * scratch(2**12)


def test_an_empty_signal():
    x = np.zeros((0, 2, 4), np.float32)
    assert jpulse.attention(x, x, x, left=3).shape == (0, 2, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"left": -1}, "left counts"),
        ({"right": -3}, "no frame sees"),
        ({"block": 0}, "block must be"),
        ({"q": np.zeros((5, 4))}, "time, heads, dim"),
        ({"k": np.zeros((6, 2, 4))}, "time axes"),
        ({"k": np.zeros((5, 2, 3))}, "one dim"),
        ({"q": np.zeros((5, 3, 4))}, "divides"),
        ({"v": np.zeros((5, 2, 4), int)}, "real floats"),
        ({"bias": np.zeros((2, 4))}, r"must be \(2, 3\)"),
        ({"position_keys": np.zeros((2, 3, 4))}, r"must be \(3, 2, 4\)"),
        ({"position_queries": np.zeros((5, 2, 4))}, "needs position_keys"),
    ],
)
def test_bad_arguments(change, message):
    x = np.zeros((5, 2, 4))
    with pytest.raises((ValueError, TypeError), match=message):
        jpulse.attention(**{"q": x, "k": x, "v": x, "left": 2} | change)
