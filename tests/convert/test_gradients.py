import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert import kinds
from convert.streams import conv, pad, signal, weights

import jpulse


@jax.custom_jvp
def straight_through(x):
    return x + (jnp.round(x) - x).astype(x.dtype) * jnp.ones(x.shape)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), 3 * tangents[0]))


@jax.custom_vjp
def reversed_gradient(x, gain):
    return x * gain


reversed_gradient.defvjp(lambda x, gain: (x * gain, x), lambda x, g: (-g, (g * x).sum()))

SINGULAR = {
    "norm": lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True),
    "log": lambda x: jnp.log(jnp.abs(x)) + jnp.sqrt(jnp.square(x)),
    "late log": lambda x: jnp.log(jnp.square(pad(x, 0, 6, "edge")[6:])),
    "log of a late first frame": lambda x: x[3:] * jnp.log(jnp.square(x[3:4])),
    "log of reflected frames": lambda x: conv(jnp.log(jnp.square(pad(x, 3, 3, "reflect"))), 7, "VALID"),
    "log of positions": lambda x: conv(x, 7, "SAME") * jnp.log(jnp.arange(1.0, len(x) + 1))[:, None],
    "relu at zero": lambda x: jax.nn.relu(x - jax.lax.stop_gradient(x)),
    "a branch not taken": lambda x: jax.lax.cond(
        x[0, 0] > 99, lambda y: conv(jnp.sqrt(y), 3, "SAME"), lambda y: pad(y, 1, 0)[:-1], x
    ),
    "keys outside the signal": lambda x: (
        jax.nn.softmax(jnp.where(kinds.band(x, 2, 2), 200 * jnp.log(jnp.abs(x @ x.T) / 50), -jnp.inf)) @ x
    ),
    "scores far below zero": lambda x: (
        jax.nn.logsumexp(jnp.where(kinds.band(x, 2, 2), -(x * x + 9) @ (x * x + 9).T, -jnp.inf), 1) / 300
    ),
    "straight through": straight_through,
    "custom backward": lambda x: reversed_gradient(x, 2.0),
}
CHOSEN = (
    "same convs, rational resampling, max pool, reflect pad, odd reflect pad, one pad for a stack, "
    "centred stft and back, gru after a delay, cumulative ops, linear recurrence, attention with tables, "
    "alibi, capped scores, interleave, solve"
)
CASES = {name: kinds.Kind(fn) for name, fn in SINGULAR.items()} | {
    n: kinds.KINDS[n] for n in CHOSEN.split(", ")
}


def in_single_steps(stream, pulse, frames):
    def run(params, x):
        steps = max(len(x) // pulse.frames + 1, -(-(stream.outputs.delay + frames) // stream.outputs.pulse))
        chunks = pad(x, 0, steps * pulse.frames - len(x)).reshape(steps, *pulse.shape)
        lengths = np.clip(len(x) - pulse.frames * np.arange(steps), 0, pulse.frames)
        step = lambda state, turn: stream.step(state, params, turn[0], length=turn[1])
        data = jax.lax.scan(step, stream.init(), (chunks, lengths))[1].data
        return jax.lax.collapse(data, 0, 2)[stream.outputs.delay :][:frames]

    return run


@pytest.mark.parametrize("name", CASES)
def test_gradients_through_run_and_through_steps_equal_the_whole_signals(name):
    kind = CASES[name]
    fn, params = lambda gains, x: gains[1] * kind.fn(gains[0] * x), jnp.array([1.5, 0.7])
    stream, x = jpulse.pulsify(fn, params, kind.marker()), signal(kind.marker(), 13)
    gradient = lambda f: jax.jit(jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1)))(params, x)
    expected = gradient(fn)
    chex.assert_tree_all_finite(expected)
    for run in (stream.run, in_single_steps(stream, kind.marker(), len(jax.eval_shape(fn, params, x)))):
        chex.assert_trees_all_close(gradient(run), expected, rtol=1e-3, atol=2e-4)


def test_a_custom_rule_that_spans_time_is_not_silently_dropped():
    difference = jax.custom_jvp(lambda x: x[1:] - x[:-1])
    difference.defjvp(lambda primals, tangents: (difference(*primals), 2 * tangents[0][1:]))
    stream, x = jpulse.pulsify(difference, jpulse.Pulse((2,))), weights(5)
    np.testing.assert_allclose(stream.run(x), np.diff(x))
    with pytest.raises(NotImplementedError, match="works along time"):
        jax.grad(lambda x: stream.run(x).sum())(x)


@pytest.mark.parametrize(
    "mix", [lambda g: g / jnp.linalg.norm(g), lambda g: g[::-1], lambda g: g - g.mean(0)[None]]
)
def test_a_backward_pass_that_mixes_frames_raises(mix):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, g: (mix(g),))
    stream, x = jpulse.pulsify(same, jpulse.Pulse((2, 3))), weights(5, 3)
    np.testing.assert_array_equal(stream.run(x), x)
    with pytest.raises(NotImplementedError, match="works along time"):
        jax.grad(lambda x: stream.run(x).sum())(x)


def test_gradients_pass_through_the_interpreted_kernel():
    fn = lambda x: jpulse.attention(x, x, x, left=5)
    pulse = jpulse.Pulse((2, 1, 64))
    stream, x = jpulse.pulsify(fn, pulse, implementation="interpret"), signal(pulse, 5) / 4
    gradient = lambda f: jax.jit(jax.grad(lambda x: jnp.sin(f(x)).sum()))(x)
    chex.assert_trees_all_close(gradient(stream.run), gradient(fn), atol=1e-4)
