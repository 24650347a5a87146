"""The benchmark's hand-written steps do the same work as the model."""

import jax
import numpy as np
import pytest
from jax import lax

from benchmarks.nemotron_by_hand import ByHand
from jpulse.models import nemotron


@pytest.mark.parametrize("cache", ["shift", "ring"])
def test_a_step_by_hand_equals_the_conformer(params, cache):
    x = np.random.default_rng(0).standard_normal((7, 2, 14, params.config.width), np.float32)
    hand = ByHand(params.config, cache, lanes=2, chunk=14)

    @jax.jit
    def run(params, x):
        prepared = hand.prepare(params)
        return lax.scan(lambda state, x: hand.step(state, prepared, x), hand.init(x.dtype), x)[1]

    want = nemotron.conformer(params, np.concatenate(x[:, 1]))
    np.testing.assert_allclose(np.concatenate(np.asarray(run(params, x))[:, 1]), want, atol=1e-5)
