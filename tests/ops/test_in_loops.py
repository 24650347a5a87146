"""Kernels inside `lax.scan`, where XLA is tempted to fold the loop's slices into the launch."""

import chex
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jpulse


def stacked_layers(implementation):
    op = jpulse.Delay(40, implementation=implementation)

    def step(states, xs):
        return lax.scan(lambda _, layer: (None, op.step(*layer)), None, (states, xs))[1]

    return lambda xs: lax.scan(step, jax.vmap(op.init)(xs[0]), xs)[1]


def over_time(implementation):
    op = jpulse.RingGemm(64, implementation=implementation)
    return lambda xs: lax.scan(lambda state, x: op.step(state, x, x), op.init(xs[0]), xs)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("loop", [stacked_layers, over_time])
def test_a_ring_keeps_its_old_slots(loop):
    xs = jax.random.normal(jax.random.key(0), (30, 3, 4, 128))
    chex.assert_trees_all_close(jax.jit(loop("pallas"))(xs), jax.jit(loop("xla"))(xs), atol=1e-3)


def test_barriers_stand_on_both_sides_of_a_launch():
    traced = jax.jit(stacked_layers("pallas")).trace(jnp.zeros((30, 3, 4, 128)))
    before, after = traced.lower(lowering_platforms=("cuda",)).as_text().split("custom_call @mosaic_gpu")
    assert "optimization_barrier" in before and "optimization_barrier" in after
