import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.stream_reference import clock_at, draw, scan

import jpulse


def chunked(signal, begin, pulse, overlap, steps):
    """Chunks of `signal` from position `begin`, with NaN on both sides."""
    line = np.full((steps * pulse + overlap, *signal.shape[1:]), np.nan, np.float32)
    line[begin : begin + len(signal)] = signal
    return np.stack([line[n * pulse : (n + 1) * pulse + overlap] for n in range(steps)])


def assert_padded(op, ys, signal, begin):
    """Every copy of each position in the padded range, overlaps included, equals `np.pad`."""
    options = {"constant_values": op.value} if op.mode == "constant" else {}
    padded = np.pad(signal, [(op.before, op.after), (0, 0)], op.mode, **options)
    expected = chunked(padded, begin - op.before, ys.shape[1] - op.overlap, op.overlap, len(ys))
    np.testing.assert_array_equal(np.where(np.isnan(expected), np.nan, ys), expected)


@settings(max_examples=30)
@given(
    mode=st.sampled_from(["constant", "edge"]),
    pulse=st.integers(1, 5),
    overlap=st.integers(0, 3),
    begin=st.integers(0, 9),
    before=st.integers(0, 9),
    after=st.integers(0, 9),
    length=st.integers(1, 9),
    axis=st.sampled_from([0, -1]),
)
def test_equals_numpy_pad(mode, pulse, overlap, begin, before, after, length, axis):
    op = jpulse.PulsePad(min(before, begin), after, begin, mode, 2.5, overlap, axis)
    signal, steps = draw((length, 2)), (begin + length + after) // pulse + 1
    xs = np.moveaxis(chunked(signal, begin, pulse, overlap, steps), 1, axis or 1)
    ends = np.arange(steps) * pulse + pulse + overlap
    if mode == "edge" and np.any((begin - op.before < ends) & (ends <= begin)):
        with pytest.raises(ValueError, match="must share a chunk"):
            op.init(xs[0])
        return
    # The end is told at the last moment.
    told = np.where(ends > begin + length, begin + length, ends + 1000).astype(np.int32)
    assert_padded(op, np.moveaxis(scan(op, op.init(xs[0]), xs, told)[1], axis or 1, 1), signal, begin)


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_each_lane_has_its_own_end(mode):
    op, signals = jpulse.PulsePad(2, 5, 2, mode), [draw((n, 2)) for n in (1, 6, 7)]
    xs = np.stack([chunked(signal, 2, 4, 0, 4) for signal in signals])
    ends = np.array([[2 + len(signal)] * 4 for signal in signals], np.int32)
    ys = jax.vmap(lambda xs, ends: scan(op, op.init(xs[0]), xs, ends)[1])(xs, ends)
    for y, signal in zip(ys, signals):
        assert_padded(op, y, signal, 2)


@pytest.mark.parametrize("limit", [2**24, 2**31, 2**32, 2**40])
@pytest.mark.parametrize("spell", [int, np.int64, lambda n: jnp.asarray(np.int64(n).astype(np.int32))])
def test_positions_never_overflow(limit, spell):
    start, signal = limit - 6, draw((7, 2))
    op, xs = jpulse.PulsePad(1, 6, start + 1, "edge"), chunked(signal, 1, 2, 0, 8)
    state, ys = op.init(xs[0])._replace(position=clock_at(start)), []
    for x in xs:
        state, y = op.step(state, x, spell(start + 8))
        ys.append(y)
    assert_padded(op, np.stack(ys), signal, 1)


def test_a_traced_64_bit_end():
    op, x = jpulse.PulsePad(0, 2, 0), np.ones(4, np.float32)
    state = op.init(x)._replace(position=clock_at(2**32 - 2))
    with jax.enable_x64():
        np.testing.assert_array_equal(jax.jit(op.step)(state, x, 2**32 + 1)[1], [1, 1, 1, 0])
        np.testing.assert_array_equal(jax.jit(op.step)(state, x, 2**33 + 1)[1], x)


@pytest.mark.parametrize(("position", "end"), [(2**32, None), (0, 2**32 + 1), (0, np.uint32(2**32 - 9))])
def test_pads_do_not_come_round_again(position, end):
    op, x = jpulse.PulsePad(2 * (position > 0), 2, 2 * (position > 0)), np.ones(4, np.float32)
    np.testing.assert_array_equal(op.step(op.init(x)._replace(position=clock_at(position)), x, end)[1], x)


def test_the_constant_takes_the_chunks_dtype():
    op, x = jpulse.PulsePad(1, 0, 1, value=7.0), np.ones(2, np.int8)
    np.testing.assert_array_equal(op.step(op.init(x), x)[1], np.array([7, 1], np.int8), strict=True)


def test_gradient_reaches_the_edge_frames_and_no_junk():
    op, xs = jpulse.PulsePad(1, 4, 1, "edge"), chunked(draw((3, 1)), 1, 2, 0, 4)
    gradient = jax.grad(lambda xs: scan(op, op.init(xs[0]), xs, np.full(4, 4))[1].sum())(xs)
    np.testing.assert_array_equal(gradient.ravel(), [0, 2, 1, 5, 0, 0, 0, 0])


def pad_once(op, end=None, chunk=(4, 2)):
    return op.step(op.init(np.ones((4, 2))), np.ones(chunk), end)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jpulse.PulsePad(3, 0, 1), ValueError, r"Put Delay\(2\) in front"),
        (lambda: jpulse.PulsePad(0, -1, 0), ValueError, "after must be at least 0"),
        (lambda: jpulse.PulsePad(0, 2**31, 0), ValueError, "at most"),
        (lambda: jpulse.PulsePad(0, 0, 0, "reflect"), ValueError, "mode must be one of"),
        (lambda: jpulse.PulsePad(0, 0, 0, value=[1, 2]), TypeError, "static number"),
        (lambda: pad_once(jpulse.PulsePad(2, 0, 5, "edge")), ValueError, "must share a chunk"),
        (lambda: pad_once(jpulse.PulsePad(0, 0, 0, overlap=4)), ValueError, "none beyond its overlap"),
        (lambda: pad_once(jpulse.PulsePad(0, 1, 3), 2), ValueError, "end_input must be at least 3"),
        (lambda: pad_once(jpulse.PulsePad(0, 1, 3, "edge"), 3), ValueError, "end_input must be at least 4"),
        (lambda: pad_once(jpulse.PulsePad(0, 1, 0), 2.0), TypeError, "one integer"),
        (lambda: pad_once(jpulse.PulsePad(0, 1, 0), [2, 3]), TypeError, "jax.vmap"),
        (lambda: pad_once(jpulse.PulsePad(0, 1, 0), chunk=(4, 3)), ValueError, "does not fit this state"),
        (lambda: jpulse.AffineChunkTrim(2, 4).init(np.ones(5)), ValueError, "exactly 6, not 5"),
        (lambda: jpulse.AffineChunkTrim(2, 4).step((), np.ones(7)), ValueError, "exactly 6, not 7"),
        (lambda: jpulse.AffineChunkTrim(-1, 4), ValueError, "trim must be at least 0"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("frames", "kept"), [(6, 4), (4, 4), (1, 1)])
def test_trim(frames, kept):
    op, xs = jpulse.AffineChunkTrim(2, 4, axis=-1), draw((3, 2, frames))
    state, ys = scan(op, op.init(xs[0]), xs)
    assert not jax.tree.leaves(state)
    np.testing.assert_array_equal(ys, xs[..., :kept])
