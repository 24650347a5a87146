"""`Pool.write` and `Pool.read`, which serve many streams in one call, and pinned memory."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pool.streams import PULSE, echo, finish, signal, whole_echo

import jpulse

OFFSET = np.ones(3, "f")


def test_two_inputs_and_outputs_with_time_on_any_axis():
    def model(x, marks):
        return {"difference": x[:, 1:] - x[:, :-1], "total": jnp.cumsum(marks)}

    stream = jpulse.pulsify(model, jpulse.Pulse((3, 4), axis=1), jpulse.Pulse(2, jnp.int32))
    pool, rng = jpulse.Pool(stream, lanes=5, seat_counts=[2]), np.random.default_rng(0)
    handles, idle = [pool.open() for _ in range(4)][::-1], pool.open()
    x, marks = rng.standard_normal((4, 3, 12), np.float32), rng.integers(9, size=(4, 6), dtype=np.int32)
    for pieces in zip(np.split(x, 3, axis=2), np.split(marks, 3, axis=1)):
        pool.write(handles, *pieces)
    assert [pool.turn() for _ in range(4)] == [4, 4, 4, 0]
    reads = [pool.read([*handles, idle]) for _ in range(4)]
    for name, want in {"difference": np.diff(x), "total": marks.cumsum(1)}.items():
        data, valid = (np.concatenate(parts, -1) for parts in zip(*(read[name] for read in reads)))
        assert (valid[:4] == valid[0]).all() and not valid[4].any() and not data[4].any()
        np.testing.assert_allclose(data[:4, ..., valid[0]], want, atol=1e-6)


def test_a_refused_batch_reaches_no_stream():
    pool, other = (jpulse.Pool(echo(), 2.0, lanes=n, seat_counts=[1], max_pulses=3) for n in (4, 1))
    good, full, ended, closed = (pool.open(OFFSET) for _ in range(4))
    full.write(signal(2 * PULSE + 1))
    ended.end()
    closed.close()
    two = np.stack([signal(PULSE)] * 2)
    for second, pulses, error, message in [
        (full, two, jpulse.BufferFull, "stream 1 has no room"),
        (ended, two, ValueError, "Stream 1 has ended"),
        (closed, two, ValueError, "closed"),
        (good, two, ValueError, "more than once"),
        (other.open(OFFSET), two, ValueError, "this pool"),
        (1, two, ValueError, "this pool"),
        (full, two[:, 1:], ValueError, r"shape \(2, 4, 3\), not \(2, 3, 3\)"),
        (full, np.float64(two), ValueError, "dtype float64"),
    ]:
        with pytest.raises(error, match=message):
            pool.write([good, second], pulses)
    with pytest.raises(ValueError, match="more than once"):
        pool.read([good, good])
    pool.write([], two[:0])
    pool.write([good], two[:1])
    good.end()
    ended.close()
    full.close()
    np.testing.assert_allclose(finish(pool, good), whole_echo(2.0, two[0], OFFSET), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((5, 7), np.float32), (3, jnp.bfloat16), ((), np.int32), (0, bool)]
)
def test_pinned_memory_is_zero_outlives_its_array_and_is_read_anew_by_each_call(shape, dtype):
    chunk, double = jpulse.pinned_zeros(shape, dtype)[...], jax.jit(lambda x: x + x)
    gc.collect()
    np.testing.assert_array_equal(chunk, np.zeros(shape, dtype), strict=True)
    for value in (1, 3):
        chunk[...] = value
        jpulse.pinned_zeros(shape, dtype)
        np.testing.assert_array_equal(double(chunk), np.full(shape, 2 * value, dtype))
