"""Whatever streams do, in whatever order, each gets its whole-signal result."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from pool.streams import FRAME, PULSE, echo, finish, pulsified, signal, whole_echo, whole_network

import jpulse

GAIN = 2.0


@dataclasses.dataclass
class Client:
    pool: jpulse.Pool
    handle: jpulse.Handle
    offset: np.ndarray
    written: np.ndarray
    received: list = dataclasses.field(default_factory=list)
    ended: bool = False
    turns: int = 0


class Pools(RuleBasedStateMachine):
    anyone = precondition(lambda self: self.clients)
    index = st.integers(0, 6)

    def __init__(self, pools, whole):
        super().__init__()
        self.pools, self.whole, self.clients, self.seed = pools, whole, [], 0

    def client(self, index):
        return self.clients[index % len(self.clients)]

    def is_full(self, pool):
        return sum(client.pool is pool for client in self.clients) == pool.lanes

    @rule(which=st.integers(0, 1), poisoned=st.booleans())
    def open(self, which, poisoned):
        pool, self.seed = self.pools[which], self.seed + 1
        offset = signal(1, self.seed)[0]
        if self.is_full(pool):
            with pytest.raises(jpulse.PoolFull):
                pool.open(offset)
            return
        self.clients.append(Client(pool, pool.open(offset), offset, signal(0)))
        if poisoned:  # A stream of NaN, whose own result is not promised.
            self.feed(self.clients[-1], signal(2 * PULSE + 1) * np.nan)

    def feed(self, client, piece):
        client.handle.write(piece)
        client.written = np.concatenate([client.written, piece])

    @anyone
    @rule(index=index, frames=st.integers(0, 5 * PULSE))
    def write(self, index, frames):
        client, self.seed = self.client(index), self.seed + 1
        if client.ended and frames:
            with pytest.raises(ValueError, match="ended"):
                client.handle.write(signal(frames))
        else:
            self.feed(client, signal(frames, self.seed))

    @rule(which=st.integers(0, 1), skipped=index)
    def write_together(self, which, skipped):
        pool, self.seed = self.pools[which], self.seed + 1
        chosen = [x for i, x in enumerate(self.clients) if x.pool is pool and not x.ended and i != skipped]
        pulses = signal(len(chosen) * PULSE, self.seed).reshape(len(chosen), PULSE, *FRAME)
        pool.write([client.handle for client in chosen], pulses)
        for client, piece in zip(chosen, pulses):
            client.written = np.concatenate([client.written, piece])

    @rule(which=st.integers(0, 1))
    def read_together(self, which):
        here = [client for client in self.clients if client.pool is self.pools[which]]
        for client, data, valid in zip(here, *self.pools[which].read([client.handle for client in here])):
            client.received.append(data[valid])

    @anyone
    @rule(index=index)
    def end(self, index):
        client = self.client(index)
        if not len(client.written):
            self.feed(client, signal(1))
        client.handle.end()
        client.ended = True

    @rule(which=st.integers(0, 1), times=st.integers(1, 3))
    def turn(self, which, times):
        pool = self.pools[which]
        for _ in range(times):
            here = [client for client in self.clients if client.pool is pool]
            buffered = [client for client in here if len(client.written) // PULSE > client.turns]
            draining = [client for client in here if client.ended]
            assert len(buffered) <= pool.turn() <= len({id(client) for client in buffered + draining})
            for client in buffered:
                client.turns += 1

    @anyone
    @rule(index=index)
    def read(self, index):
        client = self.client(index)
        client.received.append(client.handle.read())
        if client.handle.done:
            assert client.ended
            self.check(client)

    @anyone
    @rule(index=index, which=st.integers(0, 1))
    def move(self, index, which):
        client, pool = self.client(index), self.pools[which]
        snapshot = client.handle.snapshot()
        if self.is_full(pool):
            with pytest.raises(jpulse.PoolFull):
                pool.resume(snapshot)
            return
        old, client.pool, client.handle = client.handle, pool, pool.resume(snapshot)
        old.close()

    @anyone
    @rule(index=index)
    def close(self, index):
        self.clients.pop(index % len(self.clients)).handle.close()

    def check(self, client):
        if np.isfinite(client.written).all():
            got, want = np.concatenate(client.received), self.whole(GAIN, client.written, client.offset)
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, atol=1e-4)

    def teardown(self):
        try:
            for client in self.clients:
                if len(client.written):
                    client.received.append(finish(client.pool, client.handle))
                    self.check(client)
        finally:
            for client in self.clients:
                client.handle.close()


@pytest.mark.parametrize("make, whole", [(echo, whole_echo), (pulsified, whole_network)])
def test_any_history(make, whole):
    stream = make()
    pools = [
        jpulse.Pool(stream, GAIN, lanes=3, seat_counts=(1, 2)),
        jpulse.Pool(stream, GAIN, lanes=4, seat_counts=(1,), devices=jax.devices("cpu")[2:]),
    ]
    run_state_machine_as_test(
        lambda: Pools(pools, whole), settings=settings(max_examples=40, stateful_step_count=60)
    )
