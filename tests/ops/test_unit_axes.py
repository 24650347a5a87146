"""An axis of size 1 must not make XLA copy a ring into another layout."""

import jax
import jax.numpy as jnp
import pytest

import jpulse


@pytest.mark.parametrize(
    ("op", "shape", "operands"),
    [
        (jpulse.Delay(2**14), (1,), 1),
        (jpulse.Delay(2**14), (1, 4), 1),
        (jpulse.Delay(2**14), (4, 1), 1),
        (jpulse.Delay(2**14, axis=1), (1, 4, 4), 1),
        (jpulse.RingGemm(512), (2, 1, 1, 64), 2),
    ],
)
def test_a_donated_step_keeps_no_second_ring(op, shape, operands):
    x = jnp.zeros((3, *shape))
    state = jax.eval_shape(jax.vmap(op.init), x)
    compiled = jax.jit(jax.vmap(op.step), donate_argnums=0).lower(state, *[x] * operands).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < state.buffer.size * 4 / 10
