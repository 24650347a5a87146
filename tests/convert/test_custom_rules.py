import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert.streams import conv, weights
from jax import lax

import jpulse
from jpulse import Pulse
from jpulse.testing import assert_streams


def peaks(x, decay):
    """A peak follower, spelled so that pulsify cannot see into it."""
    decays = jnp.broadcast_to(decay, x.shape)
    compose = lambda early, late: (early[0] * late[0], jnp.maximum(early[1] * late[0], late[1]))
    return lax.associative_scan(compose, (decays, jnp.square(x)))[1]


def follow(peak, chunk, decay):
    return lax.scan(lambda peak, x: (jnp.maximum(peak * decay, x * x),) * 2, peak, chunk)


streaming_peaks = jpulse.custom_stream(peaks, init=lambda chunk: chunk[0], step=follow)


def test_a_rule_stands_in_after_a_delay_and_under_vmap():
    fn = lambda decay, x: jax.vmap(lambda x: streaming_peaks(conv(x, 3, "SAME"), decay))(x)
    assert_streams(fn, 0.9, Pulse((2, 2, 3), axis=1), pulses=(1,))


def test_a_rule_with_a_delay_a_rate_and_stream_ops():
    op = jpulse.Delay(overlap=2)

    def step(state, chunk):
        state, x = op.step(state, chunk)
        return state, x[:-2:2] + x[2::2]

    fn = jpulse.custom_stream(lambda x: (x + jnp.pad(x, (0, 2))[2:])[::2], init=op.init, step=step, delay=1)
    assert_streams(fn, Pulse((2,)), gradients=False)


def test_outside_pulsify_it_is_the_plain_function():
    layer = jax.jit(lambda x: streaming_peaks(x, 0.5))
    jpulse.pulsify(layer, Pulse((8,)))
    assert "jpulse" not in str(jax.make_jaxpr(layer)(weights(64)))
    np.testing.assert_allclose(layer(jnp.array([2.0, 0.0, 1.0, 0.0])), [4, 2, 1, 0.5])


def test_a_step_that_returns_the_wrong_shape_is_named():
    fn = jpulse.custom_stream(jnp.cumsum, init=lambda chunk: (), step=lambda state, chunk: (state, chunk[:1]))
    with pytest.raises(ValueError, match=r"custom_stream\(cumsum\) must return"):
        jpulse.pulsify(fn, Pulse((2,))).run(weights(4))
