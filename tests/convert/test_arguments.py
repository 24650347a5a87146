import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert.streams import assert_exact, conv, pad, weights

import jpulse
from jpulse import PerLane, Pulse
from jpulse.testing import assert_streams

X = weights(11, 3)


def model(params, x):
    kernel = jnp.tanh(params["kernel"] @ params["kernel"].T)
    return params["gain"] * jnp.cumsum(x @ kernel, 0)[:: params["stride"]]


PARAMS = {"kernel": weights(3, 3), "gain": 0.5, "stride": 2}


@pytest.fixture(scope="module")
def stream():
    shapes = {**PARAMS, "kernel": jax.ShapeDtypeStruct((3, 3), jnp.float32)}
    return jpulse.pulsify(model, shapes, Pulse((4, 3)))


def test_arrays_and_floats_stay_arguments(stream):
    other = {"kernel": weights(3, 3, seed=1), "gain": -2.0, "stride": 2}
    for params in (PARAMS, other):
        chex.assert_trees_all_close(stream.run(params, X), model(params, X), atol=1e-5)


def test_prepared_weights_give_the_same_and_leave_the_step_no_work_on_them(stream):
    prepared = stream.prepare(PARAMS)
    chex.assert_trees_all_close(jax.jit(stream.run)(prepared, X), model(PARAMS, X), atol=1e-5)
    assert "tanh" not in str(jax.make_jaxpr(stream.step)(stream.init(), prepared, X[:4]))
    gradient = lambda f: jax.grad(lambda kernel: f({**PARAMS, "kernel": kernel}).sum())(PARAMS["kernel"])
    actual = gradient(lambda params: stream.run(stream.prepare(params), X))
    chex.assert_trees_all_close(actual, gradient(lambda params: model(params, X)), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda s: s.step(s.init(), {**PARAMS, "stride": 1}, X[:4]), ValueError, r"\['stride'\] is static"),
        (lambda s: s.step(s.init(), {"gain": 1.0}, X[:4]), ValueError, "structure"),
        (lambda s: s.step(s.init(), {**PARAMS, "kernel": X}, X[:4]), ValueError, r"float32\[3, 3\], not"),
        (lambda s: s.step(s.init(), PARAMS, X[:3]), ValueError, "pad its last chunk"),
        (lambda s: s.step(s.init(), PARAMS, X[:4].astype(np.int32)), ValueError, "not int32"),
        (lambda s: s.step(s.init(), X[:4]), TypeError, "takes the 2 argument"),
        (lambda s: s.step(s.init(), PARAMS, X[:4], length=5), ValueError, "0 to 4"),
        (lambda s: s.step(s.init(), PARAMS, X[:4], length=1.5), TypeError, "integer"),
        (lambda s: s.step(s.lanes(2).init(), PARAMS, X[:4]), ValueError, "expected: .*\n.*given"),
        (lambda s: s.run(PARAMS, X[:0]), ValueError, "at least 1"),
        (lambda s: jpulse.pulsify(model, PARAMS, X), TypeError, "mark the streamed argument"),
        (lambda s: jpulse.pulsify(jnp.add, [Pulse((1,)), 2.0]), TypeError, "all Pulses"),
        (lambda s: jpulse.pulsify(jnp.sin, Pulse((1,)), implementation="cuda"), ValueError, "implementation"),
    ],
)
def test_bad_input_names_the_cause(stream, call, error, words):
    with pytest.raises(error, match=words):
        call(stream)


def test_weights_prepared_for_another_stream_are_refused(stream):
    other = jpulse.pulsify(
        lambda params, x: x @ jnp.sin(params["kernel"]) * params["gain"], PARAMS, Pulse((4, 3))
    )
    with pytest.raises(ValueError, match="another stream"):
        stream.run(other.prepare(PARAMS), X)


def test_pytrees_of_inputs_and_outputs_at_different_rates():
    def fn(table, voice, inputs):
        audio, tokens = inputs["audio"], inputs["tokens"]
        mixed = conv(audio, 3, "SAME") + jnp.repeat(table[tokens], 4, 0)[: len(audio)] * voice[None]
        return {"audio": mixed.T, "more": (tokens[1:] + 1, jnp.fft.fft(mixed[::2]))}

    inputs = {"audio": Pulse((4, 3)), "tokens": Pulse((1,), np.int32)}
    assert_streams(fn, weights(2, 3), PerLane(weights(3)), inputs, pulses=(2,))
    outputs = jpulse.pulsify(fn, weights(2, 3), PerLane(weights(3)), inputs).outputs
    assert jax.tree.map(lambda out: (out.axis, out.pulse, out.delay), outputs) == {
        "audio": (1, 4, 1),
        "more": ((0, 1, 1), (0, 2, 0)),
    }


def test_several_shared_arguments_are_prepared_together():
    fn = lambda a, x, b: x @ (a @ b)
    stream = jpulse.pulsify(fn, weights(3, 3), Pulse((2, 3)), weights(3, 2))
    a, b = stream.prepare(weights(3, 3), weights(3, 2))
    chex.assert_trees_all_close(stream.run(a, X, b), fn(weights(3, 3), X, weights(3, 2)), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int16, np.complex64, np.bool_])
def test_streams_of_other_dtypes(dtype):
    assert_exact(lambda x: jnp.stack([x, pad(x, 2, 0, "edge")[:-2]], 1), Pulse((3, 2), dtype))


@pytest.mark.parametrize(("pulse", "multiple"), [(4, 2), (2, 8), (2, 3)])
def test_a_declared_multiple_pads_the_signal(pulse, multiple):
    assert_exact(lambda x: conv(x, 3, "SAME"), Pulse((pulse, 3), multiple=multiple), lengths=range(1, 10, 2))


def test_an_ended_stream_ignores_input(stream):
    state, _ = stream.step(stream.init(), PARAMS, X[:4], length=1)
    for _ in range(3):
        state, out = stream.step(state, PARAMS, X[:4])
        assert stream.done(state) and not out.valid.any() and not out.data.any()


def test_a_float64_stream_keeps_its_precision():
    with jax.enable_x64():
        fn = lambda x: jnp.cumsum(x[1:], 0) / jnp.arange(1, len(x)).astype(x.dtype)[:, None]
        x = np.random.default_rng(0).normal(size=(9, 3))
        np.testing.assert_allclose(jpulse.pulsify(fn, Pulse((2, 3), np.float64)).run(x), fn(x), rtol=1e-13)
