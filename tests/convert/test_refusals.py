import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert.kinds import band, gru, scores
from convert.streams import assert_exact, conv, grid, weights
from jax import lax

import jpulse


def python_loop(x):
    frames = [x[0]]
    for t in range(1, len(x)):
        frames.append(jnp.tanh(frames[-1] + x[t]))
    return jnp.stack(frames)


def limited(x):
    if len(x) > 1000:
        raise ValueError("too long")
    return x


def end_aligned_chunks(x):
    i, j = ((len(x) - 1 - index) // 4 for index in grid(x))
    return jax.nn.softmax(jnp.where(i == j, scores(x), -jnp.inf)) @ x


def past_only(x):
    i, j = grid(x)
    return jax.nn.softmax(jnp.where((j < i) & (i - j < 4), scores(x), -1e9)) @ x


# Each with words that its message must hold.
REFUSED = {
    "mean": (lambda x: x - x.mean(0), "reduces over time"),
    "softmax": (lambda x: jax.nn.softmax(x, 0), "reduces over time"),
    "flip": (lambda x: x[::-1], "whole time axis"),
    "sort": (lambda x: jnp.sort(x, 0), "whole time axis"),
    "fft": (lambda x: jnp.fft.fft(x, axis=0), "into frames"),
    "roll": (lambda x: jnp.roll(x, 1, 0), "last frames"),
    "wrapping index": (lambda x: x[np.arange(len(x)) - 1], "wrap around"),
    "less the last": (lambda x: x - x[-1:], "last frames"),
    "tile": (lambda x: jnp.tile(x, (2, 1)), "end to end"),
    "twice": (lambda x: jnp.concatenate([x, x]), "one signal after another"),
    "halves": (lambda x: x.reshape(2, -1, 3), "fixed number of parts"),
    "first half": (lambda x: x[: len(x) // 2], "keep pace"),
    "doubled by padding": (lambda x: jnp.pad(x, ((0, len(x)), (0, 0))), "padding"),
    "padded in front": (lambda x: jnp.pad(x, ((-len(x) % 4, 0), (0, 0))), "multiple=4"),
    "strided same": (lambda x: conv(x, 3, "SAME", 2), "multiple=2"),
    "deep strided same": (lambda x: conv(conv(x, 4, "VALID", 2), 3, "SAME", 2), "multiple=4"),
    "off the stride": (lambda x: conv(x, 3, "VALID", 3), "nearest pulses that do are 3 and 6"),
    "off the blocks": (lambda x: x.reshape(-1, 512, 3), "multiple of 512"),
    "backwards": (lambda x: lax.scan(lambda c, v: (c + v, c), jnp.zeros(3), x, reverse=True)[1], "backwards"),
    "last carry": (lambda x: x + lax.scan(lambda c, v: (c + v, c), jnp.zeros(3), x)[0][None], "last carry"),
    "bidirectional": (lambda x: gru(x) + gru(x[::-1])[::-1], "whole time axis"),
    "indexing loop": (lambda x: lax.fori_loop(0, len(x), lambda t, y: y.at[t].set(y[t - 1]), x), "xs"),
    "associative scan": (lambda x: lax.associative_scan(jnp.add, x), "linear_recurrence"),
    "split into blocks": (lambda x: jnp.stack(jnp.split(x, len(x) // 4)), "Python branch or loop"),
    "python loop": (python_loop, "lax.scan"),
    "by the length": (lambda x: x / len(x), "depends on the signal's length"),
    "by its parity": (lambda x: x * (len(x) % 2), "depends on the signal's length"),
    "ramp": (lambda x: x * jnp.linspace(0, 1, len(x))[:, None], "length"),
    "window": (lambda x: x * np.hanning(len(x)).astype("f")[:, None], "no pattern"),
    "short branch": (lambda x: x if len(x) < 20 else 2 * x, "Python branch"),
    "branch that only moves data": (lambda x: x[::-1] if len(x) < 30 else x, "Python branch"),
    "branch that only crops": (lambda x: x[1:] if len(x) > 100 else x, "Python branch"),
    "middling branch": (lambda x: x * (2 if len(x) < 1000 else 3), "length"),
    "long branch": (lambda x: x if len(x) < 10**6 else jnp.sin(x), "Python branch"),
    "very long branch": (lambda x: x if x.shape[0] < 10**10 else -x, "Python branch"),
    "greatest length": (limited, "too long"),
    "sliced table": (lambda x: x + jnp.asarray(weights(9000, 3))[: len(x)], "jnp.arange"),
    "data-dependent index": (lambda x: x[x.argmax(1)], "depends on the data"),
    "noise": (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "noise as a streamed argument"),
    "callback": (lambda x: jax.pure_callback(np.sin, x, x), "custom_stream"),
    "roll, half hidden": (lambda x: jnp.roll(x, 2, 0).at[0].set(0), "last frames"),
    "no time axis": (lambda x: x[:2], "no time axis"),
    "scores": (scores, "two time axes"),
    "full attention": (lambda x: jax.nn.softmax(scores(x)) @ x, "later frames"),
    "causal attention": (
        lambda x: jax.nn.softmax(scores(x), where=np.tri(len(x), dtype=bool)) @ x,
        "earlier frame|no band",
    ),
    "weak mask": (lambda x: jax.nn.softmax(jnp.where(band(x, 2), scores(x), -10.0)) @ x, "later frames"),
    "attention sink": (
        lambda x: jax.nn.softmax(scores(x), where=band(x, 2) | (grid(x)[1] == 0)) @ x,
        "band|earlier",
    ),
    "chunks from the end": (end_aligned_chunks, "multiple=4"),
    "empty first row": (past_only, "-inf"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_cause_and_the_users_line(name):
    fn, words = REFUSED[name]
    with pytest.raises(jpulse.NotStreamable, match=words) as caught:
        jpulse.pulsify(fn, jpulse.Pulse((4, 3)))
    assert "tests/convert/" in str(caught.value) and "Repair: " in str(caught.value)


def test_the_line_is_the_one_inside_a_jitted_layer_that_was_traced_elsewhere_first():
    @jax.jit
    def layer(x):
        return x - jnp.median(x, 0, keepdims=True)

    jax.eval_shape(lambda x: jnp.median(x, 0, keepdims=True), jnp.zeros((64, 3)))
    with pytest.raises(jpulse.NotStreamable) as caught:
        jpulse.pulsify(lambda x: 2 * layer(x), jpulse.Pulse((4, 3)))
    assert f"{__file__}:{inspect.getsourcelines(layer)[1] + 2}: return x - jnp.median" in str(caught.value)


def test_what_no_output_needs_is_not_refused():
    assert_exact(lambda x: (x.mean(0), jnp.tanh(x))[1], jpulse.Pulse((2, 3)))


def test_a_fault_in_the_function_is_raised_as_it_is():
    with pytest.raises(TypeError, match="contracting dimensions"):
        jpulse.pulsify(lambda x: x @ weights(5, 5), jpulse.Pulse((2, 3)))


def test_a_special_case_for_very_short_signals_raises_the_least_length():
    stream = assert_exact(lambda x: jnp.pad(x, ((0, max(0, 10 - len(x))), (0, 0))), jpulse.Pulse((2, 3)))
    assert stream.min_length == 10
