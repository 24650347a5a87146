"""Seats the ready streams in batches, starts them on the device, and takes in their results."""

import itertools
import threading
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jpulse._pool import atomic
from jpulse._pool.ledger import Arrival, Batch, Ledger, Update
from jpulse._pool.programs import Programs
from jpulse._pool.staging import Size


class Turns:
    """If a turn is cut short, each batch has not begun or is in flight, and the next turn takes it up.

    Attributes:
        lock: held by whoever uses the device, and taken before the ledger's.
    """

    def __init__(
        self, ledger: Ledger, programs: Programs, sizes: Sequence[Size], first_lanes: np.ndarray
    ) -> None:
        self.lock = threading.Lock()
        self._ledger, self._programs, self._first_lanes = ledger, programs, first_lanes
        self._seat_counts = {
            width: [size.seats for size in group]
            for width, group in itertools.groupby(sizes, lambda x: x.width)
        }
        self._in_flight: list[tuple[Batch, jax.Array]] = []
        self._next_wide = 0  # The lane from which backlogs are served, so that they take turns.

    def turn(self) -> int:
        """Advances every ready stream, and says how many there were."""
        self.settle()
        stepped, waiting = 0, np.ones(self._first_lanes[-1], bool)
        behind, width = self._backlogged() if len(self._seat_counts) > 1 else (None, 1)
        if behind is not None:
            waiting &= ~behind
        while waiting.any():
            self.settle(leave=1)  # The device works on one batch while the host packs the next.
            stepped += self._launch(waiting, 1)
        if behind is not None:
            self.settle(leave=1)
            stepped += self._launch(behind, width)
        self.settle()
        return stepped

    def settle(self, leave: int = 0) -> None:
        """Waits for batches in flight."""
        self._ledger.require_working()
        while len(self._in_flight) > leave:
            batch, result = self._in_flight[0]
            try:
                records = np.asarray(result)
            except jax.errors.JaxRuntimeError as error:
                self._break_down(error)
            self._take_in(batch, records)

    def tell(self, arrivals: dict[int, Arrival], updates: dict[int, Update]) -> None:
        """Brings the device up to date with `Ledger.due`. Doing so twice is harmless."""
        if not arrivals and not updates:
            return
        values = {lane: change.values for lane, change in (arrivals | updates).items()}

        def admit() -> None:
            self._programs.admit(values, {lane for lane, x in arrivals.items() if x.state is None})
            for lane, arrival in arrivals.items():
                if arrival.state is not None:
                    self._programs.put(lane, arrival.state)

        self._donating(admit)
        atomic.change(self._ledger.lock, lambda: self._ledger.told(arrivals, updates))

    def _take_in(self, batch: Batch, records: np.ndarray) -> None:
        ledger = self._ledger
        atomic.change(ledger.lock, lambda: (None, [*ledger.settle(batch, records), (self._in_flight.pop, 0)]))

    def _backlogged(self) -> tuple[np.ndarray | None, int]:
        """The lanes of this turn's one wide batch, and its width. Live streams wait for no more than that."""
        with self._ledger.lock:
            lanes = self._ledger.ready().nonzero()[0]
            backlog = self._ledger.backlog(lanes)
        # A wide step costs the same however few of its pulses count.
        is_worth = lambda width: backlog >= max(width // 4, 2)
        widths = [width for width in self._seat_counts if width > 1 and is_worth(width).any()]
        if not widths:
            return None, 1
        width = next((width for width in widths if width >= backlog.max()), widths[-1])
        lanes, behind = lanes[is_worth(width)], np.zeros(self._first_lanes[-1], bool)
        lanes = np.roll(lanes, -lanes.searchsorted(self._next_wide))
        for start, stop in itertools.pairwise(self._first_lanes):
            behind[lanes[(lanes >= start) & (lanes < stop)][: self._seat_counts[width][-1]]] = True
        self._next_wide = next((lane for lane in lanes.tolist() if not behind[lane]), 0)
        return behind, width

    def _launch(self, waiting: np.ndarray, width: int) -> int:
        """Starts one batch of the lanes that are `waiting` and ready, and strikes them off."""
        ledger, counts = self._ledger, self._seat_counts[width]
        with ledger.lock:
            waiting &= ledger.ready()
            lanes = waiting.nonzero()[0]
            if not len(lanes):
                return 0
            bounds = lanes.searchsorted(self._first_lanes).tolist()
            blocks = [lanes[start:stop][: counts[-1]] for start, stop in itertools.pairwise(bounds)]
            most = max(map(len, blocks))
            size = Size(next(count for count in counts if count >= most), width)
            batch, due = ledger.seat(blocks, self._programs.sections(size)), ledger.due()
        self.tell(*due)
        self._donating(lambda: self._in_flight.append((batch, self._programs.turn(size))))
        waiting[batch.lanes] = False
        return len(batch.lanes)

    def _donating(self, call: Callable[[], None]) -> None:
        """The state exists only in the call's result for a moment, which no interrupt may fall into."""
        try:
            atomic.uninterrupted(call)
        except BaseException as error:
            if self._programs.is_lost:
                self._break_down(error)
            raise

    def _break_down(self, error: BaseException) -> None:
        atomic.change(self._ledger.lock, lambda: self._ledger.break_down(error))
        self._ledger.require_working()
