import concurrent.futures
import threading

import numpy as np
import pytest
from pool.streams import echo, finish, signal, whole_echo

import jpulse

OFFSET = np.zeros(3, "f")


@pytest.fixture(scope="module")
def pool():
    return jpulse.Pool(echo(), 2.0, lanes=4, seat_counts=(3,), max_pulses=4)


def test_clients_come_and_go_while_one_thread_turns(pool):
    stop = threading.Event()

    def serve():
        while not stop.is_set():
            pool.turn(timeout=0.01)

    def client(seed):
        rng, parts = np.random.default_rng(seed), []
        x = signal(rng.integers(60), seed) * (1 if seed % 4 else np.nan)
        with pool.open(OFFSET + seed) as handle:
            for start in range(0, len(x), 3):
                handle.write(x[start : start + 3], timeout=60)
                parts.append(handle.read())
            if not seed % 4:
                return  # Hangs up, perhaps with a pulse in flight.
            handle.end()
            while not handle.done and not stop.wait(1e-4):
                parts.append(handle.read())
            parts.append(handle.read())
        np.testing.assert_allclose(np.concatenate(parts), whole_echo(2.0, x, seed), atol=1e-4)

    with concurrent.futures.ThreadPoolExecutor(5) as threads:
        server = threads.submit(serve)
        try:
            list(threads.map(client, range(60), timeout=120))
        finally:
            stop.set()
        server.result()
    assert pool.open_count == 0


def test_a_lane_changes_hands_while_the_device_works(pool, monkeypatch):
    old, launch, heirs = pool.open(OFFSET), pool._programs.turn, []
    old.write(signal(11) * np.nan)
    old.end()
    assert pool.turn() == 1

    def change_hands(*args):
        lane = old.lane
        old.close()
        heirs.append(pool.open(OFFSET))
        heirs[0].write(signal(7))
        heirs[0].end()
        assert heirs[0].lane == lane
        return launch(*args)

    with monkeypatch.context() as patch:
        patch.setattr(pool._programs, "turn", change_hands)
        assert pool.turn() == 1
    np.testing.assert_allclose(finish(pool, heirs[0]), whole_echo(2.0, signal(7), 0), atol=1e-5)


def test_closing_wakes_a_waiting_writer(pool):
    handle = pool.open(OFFSET)
    handle.write(signal(16))
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(handle.write, signal(4), timeout=60)
        assert not concurrent.futures.wait([waiting], 0.05).done
        handle.close()
        with pytest.raises(ValueError, match="closed"):
            waiting.result(30)
