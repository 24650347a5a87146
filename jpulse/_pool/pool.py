"""Serves many live streams from NumPy: they join, pause and end by themselves."""

import contextlib
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jpulse._pool import atomic, moving
from jpulse._pool.handle import Handle, lanes_of, opened
from jpulse._pool.ledger import Arrival, Ledger
from jpulse._pool.ports import Ports
from jpulse._pool.programs import Programs
from jpulse._pool.snapshot import Snapshot
from jpulse._pool.staging import Size
from jpulse._pool.turns import Turns
from jpulse._pool.waiters import TURNER
from jpulse._stream.stream import Stream
from jpulse._types import SHARED

_BUFFER_BYTES = 64 * 2**20
_LEAST_WIDE_PULSES = 1024  # A wide batch may have this many in all, even if the largest plain one has fewer.


class Pool:
    """Lanes on the device, with a buffer on the host for each stream.

    Everything that a turn runs is compiled here. Handles may be used from any thread while one turns. A call
    that raises has changed nothing, even if Ctrl-C is the cause.

    Args:
        stream: from `pulsify` or `from_step`.
        *shared: the stream's arguments that are neither streamed nor `PerLane`, in order.
        lanes: the most streams open at once.
        seat_counts: the batch sizes to compile, for each device. A turn pads to the least that fits, or else
            overlaps several batches. By default 1, 4, 16, 64, 256, 512, 1024, ... up to `lanes`.
        pulse_counts: the widths of step to compile. With `(1, 64)`, a stream that has fallen behind takes up
            to 64 pulses in a turn.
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
        stream: Stream,
        *shared: Any,
        lanes: int,
        seat_counts: Sequence[int] | None = None,
        pulse_counts: Sequence[int] = (1,),
        max_pulses: int | None = None,
        devices: Sequence[Any] | None = None,
    ) -> None:
        if not isinstance(stream, Stream):
            raise TypeError(f"Pool takes a stream from pulsify or from_step, not a {type(stream).__name__}.")
        self._stream, self._ports = stream, (ports := Ports(stream))
        self._require_shared("Pool", shared)
        devices = list(jax.numpy.zeros(()).devices() if devices is None else devices)
        if not devices or any(device.process_index != jax.process_index() for device in devices):
            raise ValueError(
                "A pool runs on one or more of jax.local_devices(). Give each process its own pool."
            )
        self.lanes = _at_least_one("lanes", lanes)
        if lanes % len(devices):
            raise ValueError(f"{lanes} lanes do not divide among {len(devices)} devices.")
        self.seat_counts = _seat_counts(seat_counts, lanes // len(devices))
        self.pulse_counts = tuple(sorted({1, *(_at_least_one("a pulse count", n) for n in pulse_counts)}))
        if max_pulses is None:
            words = max(sum(record.words for record in ports.input_records), ports.output_record.words)
            max_pulses = max(_BUFFER_BYTES // (4 * words), 4)
        self.max_pulses = _at_least_one("max_pulses", max_pulses)
        self._ledger = Ledger(ports, lanes, len(devices), self.max_pulses)
        sizes = _sizes(self.seat_counts, self.pulse_counts)
        self._programs = Programs(stream, ports, shared, lanes, sizes, devices)
        self._turns = Turns(
            self._ledger, self._programs, sizes, np.arange(0, lanes + 1, lanes // len(devices))
        )

    def __repr__(self) -> str:
        streams = (
            f"{self.open_count} of {self.lanes} lanes open, {np.count_nonzero(self._ledger.ready())} ready"
        )
        return f"Pool({'broken, ' if self._ledger.fault else ''}{streams}, seat_counts={self.seat_counts})"

    @property
    def open_count(self) -> int:
        """How many streams are open."""
        self._close_dropped()
        return self._ledger.open_count

    def open(self, *per_lane: Any) -> Handle:
        """Begins a stream, with a value for each `PerLane` argument. Raises `PoolFull` if no lane is free."""
        ledger, arrival = self._ledger, Arrival(self._ports.lane_values(per_lane, "open"))
        self._close_dropped()
        return atomic.change(ledger.lock, lambda: opened(ledger, ledger.open(arrival), self._snapshot))

    def resume(
        self, snapshot: Snapshot, *, check_weights: bool = True, check_function: bool = True
    ) -> Handle:
        """Continues a stream from `Handle.snapshot` or `Snapshot.load`.

        Args:
            snapshot: of this pool's stream, under this pool's weights.
            check_weights: False to go on under other weights on purpose.
            check_function: False if the code has changed, but its state still means the same.

        Raises:
            ValueError: the snapshot is of another stream, or of other weights.
        """
        if not isinstance(snapshot, Snapshot):
            raise TypeError(
                f"resume takes a Snapshot, not a {type(snapshot).__name__}. For a file, use Snapshot.load."
            )
        ledger, stream = self._ledger, self._stream
        moving.require_same_function(snapshot, stream, self._ports, traced=check_function)
        with self._programs.settings():
            if check_weights:
                moving.require_same_weights(snapshot, stream, self._programs.weights)
            entry, state = moving.restored(snapshot, stream, self._ports)
        self._programs.prepare_put(state)
        state = {name: np.array(x) for name, x in state.items()}
        self._close_dropped()
        return atomic.change(ledger.lock, lambda: opened(ledger, ledger.load(entry, state), self._snapshot))

    def update(self, *shared: Any) -> None:
        """Gives all streams new shared arguments, of the same shapes, from the next turn on."""
        self._require_shared("update", shared)
        self._ledger.require_working()
        weights = self._programs.prepare(shared, self._programs.weights)
        return atomic.change(
            self._turns.lock, lambda: (None, [(setattr, self._programs, "weights", weights)])
        )

    def write(self, handles: Sequence[Handle], *pulses: Any) -> None:
        """Writes one pulse to each of many streams, for far less than a call of each handle's `write`.

        Args:
            handles: distinct open streams of this pool.
            *pulses: for each streamed argument, `[len(handles), *pulse.shape]` in its dtype.

        Raises:
            BufferFull: a stream has no room. None of them is then written to, as after any other error.
        """
        ledger, batches = self._ledger, self._ports.batches(pulses, len(handles))
        return atomic.change(
            ledger.lock, lambda: (None, ledger.write_pulses(lanes_of(handles, ledger), batches))
        )

    def read(self, handles: Sequence[Handle]) -> Any:
        """Takes the oldest unread pulse of each of many streams.

        Each output is a `Chunk` of NumPy arrays with a row for each handle, as from `Lanes.step`. No frame
        of a row is valid if its stream had nothing unread, or has `failed`.
        """
        ledger = self._ledger
        return atomic.change(ledger.lock, lambda: ledger.read_pulses(lanes_of(handles, ledger)))

    def turn(self, timeout: float | None = 0) -> int:
        """Advances every ready stream, readable on return, and says how many there were.

        A stream is ready when a full pulse is buffered, or when it has ended and not yet drained. It advances
        by one pulse, or by more if it has a backlog and the pool has `pulse_counts` for that.

        Args:
            timeout: seconds to wait for another thread to make a stream ready. None waits without limit.

        Raises:
            PoolBroken: an error on the device has taken the streams' states with it.
        """
        if timeout != 0:
            self._ledger.waiters.change(TURNER, self._is_idle, lambda: (None, ()), timeout)
        self._close_dropped()
        with self._turns.lock:
            return self._turns.turn()

    @contextlib.contextmanager
    def serving(self) -> Iterator["Pool"]:
        """Turns the pool on a thread of its own, which sleeps while no stream is ready.

        If a turn raises, whoever waits on a handle gets `PoolBroken`, and so does the end of the block.
        """
        ledger, stop = self._ledger, threading.Event()

        def serve() -> None:
            try:
                with self._programs.settings():
                    while not stop.is_set():
                        if not self.turn():
                            sleeps = lambda: self._is_idle() and not stop.is_set()
                            ledger.waiters.change(TURNER, sleeps, lambda: (None, ()), None)
            except BaseException as error:
                fault = ledger.fault or error
                atomic.change(ledger.lock, lambda: ledger.break_down(fault))

        ledger.require_working()
        thread = threading.Thread(target=serve, name="jpulse pool", daemon=True)
        try:
            thread.start()
            yield self
        finally:
            with ledger.lock:
                stop.set()
                ledger.waiters.wake([TURNER])
            if thread.is_alive():
                thread.join()
        ledger.require_working()

    def _is_idle(self) -> bool:
        return not (self._ledger.fault or self._ledger.ready().any())

    def _require_shared(self, caller: str, shared: Sequence[Any]) -> None:
        if len(shared) != (count := len(self._stream.signature.positions(SHARED))):
            raise TypeError(
                f"{caller} takes the stream's {count} shared arguments, not {len(shared)}. "
                "Streamed ones go to `write`, and PerLane ones to `open`."
            )

    def _close_dropped(self) -> None:
        while self._ledger.dropped:
            atomic.change(self._ledger.lock, self._ledger.close_dropped)

    def _snapshot(self, handle: Handle) -> Snapshot:
        self._programs.prepare_take()
        with self._turns.lock:
            self._turns.settle()
            with self._ledger.lock:
                lane = handle.lane
                entry, due = self._ledger.dump(lane), self._ledger.due()
            self._turns.tell(*due)
            state, weights = self._programs.take(lane), self._programs.weights
        with self._programs.settings():
            return moving.snapshot_of(entry, state, self._stream, self._ports, weights)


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


def _sizes(seat_counts: Sequence[int], pulse_counts: Sequence[int]) -> list[Size]:
    """A wide batch has about as many pulses as the largest plain one, so that live streams wait no longer."""
    most = max(seat_counts[-1], _LEAST_WIDE_PULSES)
    fitting = lambda width: (
        [seats for seats in seat_counts if seats * width <= most] or [max(most // width, 1)]
    )
    return [Size(seats, width) for width in pulse_counts for seats in fitting(width)]
