"""Random compositions of every kind, against the whole signal. JPULSE_GRAPHS and JPULSE_SEED ask for more."""

import functools
import os
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert import kinds
from convert.streams import conv, pad, signal, streamed, weights, whole
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from jax import lax

import jpulse

LAYERS = {}
small, few, some = st.integers(0, 3), st.integers(1, 3), st.integers(1, 5)


def layer(*arguments, rate=lambda *_: 1, grain=lambda *_: 1):
    """Registers a function of [time, 2], whose input's pulse must fit `grain` and its stride."""

    def register(function):
        LAYERS[function.__name__] = function, rate, grain, arguments
        return function

    return register


@layer(some, small, small, few, few, few, rate=lambda k, a, b, s, d, u: Fraction(u, s))
def convolve(x, taps, before, after, stride, dilation, up):
    return conv(x, taps, (before, after), stride, dilation, up)


@layer(some, few, st.sampled_from([1, 2]))
def causal(x, taps, dilation, groups):
    return conv(x, taps, ((taps - 1) * dilation**2, 0), dilation=dilation**2, groups=groups)


@layer(some, few, small, small, st.booleans(), rate=lambda k, s, *_: Fraction(1, s))
def pool(x, size, stride, before, after, average):
    padding = ((before % size, after % size), (0, 0))
    if average:
        return kinds.pool(x, size, stride, padding) / kinds.pool(jnp.ones_like(x), size, stride, padding)
    return kinds.pool(x, size, stride, padding, -jnp.inf, lax.max)


@layer(small, small, st.sampled_from(["constant", "edge", "reflect", "symmetric"]))
def padded(x, before, after, mode):
    return pad(x, before, after, mode, **({"constant_values": 0.7} if mode == "constant" else {}))


@layer(st.integers(2, 4), st.sampled_from(["constant", "edge"]), st.booleans())
def to_multiple(x, multiple, mode, always):
    return pad(x, 0, -len(x) % multiple, mode) if always or len(x) % multiple else x


@layer(small, small)
def affixed(x, before, after):
    return jnp.concatenate([weights(4, 2)[:before], x, weights(5, 2)[:after]])


@layer(small, small, few, rate=lambda a, b, s: Fraction(1, s))
def sliced(x, start, back, stride):
    return x[start : -back or None : stride]


@layer(st.integers(1, 12))
def echo(x, lag):
    return x + pad(x, lag, 0)[:-lag]


@layer(few, rate=lambda n: n)
def repeat(x, times):
    return jnp.repeat(x, times, 0)


@layer(st.integers(2, 3), grain=lambda n: n)
def blocks(x, size):
    return jnp.cumsum(pad(x, 0, -len(x) % size).reshape(-1, size, 2)[:, ::-1], 1).reshape(-1, 2)


@layer(st.integers(2, 6), few, st.booleans(), grain=lambda size, hop, _: hop)
def spectrum(x, size, hop, numpy):
    frames = jnp.fft.rfft(kinds.framed(x[:, 0], size, hop, np if numpy else jnp))
    y = kinds.overlap_add(jnp.fft.irfft(frames * jnp.cos(jnp.abs(frames)), size), hop)
    return jnp.stack([y, jnp.sin(y)], 1)


@layer(st.sampled_from(["scan", "cumsum", "cummax", "linear"]))
def recur(x, how):
    cell = lambda h, x: (jnp.tanh(h @ weights(2, 2) / 2 + x),) * 2
    return {
        "scan": lambda: lax.scan(cell, jnp.full(2, 0.3), x)[1],
        "cumsum": lambda: jnp.cumsum(x, 0) / jnp.arange(1.0, len(x) + 1)[:, None],
        "cummax": lambda: lax.cummax(x, 0),
        "linear": lambda: jpulse.linear_recurrence(jax.nn.sigmoid(x) / 2, x, initial=1.0),
    }[how]()


@layer(st.booleans())
def positions(x, rotary):
    return (
        jpulse.rotary(x[:, None])[:, 0]
        if rotary
        else x + jnp.sin(jnp.arange(len(x), dtype="f") * 0.3)[:, None]
    )


@layer(
    small,
    st.integers(0, 2),
    st.integers(1, 2),
    st.sampled_from(["op", "mask", "plain"]),
    grain=lambda *a: a[2],
)
def attend(x, left, right, block, how):
    if how == "op":
        return jpulse.attention(
            x[:, None], jnp.tanh(x)[:, None], x[:, None], left=left, right=right, block=block
        )[:, 0]
    i, j = (index // block for index in kinds.grid(x))
    seen, scores = (i - j <= left) & (j - i <= right), kinds.scores(x)
    return (
        jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
        if how == "mask"
        else jnp.tanh(scores) * seen.astype("f") / 4
    ) @ x


@layer(st.sampled_from(["tanh", "relu", "mix", "first"]))
def pointwise(x, how):
    return {
        "tanh": jnp.tanh,
        "relu": jax.nn.relu,
        "mix": lambda x: x @ weights(2, 2),
        "first": lambda x: x - x[:1],
    }[how](x)


@layer(few)
def stack(x, taps):
    return lax.scan(lambda h, g: (h + g * conv(h, taps, "SAME"), None), x, jnp.array([0.5, -0.5]))[0]


def chains(names, most):
    one = lambda name: st.tuples(st.just(name), st.tuples(*LAYERS[name][3]))
    return st.lists(st.sampled_from(names).flatmap(one), min_size=1, max_size=most)


SAME_LENGTH = ["causal", "echo", "recur", "positions", "attend", "pointwise", "stack"]
residuals = st.tuples(st.just("residual"), chains(SAME_LENGTH, 2))
graphs = st.lists(chains(list(LAYERS), 2) | residuals.map(lambda x: [x]), min_size=1, max_size=3).map(
    lambda parts: [step for part in parts for step in part]
)


def apply(graph, x):
    for name, arguments in graph:
        x = x + apply(arguments, x) if name == "residual" else LAYERS[name][0](x, *arguments)
    return x


def least_pulse(graph, rate=Fraction(1)):
    pulse = 1
    for name, arguments in graph:
        if name == "residual":
            pulse = np.lcm(pulse, least_pulse(arguments, rate))
            continue
        _, change, grain, _ = LAYERS[name]
        pulse = np.lcm(
            pulse, (rate / grain(*arguments) / Fraction(change(*arguments)).denominator).denominator
        )
        rate *= change(*arguments)
    return int(pulse)


@seed(int(os.environ.get("JPULSE_SEED", 0)))
@settings(max_examples=int(os.environ.get("JPULSE_GRAPHS", 25)))
@given(
    graphs,
    st.sampled_from([1, 1, 2, 3, 5]),
    st.sampled_from(["least", "pulse", "delay", "exact", "any"]),
    st.integers(0, 60),
    st.lists(st.none() | st.integers(0, 9), max_size=3).map(lambda turns: [*turns, 4]),
)
@pytest.mark.slow
def test_random_graph_equals_the_whole_signal(graph, times, length_kind, extra, turns):
    fn, pulse = functools.partial(apply, graph), jpulse.Pulse((times * least_pulse(graph), 2))
    stream = jpulse.pulsify(fn, pulse)
    out = stream.outputs
    length = {
        "least": 0,
        "pulse": extra % pulse.frames,
        "delay": extra % (out.delay * pulse.frames // out.pulse + 1),
        "exact": (-(-stream.min_length // pulse.frames) + extra % 5) * pulse.frames,
        "any": stream.min_length + extra,
    }[length_kind]
    x = signal(pulse, max(length, stream.min_length))
    want = whole(fn, pulse, x)
    for got in (streamed(stream, pulse, x), streamed(stream, pulse, x, turns=turns)):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3, strict=True)
