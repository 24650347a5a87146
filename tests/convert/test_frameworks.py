import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from convert.kinds import band
from convert.streams import weights
from flax import linen

import jpulse
from jpulse.testing import assert_streams

KEY = jax.random.key(0)


def check(fn, *args):
    assert_streams(fn, *args, pulses=(1,), lengths=(13,))


@pytest.mark.slow
def test_linen():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Conv(4, (3,), padding="CAUSAL", kernel_dilation=2)(x)
            x = linen.avg_pool(linen.LayerNorm()(x), (3,), padding="SAME", count_include_pad=False)
            x = linen.ConvTranspose(4, (4,), (2,))(linen.Conv(4, (3,), padding="REFLECT")(x))
            x = linen.RNN(linen.OptimizedLSTMCell(4))(x)
            return linen.MultiHeadDotProductAttention(2)(x, mask=band(x[0], 3)[None, None])

    params = jax.jit(Model().init)(KEY, jnp.zeros((2, 8, 3)))
    check(Model().apply, params, jpulse.Pulse((2, 2, 3), axis=1))
    stream = jpulse.pulsify(Model().apply, params, jpulse.Pulse((2, 2, 3), axis=1))
    assert "attention" in [row.op for row in stream.describe().rows]


def test_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = (nnx.Conv(3, 4, 3, rngs=rngs), nnx.gelu, nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs)))
    graph, state = nnx.split(nnx.Sequential(*layers))
    check(lambda state, x: nnx.merge(graph, state)(x), state, jpulse.Pulse((1, 2, 3), axis=1))


@pytest.mark.slow
def test_equinox():
    class Model(eqx.Module):
        layers: list
        cell: eqx.nn.GRUCell
        attention: eqx.nn.MultiheadAttention
        initial: jax.Array

        def __call__(self, x):
            for layer in self.layers:
                x = layer(x)
            x = jax.lax.scan(lambda h, x: (self.cell(x, h),) * 2, self.initial, x.T)[1]
            return self.attention(x, x, x, mask=band(x, 2, 1), inference=True)

    layers = [
        eqx.nn.Conv1d(3, 4, 3, padding=1, padding_mode="REPLICATE", key=KEY),
        jax.nn.elu,
        eqx.nn.AvgPool1d(2, 2),
        eqx.nn.ConvTranspose1d(4, 4, 4, 2, 1, key=KEY),
    ]
    model = Model(layers, eqx.nn.GRUCell(4, 4, key=KEY), eqx.nn.MultiheadAttention(2, 4, key=KEY), weights(4))
    check(lambda model, x: model(x), model, jpulse.Pulse((3, 2), axis=1))


def test_a_pool_whose_initial_value_is_an_argument():
    pool, pulse = eqx.nn.MaxPool1d(3, 2, 1), jpulse.Pulse((3, 2), axis=1)
    assert_streams(lambda pool, x: pool(x), pool, pulse, pulses=(1,), gradients=False)
