"""A stream that cannot equal its function stops, and gives no wrong frame."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert.kinds import band
from convert.streams import pad, signal

import jpulse
from jpulse import Pulse

PULSE = Pulse((2, 3))
QUIET = np.abs(signal(PULSE, 20))
LOUD, PADDED = (np.concatenate([QUIET[:10], gain * QUIET[10:]]) for gain in (300, -1))


def additive(x):
    return jax.nn.softmax(x @ x.T + jnp.where(band(x, 3), 0, -1e4)) @ x


def with_padding_mask(fill):
    masks = lambda x: jnp.where(band(x, 3), 0, fill) + jnp.where(x[None, :, 0] > 0, 0, fill)
    return lambda x: jax.nn.softmax(x @ x.T + masks(x)) @ x


CASES = {
    "scores as large as the mask": (additive, LOUD, 10),
    "every visible key is padding": (with_padding_mask(-1e9), PADDED, 12),
    "the same under -1e30": (with_padding_mask(-1e30), PADDED, 12),
    "a maximum below the mask": (lambda x: jnp.where(band(x, 3), -x @ x.T, -2e3).max(1), 1e4 * LOUD + 1, 0),
}


@pytest.mark.parametrize("width", [1, 10])
@pytest.mark.parametrize("name", CASES)
def test_data_that_breaks_an_assumption_stops_the_stream(name, width):
    (fn, bad, good_frames), parts = CASES[name], []
    stream = jpulse.pulsify(fn, PULSE)
    state = stream.init()
    for chunk in bad.reshape(-1, 2 * width, 3):
        state, out = stream.step(state, chunk)
        parts.append(np.asarray(out.data)[np.asarray(out.valid)])
    assert stream.failed(state) and stream.done(state)
    np.testing.assert_allclose(np.concatenate(parts), fn(bad[:good_frames]) if good_frames else [], atol=1e-5)
    assert "test_failure.py" in str(stream.failure(state))


def test_run_raises_or_gives_nan_when_traced():
    stream = jpulse.pulsify(additive, PULSE)
    np.testing.assert_allclose(stream.run(QUIET), additive(QUIET), atol=1e-5)
    with pytest.raises(jpulse.StreamFailed, match=r"(?s)mask of -10000.*Repair"):
        stream.run(LOUD)
    both = jax.vmap(stream.run)(np.stack([LOUD, QUIET]))
    assert np.isnan(both[0]).all()
    np.testing.assert_allclose(both[1], additive(QUIET), atol=1e-5)


def test_other_lanes_go_on_and_a_reset_clears_the_failure():
    lanes = jpulse.pulsify(additive, PULSE).lanes(2)
    state, out = lanes.step(lanes.init(), np.stack([LOUD, QUIET]))
    assert lanes.failed(state).tolist() == lanes.done(state).tolist() == [True, False]
    np.testing.assert_allclose(out.data[1], additive(QUIET), atol=1e-5)
    assert not lanes.failed(lanes.reset(state, [0])).any()


@pytest.mark.parametrize("length", [0, 1, 3])
def test_an_end_below_min_length_gives_no_valid_frame(length):
    stream = jpulse.pulsify(lambda x: pad(x, 3, 3, "reflect"), Pulse((4, 3)))
    state, out = stream.step(stream.init(), QUIET[:4], length=length)
    assert stream.failed(state) and stream.done(state) and not out.valid.any()
    assert not stream.step(state, QUIET[:4])[1].valid.any()
    assert "at least 4 frames" in str(stream.failure(state))
    with pytest.raises(jpulse.StreamFailed, match="at least 4 frames"):
        stream.run(QUIET, length=length)


def test_a_stream_that_cannot_fail_keeps_nothing_for_it():
    masked = lambda x: jax.nn.softmax(jnp.where(band(x, 3), x @ x.T, -jnp.inf)) @ x
    assert "Assume" in jpulse.pulsify(additive, PULSE).graph()
    assert "Assume" not in jpulse.pulsify(masked, PULSE).graph()
