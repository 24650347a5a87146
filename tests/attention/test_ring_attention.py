"""`RingAttention` as a stream op: whole streams, derivatives, memory and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention.ring_cases import Case, reference

import jpulse

SMALL = Case(2, 2, block=2, heads=4, dim=8, dtype="float32", bias=True, positions="both")


def stream(op, pulse, q, k, v, asking, length, **tables):
    """Steps through `[..., time, heads, dim]`, of which `length` frames are the signal."""
    pulses = lambda x: jnp.moveaxis(x.reshape(*x.shape[:-3], -1, pulse, *x.shape[-2:]), -4, 0)

    def step(state, chunk):
        stop, *frames, asking = chunk
        return op.step(state, *frames, stop=stop, position_queries=asking, **tables)

    chunks = length - jnp.arange(0, q.shape[-3], pulse), *jax.tree.map(pulses, (q, k, v, asking))
    y = jax.lax.scan(step, op.init(chunks[2][0], chunks[3][0]), chunks)[1]
    return jnp.moveaxis(y, 0, -4).reshape(*q.shape[:-1], -1)


def whole(case, q, k, v, asking, **tables):
    """The reference, with the whole signal as one pulse."""
    at_once = Case(**{**vars(case), "pulse": len(q)})
    return reference(at_once, q, k, v, asking, 0, len(q), **tables)


def test_a_batch_of_signals_streams_to_their_whole_result():
    rng = np.random.default_rng(0)
    frames, tables = SMALL.frames(rng, 3, 16), SMALL.tables(rng)
    y = stream(SMALL.op(None), 4, *frames, 13, **tables)
    for i in range(3):
        want = whole(SMALL, *(x[i, :13] for x in frames), **tables)
        np.testing.assert_allclose(y[i, :13], want, atol=1e-5)


def test_look_ahead_comes_out_after_the_lag():
    case, rng = Case(1, 3, right=2, lag=2, dim=4, dtype="float32"), np.random.default_rng(1)
    q, k, v, _ = case.frames(rng, 12)
    y = stream(case.op(None), 1, np.roll(q, 2, axis=0), k, v, None, 10)
    want = whole(Case(1, 3, right=2, dim=4), q[:10], k[:10], v[:10], None, **case.tables(rng))
    np.testing.assert_allclose(y[2:], want, atol=1e-5)


def test_gradients_match_differences_with_nan_past_the_end():
    rng = np.random.default_rng(2)
    frames, tables, length = SMALL.frames(rng, 12), SMALL.tables(rng), 7
    weights = rng.standard_normal((length, SMALL.heads, SMALL.dim))
    for x in frames[1:3]:
        x[length:] = np.nan
    loss = lambda frames, tables: (
        stream(SMALL.op(None), 2, *frames, length, **tables)[:length] * weights
    ).sum()
    gradients = jax.jit(jax.grad(loss, (0, 1)))(frames, tables)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))

    direction = jax.tree.map(lambda x: rng.standard_normal(x.shape), gradients)

    def moved(by):
        near, near_tables = jax.tree.map(lambda x, d: x + by * d, (frames, tables), direction)
        return (whole(SMALL, *(x[:length] for x in near), **near_tables) * weights).sum()

    slope = sum(np.vdot(*pair) for pair in zip(*map(jax.tree.leaves, (gradients, direction))))
    np.testing.assert_allclose(slope, (moved(1e-5) - moved(-1e-5)) / 2e-5, rtol=1e-4)


def test_a_query_that_sees_nothing_has_zero_result_and_gradient():
    op, x = jpulse.RingAttention(3, right=-1), jnp.full((1, 1, 4), jnp.nan)
    state = op.init(x, x)
    state = state._replace(buffer=state.buffer + jnp.nan)
    y, gradients = jax.jit(jax.value_and_grad(lambda *xs: op.step(state, *xs)[1].sum(), (0, 1, 2)))(x, x, x)
    assert y == 0 and not np.any(gradients)


@pytest.mark.parametrize(
    "implementation", ["xla", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)]
)
def test_a_nan_that_is_seen_is_not_hidden(implementation):
    op, x = jpulse.RingAttention(1, implementation=implementation), jnp.ones((1, 1, 8))
    state, step, results = op.init(x, x), jax.jit(op.step), []
    for v in (x * jnp.nan, x, x):
        state, y = step(state, x, x, v)
        results.append(float(y.mean()))
    np.testing.assert_allclose(results, [np.nan, np.nan, 1], rtol=1e-6)


def test_float64_keeps_its_precision():
    case, rng = Case(2, 5, dim=4, dtype="float64", bias=True), np.random.default_rng(3)
    frames, tables = case.frames(rng, 10), case.tables(rng)
    with jax.enable_x64():
        y = stream(case.op(None), 2, *frames, 10, **tables)
    np.testing.assert_allclose(y, whole(case, *frames, **tables), atol=1e-13)


@pytest.mark.parametrize(("heads", "left", "dtype"), [(8, 249, "float32"), (1, 2**16, "bfloat16")])
def test_a_donated_step_copies_no_ring(heads, left, dtype):
    op, x = jpulse.RingAttention(left), jax.ShapeDtypeStruct((2, heads, 64), dtype)
    state = jax.eval_shape(lambda: op.init(x, x))
    lanes, seats = jpulse.Lanes(lambda: op.init(x, x), op.step, 4), jax.ShapeDtypeStruct((4,), "int32")
    four = jax.tree.map(lambda x: jax.ShapeDtypeStruct((4, *x.shape), x.dtype), (state, x, x, x))
    for step, arguments, options in (
        (op.step, (state, x, x, x), {}),
        (jax.vmap(op.step), four, {}),
        (lanes.step, four, {"seats": seats}),
    ):
        compiled = jax.jit(step, donate_argnums=0).lower(*arguments, **options).compile()
        memory, ring = compiled.memory_analysis(), arguments[0].buffer
        size = ring.size * ring.dtype.itemsize
        assert memory.alias_size_in_bytes >= size and memory.temp_size_in_bytes < size / 4


@pytest.mark.parametrize(("pulse", "left", "block"), [(2, 249, 1), (14, 5, 14), (1, 70, 1), (16, 17, 1)])
def test_the_state_is_at_most_the_history_and_one_pulse(pulse, left, block):
    x = jnp.zeros((pulse, 8, 64))
    assert jpulse.RingAttention(left, block=block).buffer(x, x).size <= 2 * (left * block + pulse) * 8 * 64


def step_with(op=None, q=(2, 2, 4), k=(2, 2, 4), v=(2, 2, 4), first=(2, 2, 4), **options):
    op = op or jpulse.RingAttention(3)
    return op.step(op.init(jnp.ones(first), jnp.ones(first)), *map(jnp.ones, (q, k, v)), **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jpulse.RingAttention(1, right=-2), "no key to see"),
        (lambda: jpulse.RingAttention(1.5), "left must be a static integer"),
        (lambda: jpulse.RingAttention(1, block=0), "block must be at least 1"),
        (lambda: jpulse.RingAttention(2**40), "at most"),
        (lambda: jpulse.RingAttention(1, implementation="triton"), "implementation"),
        (lambda: jpulse.RingAttention(1).init(np.ones((1, 1, 1), int), np.ones((1, 1, 1))), "real floats"),
        (lambda: step_with(jpulse.RingAttention(1, block=3)), "not a multiple of block=3"),
        (lambda: step_with(jpulse.RingAttention(1, right=2, block=2)), "lag=4"),
        (lambda: step_with(first=(2, 4)), "kv_heads"),
        (lambda: step_with(first=(2, 1, 4)), "does not fit this state"),
        (lambda: step_with(q=(2, 3, 4)), "multiple of k's heads"),
        (lambda: step_with(bias=jnp.ones((2, 3))), r"must have shape \(2, 4\)"),
        (lambda: step_with(position_queries=jnp.ones((2, 2, 4))), "needs position_keys"),
        (lambda: step_with(stop=1.0), "integer scalars"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
