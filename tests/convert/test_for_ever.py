"""Streams whose clocks are set just short of where a float32, an int32 or a uint32 would give out."""

import jax.numpy as jnp
import numpy as np
import pytest
from convert.streams import conv, pad, signal

import jpulse
from jpulse import _clock

PULSE = jpulse.Pulse((3, 4))
BRINKS = [2**24 // 3, 2**24, 2**31 // 3, 2**31, 2**32 // 3, 2**32, 2**40]


def late(stream, steps, x):
    """The valid frames for `x`, if `steps` pulses of zeros had come before it."""
    state, parts = stream.init()._replace(clock=_clock.start(steps)), []
    for start in range(0, 999, 3):
        piece = x[start : start + 3]
        state, out = stream.step(state, np.pad(piece, ((0, 3 - len(piece)), (0, 0))), length=len(piece))
        parts.append(np.asarray(out.data)[np.asarray(out.valid)])
        if stream.done(state):
            return np.concatenate(parts)
    raise AssertionError("the stream never drains")


def layers(x):
    x = conv(x + pad(x, 40, 0)[:-40], 5, "SAME")
    turned = jpulse.rotary(x[:, None])
    return pad(jpulse.attention(turned, turned, x[:, None], left=6, right=1)[:, 0], 0, 2, "reflect")


@pytest.fixture(scope="module")
def streams():
    def positions(x):
        t = jnp.arange(len(x))
        columns = t % 7, (t + 1) / 2, t >= 5, np.resize([1, 2, 3, 4, 5], len(x))
        return x + jnp.stack([column.astype("f") for column in columns], 1)

    return jpulse.pulsify(layers, PULSE), jpulse.pulsify(positions, PULSE)


@pytest.mark.parametrize("brink", BRINKS)
def test_histories_rings_and_the_end_are_right(streams, brink):
    x = signal(PULSE, 100)
    np.testing.assert_allclose(late(streams[0], brink - 25, x)[-45:], layers(x)[-45:], atol=2e-5)


@pytest.mark.parametrize("brink", BRINKS)
def test_positions_go_on(streams, brink):
    t = 3 * (brink - 4) + np.arange(25)
    actual = late(streams[1], brink - 4, np.zeros((25, 4), np.float32))
    np.testing.assert_allclose(actual, np.stack([t % 7, (t + 1) / 2, t >= 5, t % 5 + 1], 1), rtol=2e-7)
