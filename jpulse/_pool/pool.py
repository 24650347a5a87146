"""Serves many live streams from NumPy: they join, pause and end by themselves."""

import itertools
import operator
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jpulse._pool.handle import Handle, Snapshot, lanes_of
from jpulse._pool.ledger import Batch, Ledger
from jpulse._pool.ports import Ports
from jpulse._pool.programs import Programs
from jpulse._types import SHARED

_BUFFER_BYTES = 64 * 2**20


class Pool:
    """Lanes on the device, with a buffer on the host for each stream.

    Everything that a turn runs is compiled here. Handles may be used from any thread while one turns.

    Args:
        stream: from `pulsify` or `from_step`.
        *shared: the stream's arguments that are neither streamed nor `PerLane`, in order.
        lanes: the most streams open at once.
        seat_counts: the batch sizes to compile, for each device. A turn pads to the least that fits, or else
            overlaps several batches. By default 1, 4, 16, 64, 256, 512, 1024, ... up to `lanes`.
        max_pulses: the most pulses that a stream buffers in each direction. By default 64 MiB's worth. Past
            it, `write` raises `BufferFull` or waits, and a stream whose output is unread sits turns out.
        devices: this process's devices to spread the lanes over. By default, the default device.

    >>> import jpulse
    >>> op = jpulse.Delay(1)
    >>> pool = Pool(jpulse.from_step(lambda: op.init(np.zeros(2, "f")), op.step, jpulse.Pulse(2)), lanes=1)
    >>> with pool.open() as handle:
    ...     handle.write([1.0, 2.0, 3.0])
    ...     print(pool.turn(), handle.read(), pool.turn())
    1 [0. 1.] 0
    """

    def __init__(
        self,
        stream: Any,
        *shared: Any,
        lanes: int,
        seat_counts: Sequence[int] | None = None,
        max_pulses: int | None = None,
        devices: Sequence[Any] | None = None,
    ) -> None:
        if not hasattr(stream, "arguments"):
            raise TypeError(f"Pool takes a stream from pulsify or from_step, not a {type(stream).__name__}.")
        self._ports = ports = Ports(stream)
        if len(shared) != ports.roles.count(SHARED):
            raise TypeError(
                f"Pool takes the stream's {ports.roles.count(SHARED)} shared arguments, not {len(shared)}. "
                "Streamed ones go to `write`, and PerLane ones to `open`."
            )
        devices = list(jax.numpy.zeros(()).devices() if devices is None else devices)
        if not devices or any(device.process_index != jax.process_index() for device in devices):
            raise ValueError(
                "A pool runs on one or more of jax.local_devices(). Give each process its own pool."
            )
        self.lanes = _at_least_one("lanes", lanes)
        if lanes % len(devices):
            raise ValueError(f"{lanes} lanes do not divide among {len(devices)} devices.")
        self._first_lanes = np.arange(0, lanes + 1, lanes // len(devices))
        self.seat_counts = _seat_counts(seat_counts, lanes // len(devices))
        if max_pulses is None:
            words = max(sum(record.words for record in ports.input_records), ports.output_record.words)
            max_pulses = max(_BUFFER_BYTES // (4 * words), 4)
        self.max_pulses = _at_least_one("max_pulses", max_pulses)
        self._ledger = Ledger(ports, lanes, len(devices), self.max_pulses)
        self._programs = Programs(stream, ports, shared, lanes, self.seat_counts, devices)
        self._device_lock = threading.Lock()  # Taken before the ledger's.
        self._in_flight: list[tuple[Batch, jax.Array]] = []

    def __repr__(self) -> str:
        ready = np.count_nonzero(self._ledger.ready())
        streams = f"{self.open_count} of {self.lanes} lanes open, {ready} ready"
        return f"Pool({streams}, seat_counts={self.seat_counts})"

    @property
    def open_count(self) -> int:
        """How many streams are open."""
        return self._ledger.open_count

    def open(self, *per_lane: Any) -> Handle:
        """Begins a stream, with a value for each `PerLane` argument. Raises `PoolFull` if no lane is free."""
        values = self._ports.lane_values(per_lane)
        with self._ledger.lock:
            lane = self._ledger.open()
            self._ledger.arrivals[lane] = values
        return Handle(self._ledger, lane, self._snapshot)

    def resume(self, snapshot: Snapshot) -> Handle:
        """Continues a stream from `Handle.snapshot`. Its pool must have had the same weights."""
        if snapshot.ports != str(self._ports):
            raise ValueError(
                "This snapshot is not of this pool's stream.\n"
                f"  expected: {self._ports}\n  given:    {snapshot.ports}"
            )
        self._programs.prepare_put(snapshot.state)
        with self._device_lock:
            with self._ledger.lock:
                lane = self._ledger.open()
                self._ledger.load(lane, snapshot.buffers)
            self._programs.put(lane, snapshot.state)
        return Handle(self._ledger, lane, self._snapshot)

    def write(self, handles: Sequence[Handle], *pulses: Any) -> None:
        """Writes one pulse to each of many streams, for far less than a call of each handle's `write`.

        Args:
            handles: distinct open streams of this pool.
            *pulses: for each streamed argument, `[len(handles), *pulse.shape]` in its dtype.

        Raises:
            BufferFull: a stream has no room. None of them is then written to, as after any other error.
        """
        batches = self._ports.batches(pulses, len(handles))
        with self._ledger.lock:
            self._ledger.write_pulses(lanes_of(handles, self._ledger), batches)

    def read(self, handles: Sequence[Handle]) -> Any:
        """Takes the oldest unread pulse of each of many streams.

        Each output is a `Chunk` of NumPy arrays with a row for each handle, as from `Lanes.step`. No frame
        of a row is valid if its stream had nothing unread.
        """
        with self._ledger.lock:
            return self._ledger.read_pulses(lanes_of(handles, self._ledger))

    def turn(self, timeout: float | None = 0) -> int:
        """Advances every ready stream by one pulse, readable on return, and says how many there were.

        A stream is ready when a full pulse is buffered, or when it has ended and not yet drained.

        Args:
            timeout: seconds to wait for another thread to make a stream ready. None waits without limit.
        """
        ledger = self._ledger
        if timeout != 0:
            with ledger.lock:
                ledger.changed.wait_for(lambda: ledger.ready().any(), timeout)
        with self._device_lock:
            self._settle()
            stepped, waiting = 0, np.ones(self.lanes, bool)
            while waiting.any():
                self._settle(leave=1)  # The device works on one batch while the host packs the next.
                stepped += self._launch(waiting)
            self._settle()
            return stepped

    def _launch(self, waiting: np.ndarray) -> int:
        """Starts one batch of the lanes that are `waiting` and ready, and strikes them off."""
        ledger = self._ledger
        with ledger.lock:
            waiting &= ledger.ready()
            lanes = waiting.nonzero()[0]
            if not len(lanes):
                return 0
            bounds = lanes.searchsorted(self._first_lanes).tolist()
            blocks = [lanes[start:stop][: self.seat_counts[-1]] for start, stop in itertools.pairwise(bounds)]
            most = max(map(len, blocks))
            seats = next(count for count in self.seat_counts if count >= most)
            batch, arrivals = ledger.seat(blocks, self._programs.sections(seats)), dict(ledger.arrivals)
        self._admit(arrivals)
        self._in_flight.append((batch, self._programs.turn(seats)))
        waiting[batch.lanes] = False
        return len(batch.lanes)

    def _settle(self, leave: int = 0) -> None:
        """Waits for batches in flight. If an interrupt cuts the wait short, the next turn takes it up."""
        while len(self._in_flight) > leave:
            records = np.asarray(self._in_flight[0][1])
            with self._ledger.lock:
                self._ledger.settle(self._in_flight.pop(0)[0], records)

    def _admit(self, arrivals: dict[int, list[np.ndarray]]) -> None:
        if not arrivals:
            return
        self._programs.admit(arrivals)
        with self._ledger.lock:
            for lane, values in arrivals.items():
                if self._ledger.arrivals.get(lane) is values:  # Else it has changed hands again.
                    del self._ledger.arrivals[lane]

    def _snapshot(self, handle: Handle) -> Snapshot:
        self._programs.prepare_take()
        with self._device_lock:
            self._settle()
            with self._ledger.lock:
                lane = handle.lane
                buffers, arrivals = self._ledger.dump(lane), dict(self._ledger.arrivals)
            self._admit(arrivals)
            return Snapshot(str(self._ports), self._programs.take(lane), buffers)


def _at_least_one(name: str, value: int) -> int:
    if operator.index(value) < 1:
        raise ValueError(f"Pool: {name} must be at least 1, not {value}.")
    return operator.index(value)


def _seat_counts(counts: Sequence[int] | None, lanes: int) -> tuple[int, ...]:
    """The default's rungs do not depend on `lanes`, so neither does the cost of a turn."""
    if counts is None:
        counts = [1, 4, 16, 64, *(256 << i for i in range(lanes.bit_length()))]
    _at_least_one("the number of seat_counts", len(counts))
    return tuple(sorted({min(_at_least_one("a seat count", count), lanes) for count in counts}))
