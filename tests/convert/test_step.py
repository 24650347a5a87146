"""What a step costs, and what it composes with."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert.kinds import band, gru, heads, real, scores
from convert.streams import assert_exact, conv, pad, signal, weights
from jax.sharding import PartitionSpec as P

import jpulse
from jpulse import Pulse
from jpulse.testing import assert_streams


def state_bytes(stream):
    return sum(x.nbytes for x in jax.tree.leaves(stream.init()))


def mixed(params, x):
    x = jax.nn.relu(gru(conv(pad(x @ params, 2, 1, "edge"), 3, "VALID")))
    return (
        jpulse.attention(x[:, None], x[:, None], x[:, None], left=4)[:, 0] * real(jnp.arange(len(x)))[:, None]
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + pad(x, 2**16, 0)[: len(x)] + pad(x, 1, 0)[:-1],
        lambda x: conv(x, 3, (2**16, 0), dilation=2**15),
        lambda x: jnp.concatenate([jnp.ones((2**16, 4)), x[: -(2**16)]]),
    ],
)
def test_a_donated_step_never_copies_a_long_history(fn):
    stream, history = jpulse.pulsify(fn, Pulse((4, 4))), 2**16 * 4 * 4
    assert history <= state_bytes(stream) < 1.01 * history
    compiled = jax.jit(stream.step, donate_argnums=0).lower(stream.init(), jnp.zeros((4, 4))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < history / 100


def test_shifted_copies_of_a_signal_share_one_history():
    fir = lambda x: sum(pad_x[i : i + len(x)] * (i + 1) for pad_x in [pad(x, 7, 0)] for i in range(8))
    stream = assert_exact(fir, Pulse((2, 16)))
    assert state_bytes(stream) == 16 + 7 * 16 * 4


def test_a_deep_stack_has_few_state_leaves_and_none_shared():
    def deep(x):
        for _ in range(12):
            x = x + conv(x, 3, (2, 0))
        return x

    leaves = jax.tree.leaves(jpulse.pulsify(deep, Pulse((2, 3))).init())
    assert len({x.unsafe_buffer_pointer() for x in leaves}) == len(leaves) == 3


def test_products_follow_the_precision_under_which_the_step_is_called():
    stream = jpulse.pulsify(lambda x: gru(conv(x, 2, (1, 0))), Pulse((2, 3)))
    for precision, expected in (("highest", 3), (None, 0)):
        with jax.default_matmul_precision(precision):
            jaxpr = str(jax.make_jaxpr(stream.step)(stream.init(), jnp.zeros((2, 3))))
        assert jaxpr.count("precision=(Precision.HIGHEST") == expected


def test_step_and_run_inside_shard_map():
    params, pulse = weights(3, 3), Pulse((2, 3))
    stream, x = jpulse.pulsify(mixed, params, pulse), np.stack([signal(pulse, 7, seed) for seed in range(4)])
    mesh = jax.make_mesh((jax.device_count(),), ("lanes",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = lambda f: jax.jit(jax.shard_map(f, mesh=mesh, in_specs=(P(), P("lanes")), out_specs=P("lanes")))
    run, whole = jax.vmap(stream.run, (None, 0)), jax.vmap(mixed, (None, 0))
    chex.assert_trees_all_close(sharded(run)(params, x), whole(params, x), atol=1e-5)
    gradient = lambda f: jax.jit(jax.grad(lambda params: f(params, x).sum()))(params)
    chex.assert_trees_all_close(gradient(sharded(run)), gradient(whole), atol=1e-3)


def test_pulsify_inside_jit_and_grad_closes_over_traced_weights():
    x = signal(Pulse((2, 3)), 7)
    streamed = lambda params: jpulse.pulsify(lambda x: mixed(params, x), Pulse((2, 3))).run(x).sum()
    actual = jax.jit(jax.grad(streamed))(weights(3, 3))
    chex.assert_trees_all_close(
        actual, jax.jit(jax.grad(lambda p: mixed(p, x).sum()))(weights(3, 3)), atol=1e-4
    )


def test_strict_promotion_rules_do_not_trip_a_step():
    def fn(x):
        x = jnp.cumsum(pad(x, 2, 2, "reflect"), 0)[1::2]
        return (
            jpulse.attention(*[jpulse.rotary(heads(x))] * 3, left=2)
            * jnp.arange(len(x), dtype="f")[:, None, None]
        )

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_exact(fn, Pulse((2, 4)), lengths=(9,))


@pytest.mark.parametrize(
    ("fn", "launches"),
    [
        (lambda x: jax.nn.softmax(jnp.where(band(x, 70), scores(x), -jnp.inf)) @ x, 1),
        (lambda x: jax.nn.dot_product_attention(*[x[:, None]] * 3, local_window_size=(249, 0)), 1),
        (lambda x: (scores(x) * real(band(x, 70))) @ x, 2),
        (lambda x: x + pad(x, 1000, 0)[:-1000], 1),
        (lambda x: jpulse.gather(weights(64, 64), x.argmax(1)), 1),
    ],
)
def test_a_named_kernel_is_one_launch_for_all_lanes(fn, launches):
    stream = jpulse.pulsify(fn, Pulse((2, 64)), implementation="pallas")
    traced = jax.jit(jax.vmap(stream.step)).trace(jax.eval_shape(stream.lanes(5).init), jnp.zeros((5, 2, 64)))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == launches


def test_convolutions_with_time_last_between_skips_gains_and_two_outputs():
    def model(x):
        for dilation in (1, 4):
            y = jax.lax.conv_general_dilated(
                x[None], weights(3, 3, 2), (1,), [(dilation - 1, 1)], None, (dilation,)
            )[0]
            x = x * weights(3, 1) + jnp.where(y > 0, y, jnp.exp(y)) / (
                1 + jnp.square(x).sum(0, keepdims=True)
            )
        return x, y[:, 1:]

    assert_streams(model, Pulse((3, 2), axis=1))


@pytest.mark.parametrize(("frames", "loops"), [(10, 0), (40, 1)])
def test_a_short_recurrence_leaves_no_loop_in_a_gpu_step(frames, loops):
    smooth = lambda x: jax.lax.scan(lambda h, x: (0.5 * h + x,) * 2, 0.0, x)[1]
    stream = jpulse.pulsify(smooth, jpulse.Pulse(frames))
    traced = jax.jit(stream.step).trace(stream.init(), np.zeros(frames, np.float32))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("stablehlo.while") == loops


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_convolution_keeps_the_wider_result_that_was_asked_for(dtype, groups):
    kernel, pulse = weights(3, 4 // groups, 4).astype(dtype), Pulse((2, 4), dtype)
    options = {"feature_group_count": groups, "preferred_element_type": jnp.float32}

    def model(x):
        return jax.lax.conv_general_dilated(
            x[None], kernel, (1,), [(2, 0)], None, None, ("NTC", "TIO", "NTC"), **options
        )[0]

    x = signal(pulse, 9)
    padded, taps = np.pad(np.float64(x), ((2, 0), (0, 0))), np.float64(kernel)
    grouped = lambda a: a.reshape(len(a), groups, -1)
    want = sum(np.einsum("tgi,igo->tgo", grouped(padded[i : i + 9]), grouped(taps[i])) for i in range(3))
    np.testing.assert_allclose(jpulse.pulsify(model, pulse).run(x), want.reshape(9, 4), atol=1e-6)
