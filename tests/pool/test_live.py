"""A pool that turns by itself, callers who wait on it, and changes while streams run."""

import array
import asyncio
import concurrent.futures
import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pool.streams import PULSE, finish, pulsified, signal, whole_network

import jpulse
from jpulse import PerLane, Pulse

OFFSET = np.array([1, 2, 3], "f")


@pytest.fixture(scope="module")
def pool():
    return jpulse.Pool(pulsified(), 2.0, lanes=4, seat_counts=(4,), pulse_counts=(1, 4), max_pulses=6)


@pytest.fixture(scope="module")
def mixer():
    stream = jpulse.pulsify(
        lambda gain, x, offset: gain * jnp.cumsum(x) + offset, 1.0, Pulse(2), PerLane(0.0)
    )
    return jpulse.Pool(stream, 1.0, lanes=2, pulse_counts=(1, 8))


def test_a_read_waits_for_frames_or_for_the_end(pool):
    x = signal(50)
    with pool.serving(), pool.open(OFFSET) as handle, concurrent.futures.ThreadPoolExecutor(1) as threads:
        assert len(handle.read(timeout=0.01)) == 0

        def speak():
            for start in range(0, len(x), 7):
                handle.write(x[start : start + 7], timeout=None)
            handle.end()

        speaking, parts = threads.submit(speak), []
        while not handle.done:
            parts.append(handle.read(timeout=None))
        speaking.result()
    assert all(map(len, parts[:-1]))
    np.testing.assert_allclose(np.concatenate(parts), whole_network(2.0, x, OFFSET), atol=1e-4)


def test_coroutines_wait_for_room_and_for_frames(pool):
    async def call(seed):
        x = signal(90, seed)
        with pool.open(OFFSET) as handle:

            async def speak():
                for start in range(0, len(x), 9):
                    await handle.awrite(x[start : start + 9])
                handle.end()

            speaking = asyncio.create_task(speak())
            parts = [frames async for frames in handle]
            await speaking
        np.testing.assert_allclose(np.concatenate(parts), whole_network(2.0, x, OFFSET), atol=1e-4)

    async def calls():
        await asyncio.wait_for(asyncio.gather(*map(call, range(4))), 60)

    with pool.serving():
        asyncio.run(calls())


def test_a_cancelled_write_has_written_nothing(pool):
    x = signal(6 * PULSE)
    handle = pool.open(OFFSET)
    handle.write(x)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(handle.awrite(signal(PULSE, 1)), 0.01))
    np.testing.assert_allclose(finish(pool, handle), whole_network(2.0, x, OFFSET), atol=1e-4)


def test_an_idle_pool_does_not_poll(pool, monkeypatch):
    looks, ready = [], pool._ledger.ready
    monkeypatch.setattr(pool._ledger, "ready", lambda: looks.append(1) or ready())
    with pool.serving(), pool.open(OFFSET) as handle:
        handle.write(signal(PULSE - 1))
        handle.read(timeout=0.5)
    assert len(looks) < 8


def test_serving_keeps_the_settings_that_the_pool_was_made_under():
    with jax.enable_x64():
        pool = jpulse.Pool(jpulse.pulsify(jnp.cumsum, Pulse(2, np.float64)), lanes=1)
    with pool.serving(), pool.open() as handle:
        handle.write(np.array([1, 2.0**-40]))
        assert handle.read(timeout=60).tolist() == [1, 1 + 2.0**-40]


def test_new_weights_hold_from_the_next_turn(mixer):
    with mixer.open(0.0) as handle:
        handle.write(np.ones(2, "f"))
        mixer.turn()
        with pytest.raises(ValueError, match="Expected float32"):
            mixer.update(np.ones(3, "f"))
        mixer.update(10.0)
        assert finish(mixer, handle, np.ones(2, "f")).tolist() == [1, 2, 30, 40]
    mixer.update(1.0)


def test_new_lane_values_hold_from_the_next_pulse_written_even_in_a_backlog(mixer):
    handle = mixer.open(1.0)
    handle.write(np.zeros(10, "f"))
    handle.update(2.0)
    handle.write(np.zeros(8, "f"))
    handle.update(9.0)
    handle.update(3.0)
    copy = mixer.resume(handle.snapshot())
    for each in (handle, copy):
        assert finish(mixer, each, np.zeros(3, "f")).tolist() == [1] * 10 + [2] * 8 + [3] * 3


def test_an_ended_stream_drains_whole_however_much_it_gives():
    pool = jpulse.Pool(jpulse.pulsify(lambda x: jnp.pad(x, (0, 40)), Pulse(2)), lanes=1, max_pulses=4)
    x = np.arange(8, dtype="f")
    assert finish(pool, pool.open(), x).tolist() == np.pad(x, (0, 40)).tolist()


def test_a_dropped_handle_frees_its_lane_with_a_warning(pool):
    handle = pool.open(OFFSET)
    handle.write(signal(9) * np.nan)
    with pytest.warns(ResourceWarning, match="dropped"):
        del handle
        gc.collect()
    assert pool.open_count == 0 and pool.turn() == 0


def test_handles_that_are_open_at_exit_say_nothing():
    program = "import jpulse; jpulse.kept = jpulse.Pool(jpulse.pulsify(abs, jpulse.Pulse(1)), lanes=1).open()"
    ended = subprocess.run([sys.executable, "-W", "always", "-c", program], capture_output=True, text=True)
    assert ended.returncode == 0 and "handle" not in ended.stderr


@pytest.mark.parametrize(
    ("piece", "words"),
    [
        (bytes(8), "frombuffer"),
        (bytearray(8), "frombuffer"),
        (memoryview(bytes(8)), "frombuffer"),
        (array.array("h", [1, 2]), "scale.*/ 32768"),
        (np.ones(2, np.int16), "scale.*/ 32768"),
    ],
)
def test_raw_buffers_and_unscaled_samples_are_refused(mixer, piece, words):
    handle = mixer.open(0.0)
    with pytest.raises(ValueError, match=words):
        handle.write(piece)
    assert finish(mixer, handle, array.array("f", [1, 2])).tolist() == [1, 3]


def test_a_backlog_goes_in_wide_steps_while_live_streams_keep_their_turns():
    pool = jpulse.Pool(pulsified(), 2.0, lanes=2, pulse_counts=(1, 64))
    late, live, x = pool.open(OFFSET), pool.open(OFFSET), signal(1000 * PULSE + 1)
    late.write(x)
    for turn in range(16):
        live.write(x[turn * PULSE :][:PULSE])
        assert pool.turn() == 2
    assert pool.turn() == 0
    for handle, frames in ((late, len(x)), (live, 16 * PULSE)):
        np.testing.assert_allclose(finish(pool, handle), whole_network(2.0, x[:frames], OFFSET), atol=1e-4)


def test_a_failed_stream_gives_its_good_frames_and_then_says_why():
    def model(x):
        back = jnp.arange(len(x))[:, None] - jnp.arange(len(x))[None]
        return jax.nn.softmax(x @ x.T + jnp.where((back >= 0) & (back < 3), 0, -1e4)) @ x

    pool, x = jpulse.Pool(jpulse.pulsify(model, Pulse((2, 3))), lanes=2, pulse_counts=(1, 4)), signal(12)
    loud, quiet = pool.open(), pool.open()
    loud.write(np.concatenate([x[:6], 200 * x[6:]]))
    np.testing.assert_allclose(finish(pool, quiet, x), model(x), atol=1e-5)
    np.testing.assert_allclose(loud.read(), model(x)[:6], atol=1e-5)
    assert loud.failed
    with pytest.raises(jpulse.StreamFailed, match=r"(?s)mask of -10000.*test_live.py.*Repair"), loud:
        loud.read(timeout=None)
