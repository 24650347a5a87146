import pickle

import jax
import numpy as np
import pytest
from pool.streams import FRAME, LAG, PULSE, echo, finish, signal, whole_echo

import jpulse

GAIN, OFFSET = 2.0, np.array([1, 2, 3], "f")


@pytest.fixture(scope="module")
def shared_pool():
    return jpulse.Pool(echo(), GAIN, lanes=3, seat_counts=(1, 2), max_pulses=8)


@pytest.fixture
def pool(shared_pool):
    yield shared_pool
    assert shared_pool.open_count == 0


def assert_echo(got, x, offset=OFFSET):
    assert got.shape == x.shape and got.dtype == x.dtype
    np.testing.assert_allclose(got, whole_echo(GAIN, x, offset), atol=1e-5)


@pytest.mark.parametrize("frames", [0, 1, PULSE - 1, PULSE, 5 * PULSE, 5 * PULSE + 1])
def test_a_stream_equals_the_whole_signal(pool, frames):
    assert_echo(finish(pool, pool.open(OFFSET), signal(frames)), signal(frames))


def test_a_turn_steps_each_ready_stream_by_one_pulse(pool):
    with pool.open(OFFSET) as a, pool.open(OFFSET) as b, pool.open(OFFSET) as c:
        a.write(signal(3 * PULSE))
        b.write(signal(PULSE - 1))
        b.write([])
        c.write(signal(PULSE))
        assert repr(pool) == "Pool(3 of 3 lanes open, 2 ready, seat_counts=(1, 2))"
        assert repr(a) == f"Handle(lane {a.lane}, open, 12 frames written, 3 pulses waiting, 0 pulses unread)"
        b.write(signal(1))
        assert [pool.turn(), pool.turn()] == [3, 1]
        assert (a.read().shape, b.read().shape) == ((2 * PULSE - LAG, *FRAME), (0, *FRAME))
        b.end()
        assert [pool.turn() for _ in range(3)] == [2, 1, 0]
        assert not b.done
        assert len(b.read()) == PULSE
        assert b.done and not a.done
    assert repr(a) == "Handle(closed)"


def test_the_pool_keeps_copies(pool):
    x, offset = signal(24), OFFSET.copy()
    handle = pool.open(offset)
    handle.write(x[:16])
    x[:16] = offset[:] = np.nan
    assert [pool.turn(), pool.turn()] == [1, 1]
    early = handle.read()
    assert_echo(np.concatenate([early, finish(pool, handle, x[16:])]), signal(24))


def test_a_reused_lane_has_nothing_of_the_last_stream(pool):
    with pool.open(OFFSET * np.nan) as old:
        lane = old.lane
        old.write(signal(27) * np.nan)
        assert sum(pool.turn() for _ in range(5)) == 5
    new = pool.open(OFFSET)
    assert new.lane == lane
    new.write(signal(9))
    for use in (lambda: old.write(signal(1)), old.read, old.end, old.snapshot, lambda: old.done):
        with pytest.raises(ValueError, match="closed"):
            use()
    old.close()
    assert_echo(finish(pool, new), signal(9))


def test_errors_lose_nothing(pool):
    handle, x = pool.open(OFFSET), signal(10)
    handle.write(x[:6])
    for piece, message in [
        (x[:, :2], r"shape \(10, 2\), and this stream takes \(any, 3\)"),
        (x[0], "shape"),
        (x.astype(np.float64), "dtype float64, and this stream takes float32"),
        (x.astype(np.int16), "dtype int16"),
        ([[1j, 0, 0]], "dtype complex"),
        ("text", "dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            handle.write(piece)
    with pytest.raises(TypeError, match="one piece for each streamed argument"):
        handle.write(x, x)
    with pytest.raises(TypeError, match="one value for each PerLane"):
        pool.open()
    with pytest.raises(ValueError, match="shape"):
        pool.open(OFFSET[:2])
    with pool.open(OFFSET), pool.open(OFFSET), pytest.raises(jpulse.PoolFull, match="all 3 lanes"):
        pool.open(OFFSET)
    handle.write(x[6:].tolist())
    handle.end()
    with pytest.raises(ValueError, match="after end"):
        handle.write(x)
    assert_echo(finish(pool, handle), x)


def test_buffers_have_a_limit_in_both_directions(pool):
    handle, x = pool.open(OFFSET), signal(50)
    with pytest.raises(jpulse.BufferFull, match="cannot fit"):
        handle.write(x, timeout=None)
    handle.write(x[:30])
    with pytest.raises(jpulse.BufferFull, match="room for 2 frames, not 20"):
        handle.write(x[30:], timeout=0.01)
    assert sum(pool.turn() for _ in range(20)) == 7
    handle.write(x[30:])
    assert sum(pool.turn() for _ in range(20)) == 2  # The first pulse gave nothing, and eight are unread.
    assert_echo(np.concatenate([handle.read(), finish(pool, handle)]), x)


def test_an_interrupted_turn_loses_nothing(pool, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    handle = pool.open(OFFSET)
    handle.write(signal(20))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(np, "asarray", interrupt)  # Where a turn waits for the device.
        pool.turn()
    assert_echo(finish(pool, handle), signal(20))


def test_no_turn_compiles():
    pool, compiles = jpulse.Pool(echo(), GAIN, lanes=40), []
    listener = lambda event, *_, **__: compiles.append(event) if "compile" in event else None
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        for count in (1, 3, 17, 40):
            handles = [pool.open(OFFSET * i) for i in range(count)]
            for i, handle in enumerate(handles):
                handle.write(signal(i, i))
                handle.end()
            for i, handle in enumerate(handles):
                assert_echo(finish(pool, handle), signal(i, i), OFFSET * i)
        assert not compiles
        jax.jit(lambda: 1)()
        assert compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert pool.seat_counts == (1, 4, 16, 40)


def test_a_snapshot_pickles_and_fits_only_its_stream(pool):
    x = signal(25)
    with pool.open(OFFSET) as handle:
        handle.write(x[:18])
        assert sum(pool.turn() for _ in range(3)) == 3
        snapshot = pickle.loads(pickle.dumps(handle.snapshot()))
    assert_echo(finish(pool, pool.resume(snapshot), x[18:]), x)
    for delay, message in [(0, "delay=0"), (LAG, "does something else")]:
        stream = jpulse.from_step(tuple, lambda *args: args, jpulse.Pulse((PULSE, *FRAME)), delay=delay)
        other = jpulse.Pool(stream, lanes=1)
        with pytest.raises(ValueError, match=f"(?s)not of this pool's stream.*{message}"):
            other.resume(snapshot)
        assert other.open_count == 0


@pytest.mark.parametrize(
    "shared, options, error, message",
    [
        ((), {"lanes": 1}, TypeError, "1 shared arguments, not 0"),
        ((GAIN,), {"lanes": 0}, ValueError, "lanes must be at least 1"),
        ((GAIN,), {"lanes": 2, "seat_counts": ()}, ValueError, "seat_counts"),
        ((GAIN,), {"lanes": 2, "max_pulses": 0}, ValueError, "max_pulses"),
        ((GAIN,), {"lanes": 2, "devices": []}, ValueError, "local_devices"),
    ],
)
def test_bad_settings(shared, options, error, message):
    with pytest.raises(error, match=message):
        jpulse.Pool(echo(), *shared, **options)
