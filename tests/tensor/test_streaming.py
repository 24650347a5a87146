import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensor.reference import values

import jpulse
from jpulse import tensor

# Each takes weights [3, 3] and a signal [time, 3, 3].
MODELS = {
    "matrix product": lambda w, x: tensor.contract("tij,jk->tik", x, w, unary=("tanh", "abs"), alpha=0.5),
    "time last": lambda w, x: tensor.contract("tij,ij->t", x, w, addend=x[:, 0, 0], beta=w[0, 0]),
    "three factors": lambda w, x: tensor.contract("...ij,jk,...kl->il...", x, w, x),
    "diagonal": lambda w, x: tensor.contract("tii,ik->kt", x, w),
    "zero beta": lambda w, x: tensor.reduce("tij->ti", x, addend=x[:, 0] + jnp.nan, beta=0.0) * w[0],
    "product": lambda w, x: tensor.reduce("tij->tj", x, "product", addend=w[0], beta=2.0),
    "min": lambda w, x: tensor.reduce("tij->it", x, "min", unary="sin", alpha=w[1, 1]),
    "permute": lambda w, x: tensor.permute("tij->jti", x, unary="relu", alpha=w[0, 1]),
    "elementwise": lambda w, x: tensor.elementwise("tij,ji,tjj->itj", x, w, x, ops=("max", "mul")),
    "branches": lambda w, x: tensor.elementwise("tij,tji->tij", x[2:], x[:-2], scales=(w[0, 0], 2.0)),
}


def value_and_gradients(f, *arguments):
    def run(*arguments):
        y, backward = jax.vjp(f, *arguments)
        return y, backward(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return jax.jit(run)(*arguments)


@pytest.mark.parametrize(("name", "pulse"), [*((name, 4) for name in MODELS), ("matrix product", 1)])
def test_a_stream_has_the_values_and_gradients_of_the_whole_signal(name, pulse):
    rng = np.random.default_rng(0)
    w, x = values(rng, (3, 3)), values(rng, (11, 3, 3))
    model = MODELS[name]
    stream = jpulse.pulsify(model, w, jpulse.Pulse((pulse, 3, 3)))
    actual, expected = (jax.tree.leaves(value_and_gradients(f, w, x)) for f in (stream.run, model))
    for streamed, whole in zip(actual, expected, strict=True):
        assert np.isfinite(whole).all()
        np.testing.assert_allclose(streamed, whole, rtol=1e-4, atol=1e-5)


def test_a_stream_keeps_the_gradient_of_a_tie():
    x = np.tile(np.float32([2, 1, 2]), (7, 1))
    stream = jpulse.pulsify(lambda x: tensor.reduce("tc->t", x, "max"), jpulse.Pulse((2, 3)))
    assert jax.grad(lambda x: stream.run(x).sum())(x).tolist() == [[1, 0, 1]] * 7


def test_a_sixteen_bit_stream():
    rng = np.random.default_rng(0)
    w, x = (rng.integers(-3, 4, shape).astype(jnp.bfloat16) for shape in ((20, 5), (9, 20)))
    model = lambda w, x: tensor.contract("ti,io->to", x, w)
    y = jpulse.pulsify(model, w, jpulse.Pulse((4, 20), jnp.bfloat16)).run(w, x)
    assert y.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.float64(y), np.float64(x) @ np.float64(w))


@pytest.mark.parametrize(("spec", "shape"), [("ti,io->to", (20, 5)), ("ti,ti->t", (1, 20))])
def test_a_signal_of_one_frame(spec, shape):
    """At this length a matrix is a vector, and time cannot be told from a mode that broadcasts."""
    rng = np.random.default_rng(0)
    w, x = values(rng, shape), values(rng, (1, 20))
    stream = jpulse.pulsify(lambda w, x: tensor.contract(spec, x, w), w, jpulse.Pulse((1, 20)))
    np.testing.assert_allclose(stream.run(w, x), np.einsum(spec, x, w), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("op", ["sum", "product", "max"])
def test_a_fold_over_time_is_refused(op):
    with pytest.raises(jpulse.NotStreamable):
        jpulse.pulsify(lambda x: x - tensor.reduce("tc->c", x, op), jpulse.Pulse((4, 3)))
