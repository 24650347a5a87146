"""Functions that invite a wrong stream: each must be exact or refused, as its table says."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert.kinds import band
from convert.streams import assert_exact, grid, pad, signal, weights
from jax import lax

import jpulse
from jpulse import Pulse


def seconds(x, arrays=jnp):
    return arrays.arange(len(x), dtype="f")[:, None] / 8000


def attend(x, also=lambda i, j: True, narrow="f"):
    i, j = grid(x)
    shares = jax.nn.softmax(jnp.where((j <= i) & (i - j < 5) & also(i, j), x @ jnp.sin(x).T, -jnp.inf))
    return shares.astype(narrow).astype("f") @ x


def alternating(x):
    return lax.fori_loop(0, 3, lambda i, y: lax.cond(i == 2, attend, jnp.cos, y), x)


def with_outer_positions(x):
    return lax.scan(lambda y, _: (y + seconds(x) - seconds(x)[:1], None), x, length=2)[0]


def harmonics(x):
    return x + sum(jnp.cos(h * seconds(x)) for h in range(300))


def many_prefixes(x):
    for _ in range(250):
        x = jnp.cos(pad(x, 1, 0, constant_values=0.5))
    return x


# Each has the length to try, and a pulse that gets there in few steps.
EXACT = {
    "attention in a loop's last round": (alternating, 9, 2),
    "a loop that starts from zeros": (
        lambda x: lax.fori_loop(0, 3, lambda _, y: x + pad(y, 1, 0)[:-1], jnp.zeros_like(x)),
        9,
        2,
    ),
    "positions from outside a loop": (with_outer_positions, 9, 2),
    "a NumPy fade-in of a second": (lambda x: x * np.minimum(seconds(x, np), 1), 20_000, 512),
    "a NumPy gate": (lambda x: jnp.where(seconds(x, np) > 1.5, x, 0), 13_000, 512),
    "a mask in long segments": (lambda x: attend(x, lambda i, j: i // 4400 == j // 4400), 4410, 256),
    "a mask that narrows late": (lambda x: attend(x, lambda i, j: (i < 4300) | (i - j < 2)), 4310, 256),
    "a maximum that starts from a value": (
        lambda x: lax.reduce_window(x, 0.5, lax.max, (3, 1), (1, 1), "SAME"),
        9,
        2,
    ),
    "attention weights in 8 bits": (lambda x: attend(x, narrow=jnp.float8_e4m3fn), 9, 2),
    "300 harmonics": (harmonics, 9, 4),
    "250 prefixes": (many_prefixes, 9, 64),
}
REFUSED = {
    "a later round over all of time": lambda x: lax.fori_loop(0, 2, lambda _, y: x - y.mean(), 0 * x),
    "a loop until all frames agree": lambda x: lax.while_loop(lambda y: y.min() < 3, lambda y: y + 1, x),
    "positions that stretch when long": lambda x: x * jnp.sin(seconds(x) / (3 if len(x) > 20_000 else 1)),
    "a test of the last position": lambda x: jnp.where(seconds(x)[-1] > 30, x, -x),
    "a branch on middling lengths": lambda x: jnp.sin(x) if 300 < len(x) < 700 else x,
    "indices that drift": lambda x: x[(jnp.arange(len(x), dtype="f") * 0.99995).round().astype(int)],
    "a length rounded to even": lambda x: pad(x, 0, 8)[: round(len(x) / 8) * 8],
    "a late crop": lambda x: x[:70_000],
    "a late crop after a NumPy mask": lambda x: (band(x, 3, 0, np).astype("f") @ x)[:4500],
    "a constant that differs on a few frames": lambda x: x + np.float32(len(x) > 4),
    "a sum that starts from a value": lambda x: lax.reduce_window(x, 2.0, lax.add, (3, 1), (1, 1), "SAME"),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact(name):
    fn, length, pulse = EXACT[name]
    assert_exact(fn, Pulse((pulse, 2)), lengths=(length,))


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with pytest.raises(jpulse.NotStreamable):
        jpulse.pulsify(REFUSED[name], Pulse((8, 2)))


def test_run_checks_the_trace_at_its_own_length():
    stream = jpulse.pulsify(lambda x: -x if len(x) == 1234 else x, Pulse(2))
    assert stream.run(jnp.ones(1233)).sum() == 1233
    with pytest.raises(jpulse.NotStreamable, match="different things at different lengths"):
        stream.run(jnp.ones(1234))


def test_a_special_case_for_one_frame_is_below_min_length():
    assert jpulse.pulsify(lambda x: x if len(x) == 1 else jnp.tanh(x), Pulse(4)).min_length == 2


SHORT_CASES = {
    "a branch": lambda x: lax.cond(jnp.arange(len(x))[-1] > 3, jnp.cos, jnp.sin, x),
    "a choice": lambda x: jnp.where(jnp.arange(len(x)).max() > 3, x, -x),
    "a factor of known values": lambda x: x * jnp.cos(jnp.arange(len(x), dtype="f") * (1.0 + (len(x) > 4))),
    "a NumPy array": lambda x: x * np.full(len(x), 1 + (len(x) > 4), "f"),
    "a limit": lambda x: x * jnp.minimum(jnp.float32(len(x)), 5),
}


@pytest.mark.parametrize("name", SHORT_CASES)
def test_a_special_case_with_one_frame_of_output_is_refused_or_below_min_length(name):
    function = lambda x: SHORT_CASES[name](x)[1::3]
    try:
        least = jpulse.pulsify(function, Pulse(3)).min_length
    except jpulse.NotStreamable:
        least = 5
    assert least == 5


def test_describe_lists_what_was_only_sampled():
    proved, sampled = (
        jpulse.pulsify(lambda x, arrays=arrays: x * (arrays.arange(len(x)) % 3).astype("f"), Pulse(2))
        for arrays in (jnp, np)
    )
    assert [text.split(",")[0] for text in proved.describe().sampled] == [
        "what Python computes from the length"
    ]
    assert "NumPy" in str(sampled.describe())


def test_a_parameter_that_a_rule_does_not_know_is_refused():
    def with_new_parameter(x):
        return lax.cumsum_p.bind(x, axis=0, reverse=False, exclusive=True)

    with pytest.MonkeyPatch.context() as patch:
        known = lax.cumsum_p.abstract_eval
        patch.setattr(lax.cumsum_p, "abstract_eval", lambda x, exclusive=False, **params: known(x, **params))
        with pytest.raises(jpulse.NotStreamable, match="`exclusive`"):
            jpulse.pulsify(with_new_parameter, Pulse(2))


def test_arrays_that_the_function_closes_over_are_copied():
    small, large, inner = weights(2), weights(2, 4096).copy(), weights(2, 2)
    fn = lambda x: lax.scan(lambda h, u: (h @ inner + u,) * 2, jnp.zeros(2), x * small[None])[1] @ large
    stream, x = jpulse.pulsify(fn, Pulse((2, 2))), signal(Pulse((2, 2)), 4)
    want = np.array(fn(x))
    small[:] = large[:] = inner[:] = np.nan
    np.testing.assert_allclose(stream.step(stream.init(), x)[1].data, want, atol=1e-5)
    np.testing.assert_allclose(stream.run(x), want, atol=1e-5)
