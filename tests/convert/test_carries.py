"""A stream is about as close to float64 as the whole-signal function is, however many steps it takes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jpulse


def decayed(gain):
    exact = lambda x: np.array(list(itertools.accumulate(x, lambda h, u: gain * h + u)))
    return lambda x: jpulse.linear_recurrence(jnp.full_like(x, gain), x), exact


CASES = {
    "a phase": (jnp.cumsum, np.cumsum, np.float32, 200_000),
    "a sum in bfloat16": (jnp.cumsum, np.cumsum, jnp.bfloat16, 6000),
    "a sum in float16": (jnp.cumsum, np.cumsum, np.float16, 6000),
    "a log-sum": (lax.cumlogsumexp, np.logaddexp.accumulate, np.float32, 200_000),
    "a log-sum in bfloat16": (lax.cumlogsumexp, np.logaddexp.accumulate, jnp.bfloat16, 6000),
    "a product in bfloat16": (lambda x: jnp.cumprod(1 - x / 16), None, jnp.bfloat16, 3000),
    "a slow average": (*decayed(1 - 2**-18), np.float32, 200_000),
    "a slow average in bfloat16": (*decayed(1 - 2**-8), jnp.bfloat16, 6000),
    "an integrator": (*decayed(1.0), np.float32, 200_000),
}


@pytest.mark.parametrize("pulse", [1, 20])
@pytest.mark.parametrize("name", CASES)
def test_errors_do_not_add_up(name, pulse):
    fn, exact, dtype, length = CASES[name]
    x = np.full(length, 0.0613, dtype)
    want = exact(np.float64(x)) if exact else np.cumprod(np.float64(1 - x / dtype(16)))
    stream = jpulse.pulsify(fn, jpulse.Pulse(pulse, dtype))
    streamed = jax.jit(lambda x: lax.scan(stream.step, stream.init(), x.reshape(-1, pulse))[1].data.ravel())
    ours, theirs = (np.abs(np.float64(f(x)) - want).max() for f in (streamed, jax.jit(fn)))
    assert ours <= 4 * theirs + 2 * float(jnp.finfo(dtype).eps) * np.abs(want).max()
