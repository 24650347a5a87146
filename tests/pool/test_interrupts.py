"""Real signals at random moments. A call that raises has done nothing, so a caller simply makes it again."""

import contextlib
import signal as signals

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pool.streams import PULSE, finish, pulsified, signal, whole_network

import jpulse

OFFSET = np.array([1, 2, 3], "f")


class Interrupter:
    """Raises `KeyboardInterrupt` from a signal's handler, as Ctrl-C does, but only inside jpulse's calls."""

    def __init__(self, seed):
        self.rng, self.count, self.spans = np.random.default_rng(seed), 0, {}

    def handler(self, number, frame):
        while frame and frame.f_code is not self.once.__code__:
            caller, frame = frame, frame.f_back
            if frame and frame.f_code is self.once.__code__ and "jpulse" in caller.f_code.co_filename:
                raise KeyboardInterrupt

    def once(self, call, argument, seconds):
        signals.setitimer(signals.ITIMER_REAL, seconds)
        return call() if argument is None else call(argument)

    def __call__(self, call, argument=None):
        """Calls until it is not interrupted. The moments spread out over however long the call takes."""
        while True:
            span = self.spans.get(call.__qualname__, 1e-4)
            try:
                result = self.once(call, argument, 1e-6 + self.rng.uniform(0, span))
                self.spans[call.__qualname__] = span / 1.1
                return result
            except KeyboardInterrupt:
                self.spans[call.__qualname__], self.count = span * 1.1, self.count + 1
            finally:
                signals.setitimer(signals.ITIMER_REAL, 0)


@contextlib.contextmanager
def interrupted(seed):
    attempt = Interrupter(seed)
    before = signals.signal(signals.SIGALRM, attempt.handler)
    try:
        yield attempt
        assert signals.getsignal(signals.SIGALRM) == attempt.handler
    finally:
        signals.signal(signals.SIGALRM, before)


@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)  # Raised in JAX's own finalizers.
@pytest.mark.parametrize("pulse_counts", [(1,), (1, 4)])
def test_every_call_happens_wholly_or_not_at_all(pulse_counts):
    pool = jpulse.Pool(pulsified(), 2.0, lanes=4, seat_counts=(2,), pulse_counts=pulse_counts)
    finish(pool, pool.resume((warm := pool.open(OFFSET)).snapshot()), signal(9))
    warm.close()
    rng = np.random.default_rng(0)
    with interrupted(1) as attempt:
        for call in range(40):
            xs = [signal(rng.integers(1, 40), 3 * call + i) * (1 if i else np.nan) for i in range(3)]
            handles, rests, parts = [attempt(pool.open, OFFSET + i) for i in range(3)], list(xs), [[], [], []]
            while not all(handle.done for handle in handles):
                i = rng.integers(3)
                piece, rests[i] = np.split(rests[i], [rng.integers(3 * PULSE)])
                attempt(handles[i].write, piece) if len(rests[i]) + len(piece) else attempt(handles[i].end)
                attempt(pool.turn)
                parts[i].append(attempt(handles[i].read))
                if rng.random() < 0.1:
                    old, handles[i] = handles[i], attempt(pool.resume, attempt(handles[i].snapshot))
                    attempt(old.close)
            for i in (1, 2):
                np.testing.assert_allclose(
                    np.concatenate(parts[i]), whole_network(2.0, xs[i], OFFSET + i), atol=1e-4
                )
            for handle in handles:
                attempt(handle.close)
            assert pool.open_count == 0
    assert attempt.count > 1000


def test_an_error_on_the_device_is_said_plainly_and_loses_no_output():
    def check(x):
        if (x < 0).any():
            raise OSError("the card fell out")
        return x

    step = lambda total, x: (total + 1, jax.pure_callback(check, x, x, vmap_method="broadcast_all"))
    pool = jpulse.Pool(jpulse.from_step(lambda: jnp.zeros(()), step, jpulse.Pulse(2)), lanes=2)
    with pool.open() as handle:
        handle.write([1.0, 2.0, -3.0, 4.0])
        assert pool.turn() == 1
        for call in (pool.turn, pool.turn, pool.open, lambda: handle.write([1.0]), handle.snapshot):
            with pytest.raises(jpulse.PoolBroken, match="can still be read"):
                call()
        assert handle.read().tolist() == [1, 2]
        with pytest.raises(jpulse.PoolBroken):
            handle.read(timeout=None)


def test_an_error_before_a_launch_leaves_the_pool_usable(monkeypatch):
    def out_of_memory(size):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    pool, x = jpulse.Pool(pulsified(), 2.0, lanes=1), signal(21)
    handle = pool.open(OFFSET)
    handle.write(x)
    pool.turn()
    with monkeypatch.context() as patch, pytest.raises(jax.errors.JaxRuntimeError):
        patch.setattr(pool._programs, "turn", out_of_memory)
        pool.turn()
    np.testing.assert_allclose(finish(pool, handle), whole_network(2.0, x, OFFSET), atol=1e-4)
