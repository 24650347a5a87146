import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jpulse
from jpulse import _clock
from jpulse._signal.rotary import rotate

X = np.random.default_rng(0).uniform(-1, 1, (2, 9, 3, 16)).astype(np.float32)
rotate_from = jax.jit(lambda start: rotate(X, start, base=10000.0, interleaved=False))


def reference(x, start=0, base=10000.0, interleaved=False):
    """Pairs as complex numbers, in float64."""
    time, _, dim = x.shape[-3:]
    real, imaginary = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[: dim // 2], np.s_[dim // 2 :])
    angles = (start + np.arange(time))[:, None, None] * base ** (-np.arange(0, dim, 2) / dim)
    y = np.array(x, np.float64)
    turned = (y[..., real] + 1j * y[..., imaginary]) * np.exp(1j * angles)
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y


@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"base": 50.0}])
def test_equals_the_definition(options):
    y = jax.jit(lambda x: jpulse.rotary(x, **options))(X)
    np.testing.assert_allclose(y, reference(X, **options), atol=1e-6)


@given(st.integers(0, 2**33))
@example(7 * 86400 * 25)
@example(2**32 - 4)
@example(-4)
def test_late_frames_are_as_accurate_as_early_ones(start):
    np.testing.assert_allclose(rotate_from(_clock.start(start % 2**64)), reference(X, start), atol=2e-6)


@given(st.integers(0, 2**64 - 1))
def test_products_depend_on_distance_alone(start):
    products = lambda y: np.einsum("bihd,bjhd->bhij", y, y)
    np.testing.assert_allclose(products(rotate_from(_clock.start(start))), products(reference(X)), atol=1e-5)


def test_keeps_the_dtype_and_its_precision():
    assert jax.eval_shape(jpulse.rotary, X.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    with jax.enable_x64():
        np.testing.assert_allclose(jax.jit(jpulse.rotary)(X.astype(np.float64)), reference(X), atol=1e-14)


@pytest.mark.parametrize(
    ("x", "base", "message"),
    [
        (X[0, 0], 1e4, "time, heads"),
        (X[..., :3], 1e4, "even"),
        (X.astype(int), 1e4, "floats"),
        (X, 0, "base"),
    ],
)
def test_bad_arguments(x, base, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jpulse.rotary(x, base=base)
