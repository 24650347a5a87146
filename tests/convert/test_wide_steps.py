import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert.kinds import KINDS, gru
from convert.streams import conv, pad, signal, streamed, whole

import jpulse
from jpulse import Pulse, _tuning

PULSE = Pulse((2, 4))


def model(x):
    y = conv(x + pad(x, 30, 0)[:-30], 5, "SAME")[:, None]
    y = jpulse.attention(jpulse.rotary(y), jpulse.rotary(y), y, left=6, right=1)[:, 0]
    return jnp.cumsum(gru(pad(y[:, :3], 2, 2, "reflect")), 0)[::2]


@pytest.fixture(scope="module")
def stream():
    return jpulse.pulsify(model, PULSE)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_takes_any_width(name):
    kind = KINDS[name]
    pulse = kind.marker()
    stream = jpulse.pulsify(kind.fn, pulse)
    x = signal(pulse, stream.min_length + 21 * pulse.frames + 1)
    want, got = whole(kind.fn, pulse, x), streamed(stream, pulse, x, turns=[2, None, 7, 0, None, 1])
    np.testing.assert_allclose(
        got, want, atol=2e-4 * np.abs(want[np.isfinite(want)]).max(initial=1), strict=True
    )


@pytest.mark.parametrize("length", [None, 80, 61, 20])
def test_a_wide_step_is_so_many_single_ones(stream, length):
    x, state, chunks = signal(PULSE, 80), stream.init(), []
    for start in range(0, 80, 2):
        real = None if length is None else np.clip(length - start, 0, 2)
        state, out = stream.step(state, x[start : start + 2], length=real)
        chunks.append(out)
    wide, out = stream.step(stream.init(), x, length=length)
    chex.assert_trees_all_close(out, jax.tree.map(lambda *xs: np.concatenate(xs), *chunks), atol=1e-5)
    assert stream.done(wide) == stream.done(state)
    chex.assert_trees_all_close(stream.step(wide, x)[1], stream.step(state, x)[1], atol=1e-5)


def test_no_pulses_change_nothing(stream):
    state = stream.step(stream.init(), signal(PULSE, 14))[0]
    after, out = stream.step(state, np.full((8, 4), np.nan, "f"), pulses=0, length=0)
    chex.assert_trees_all_equal(after, state)
    assert not out.valid.any() and not out.data.any()


def test_seats_take_their_own_numbers_of_pulses(stream):
    lanes, x, counts = stream.lanes(5), np.stack([signal(PULSE, 40, seed) for seed in range(3)]), [13, 0, 20]
    first = np.where(np.arange(40)[:, None] < 2 * np.array(counts)[:, None, None], x, np.nan)
    state, out = lanes.step(lanes.init(), first, seats=[4, 0, 2], pulses=np.array(counts))
    for seat, lane in enumerate([4, 0, 2]):
        rest = streamed(stream, PULSE, x[seat, 2 * counts[seat] :], lanes.take(state, lane), from_start=False)
        got = np.concatenate([out.data[seat][out.valid[seat]], rest])
        np.testing.assert_allclose(got, model(x[seat]), atol=1e-4)


@pytest.mark.parametrize("block", [7, 1000])
def test_run_serves_a_ragged_batch_and_its_gradient(block, monkeypatch):
    monkeypatch.setattr(_tuning, "pulses_in_block", lambda _: block)
    stream, lengths = jpulse.pulsify(model, PULSE), np.array([3, 30, 47])
    x = np.where(np.arange(47)[:, None] < lengths[:, None, None], signal(PULSE, 47), np.nan)
    ragged = jax.vmap(lambda x, n: stream.run(x, length=n))
    out, slopes = ragged(x, lengths), jax.jit(jax.grad(lambda x: ragged(x, lengths).data.sum()))(x)
    for row, n in enumerate(lengths):
        want, pullback = jax.vjp(jax.jit(model), x[row, :n])
        assert out.valid[row].tolist() == (np.arange(out.valid.shape[1]) < len(want)).tolist()
        np.testing.assert_allclose(out.data[row], pad(want, 0, out.valid.shape[1] - len(want)), atol=1e-4)
        np.testing.assert_allclose(slopes[row], pad(pullback(jnp.ones_like(want))[0], 0, 47 - n), atol=1e-3)
    np.testing.assert_allclose(stream.run(x[2]), model(x[2]), atol=1e-4)


def test_the_working_memory_of_run_does_not_grow_with_the_length(stream):
    def scratch(frames):
        compiled = jax.jit(stream.run).lower(jax.ShapeDtypeStruct((frames, 4), "f")).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(2**26) < 1.2 * scratch(2**24)


@pytest.mark.parametrize(
    ("frames", "options", "words"),
    [(5, {}, "pad its last chunk"), (6, {"pulses": 4}, "0 to 3"), (6, {"length": 7}, "0 to 6")],
)
def test_counts_that_do_not_fit_the_chunk_are_refused(stream, frames, options, words):
    with pytest.raises(ValueError, match=words):
        stream.step(stream.init(), signal(PULSE, frames), **options)
