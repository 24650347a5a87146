"""The host's side of a pool: who holds each lane, what is buffered, and who is ready."""

import collections
import threading
from collections.abc import Sequence
from operator import setitem
from typing import Any, NamedTuple

import numpy as np

from jpulse._pool.atomic import Step
from jpulse._pool.errors import BufferFull, PoolBroken, PoolFull
from jpulse._pool.ports import DRAINED, LIVE, Ports
from jpulse._pool.queues import ZERO_PAGE, Queues
from jpulse._pool.waiters import TURNER, Waiters

_ENDLESS = 2**62


class Buffers:
    """Pickles of format 1 name this class, and fill it with what `format1.py` reads."""


class Arrival(NamedTuple):
    """A stream whose lane still holds the last one's state. A `state` of None is a fresh one."""

    values: np.ndarray
    state: Any = None


class Update(NamedTuple):
    """The record of `PerLane` values that holds from a step on."""

    step: int
    values: np.ndarray


class Entry(NamedTuple):
    """A copy of all that the host knows of one stream.

    Attributes:
        steps: the pulses that it has advanced by.
        length: of the first input, once it has ended.
        status: as in an output record.
        inputs: the buffered frames of each.
        unread: output records.
        updates: the `PerLane` values now, and those to come.
    """

    steps: int
    length: int | None
    status: int
    inputs: Sequence[np.ndarray]
    unread: np.ndarray
    updates: Sequence[Update]


class Batch(NamedTuple):
    """The occupied seats of one launch, and what each was given."""

    rows: np.ndarray | slice
    lanes: np.ndarray
    tenancies: np.ndarray
    pulses: np.ndarray
    pages: list[np.ndarray]


class Ledger:
    """Tables with an entry for each lane, so that a turn has no loop over its seats.

    Callers hold `lock`, and never while the device works. A method that would change something returns the
    steps that do, for `atomic.change`.

    Attributes:
        arrivals: by lane, until the device has them.
        updates: by lane, the values that the device does not have yet, in order.
        dropped: lanes whose handles were collected. A finalizer may run at any time, so it only adds to this.
        steps: the pulses that each lane has advanced by.
        status: `LIVE`, `DRAINED`, or above that, how the stream has failed.
        fault: what has broken the pool, if anything.
    """

    def __init__(self, ports: Ports, lanes: int, devices: int, max_pulses: int) -> None:
        self.ports, self.max_pulses = ports, max_pulses
        self.lock = threading.Lock()
        self.waiters = Waiters(self.lock)
        self.inputs = [Queues(lanes, record) for record in ports.input_records]
        self.output = Queues(lanes, ports.output_record)
        self.arrivals: dict[int, Arrival] = {}
        self.updates: dict[int, tuple[Update, ...]] = {}
        self.dropped: collections.deque[int] = collections.deque()
        self.steps, self.status = np.zeros(lanes, np.int64), np.zeros(lanes, np.int16)
        self.ended = np.zeros(lanes, bool)
        self.fault: BaseException | None = None
        self._values: list[Any] = [None] * lanes
        self._length = np.full(lanes, _ENDLESS)  # Of the first input.
        self._tenancy = np.zeros(lanes, np.int64)  # Counts closes, so that a late result can be told apart.
        self._vacant = [block[::-1].tolist() for block in np.arange(lanes).reshape(devices, -1)]
        self._lanes_each = lanes // devices
        self._pulses = [pulse.frames for pulse in ports.pulses]

    @property
    def open_count(self) -> int:
        """How many lanes hold a stream."""
        return len(self.ended) - sum(map(len, self._vacant))

    def require_working(self) -> None:
        if self.fault is not None:
            cause = f"{type(self.fault).__name__}: {str(self.fault).strip().partition('\n')[0]}"
            raise PoolBroken(
                f"This pool is broken, and its streams cannot go on ({cause}). The output that they had "
                "given can still be read. Make a new pool."
            ) from self.fault

    def require_writable(self, lane: int) -> None:
        """Raises if a stream takes no more input."""
        self.require_working()
        if self.ended.item(lane):
            raise ValueError("This stream has ended: nothing can be written after end().")

    def break_down(self, fault: BaseException | None) -> tuple[None, list[Step]]:
        self.waiters.wake(list(self.waiters.by_lane))
        return None, [(setattr, self, "fault", fault)]

    def open(self, arrival: Arrival) -> tuple[int, list[Step]]:
        """Takes a lane on the device that has most to spare."""
        self.require_working()
        vacant = max(self._vacant, key=len)
        if not vacant:
            raise PoolFull(
                f"The pool is full: all {len(self.ended)} lanes hold open streams. Close one first."
            )
        lane = vacant[-1]
        return lane, [
            (vacant.pop,),
            (setitem, self.arrivals, lane, arrival),
            (setitem, self._values, lane, arrival.values),
        ]

    def close(self, lane: int) -> list[Step]:
        """Forgets a lane's stream."""
        self.waiters.wake([lane])
        steps = [step for x in (*self.inputs, self.output) for step in x.clear(lane, x.pages(lane))]
        return [
            *steps,
            *self._progressed(lane, 0, None, LIVE),
            (self.arrivals.pop, lane, None),
            (self.updates.pop, lane, None),
            (setitem, self._tenancy, lane, self._tenancy.item(lane) + 1),
            (self._vacant[lane // self._lanes_each].append, lane),
        ]

    def close_dropped(self) -> tuple[None, list[Step]]:
        """Closes one of the lanes in `dropped`, if any is left."""
        return None, [*self.close(self.dropped[0]), (self.dropped.popleft,)] if self.dropped else []

    def written(self, lane: int, index: int = 0) -> int:
        """The frames written to an input."""
        return min(self.inputs[index].frames.item(lane), self._length.item(lane))

    def room(self, lane: int, index: int) -> int:
        """How many more frames an input can buffer."""
        queues, pulse = self.inputs[index], self._pulses[index]
        return (self.max_pulses - queues.count.item(lane)) * pulse - queues.frames.item(lane) % pulse

    def write(self, lane: int, pieces: Sequence[np.ndarray | None]) -> list[Step]:
        """Buffers a piece of each input."""
        steps: list[Step] = []
        for queues, piece in zip(self.inputs, pieces):
            if piece is not None:
                steps += queues.append(lane, piece)
        if self.waiters.by_lane and len(steps) > 1:  # Else no pulse was completed.
            self.waiters.wake([TURNER])
        return steps

    def write_pulses(self, lanes: np.ndarray, batches: Sequence[np.ndarray]) -> list[Step]:
        """Buffers a pulse of each input for each lane that has not failed."""
        self.require_working()
        if (ended := self.ended[lanes]).any():
            raise ValueError(f"Stream {ended.argmax()} has ended: nothing can be written after end().")
        for index, queues in enumerate(self.inputs):
            for row in np.flatnonzero(queues.count[lanes] >= self.max_pulses - 1).tolist():
                if self.room(lanes.item(row), index) < self._pulses[index] and not self.status[lanes[row]]:
                    raise BufferFull(
                        f"The buffer of stream {row} has no room for a pulse within its limit of "
                        f"{self.max_pulses}. Turn and read first."
                    )
        if not (live := self.status[lanes] == LIVE).all():
            lanes, batches = lanes[live], [batch[live] for batch in batches]
        self.waiters.wake([TURNER])
        return [
            step for queues, batch in zip(self.inputs, batches) for step in queues.append_pulses(lanes, batch)
        ]

    def update(self, lane: int, values: np.ndarray) -> list[Step]:
        """Gives new `PerLane` values to the first pulse that is not yet complete, and to those after it."""
        step = min(queues.frames.item(lane) // pulse for queues, pulse in zip(self.inputs, self._pulses))
        earlier = [update for update in self.updates.get(lane, ()) if update.step < step]
        return [(setitem, self.updates, lane, (*earlier, Update(step, values)))]

    def end(self, lane: int) -> list[Step]:
        """Pads each input to a whole pulse, and lets the stream drain."""
        self.require_working()
        written = [queues.frames.item(lane) for queues in self.inputs]
        totals = self.ports.final_lengths(written)
        steps = [(setitem, self.ended, lane, True), (setitem, self._length, lane, totals[0])]
        for queues, pulse, had, total in zip(self.inputs, self._pulses, written, totals):
            steps += queues.append_zeros(lane, total - had + -total % pulse)
        self.waiters.wake([TURNER])
        return steps

    def read(self, lane: int) -> tuple[Any, list[Step]]:
        """Takes a lane's unread output."""
        pages = self.output.pages(lane)
        if len(pages) >= self.max_pulses:
            self.waiters.wake([TURNER])
        return self.ports.results(self.output.fields, pages), self.output.clear(lane, pages)

    def read_pulses(self, lanes: np.ndarray) -> tuple[Any, list[Step]]:
        """Takes the oldest unread pulse of each lane's output."""
        pages = self.output.heads(lanes, self.output.count[lanes] > 0, 1)
        if self.fault is not None and not pages.any():
            self.require_working()
        self.waiters.wake([TURNER])
        return self.ports.chunks(self.output.fields, pages[:, 0]), self.output.pop(lanes, pages)

    def ready(self) -> np.ndarray:
        """Whether a turn would step each lane. One that has ended drains, however much is unread."""
        ready = self.output.count < self.max_pulses
        for queues in self.inputs:
            ready &= queues.count > 0
        ready |= self.ended
        ready &= self.status == LIVE
        return ready

    def backlog(self, lanes: np.ndarray) -> np.ndarray:
        """How many buffered pulses each of some ready lanes could take in one step."""
        pulses = np.where(self.ended[lanes], _ENDLESS, self.max_pulses - self.output.count[lanes])
        for queues in self.inputs:
            pulses = np.minimum(pulses, queues.count[lanes])
        for row in np.flatnonzero(np.isin(lanes, list(self.updates))).tolist() if self.updates else ():
            ahead = (update.step - self.steps.item(lanes[row]) for update in self.updates[lanes.item(row)])
            pulses[row] = min(pulses[row], next((steps for steps in ahead if steps > 0), _ENDLESS))
        return pulses

    def due(self) -> tuple[dict[int, Arrival], dict[int, Update]]:
        """What the device must be told before the next step."""
        updates = {lane: x[0] for lane, x in self.updates.items() if x[0].step <= self.steps.item(lane)}
        return dict(self.arrivals), updates

    def told(self, arrivals: dict[int, Arrival], updates: dict[int, Update]) -> tuple[None, list[Step]]:
        """Strikes off what `due` gave, unless it has been replaced since."""
        steps: list[Step] = [(self.arrivals.pop, i) for i, x in arrivals.items() if self.arrivals.get(i) is x]
        for lane, update in updates.items():
            if (listed := self.updates.get(lane)) and listed[0] is update:
                rest = (setitem, self.updates, lane, listed[1:]) if listed[1:] else (self.updates.pop, lane)
                steps += [rest, (setitem, self._values, lane, update.values)]
        return None, steps

    def seat(self, blocks: Sequence[np.ndarray], sections: Sequence[np.ndarray]) -> Batch:
        """Fills a turn's sections with the next pulses of each device's lanes. They stay buffered."""
        seats, lengths, counts, *inputs = sections
        rows: Any = slice(len(blocks[0]))
        lanes, width = blocks[0], inputs[0].shape[2]
        if len(blocks) > 1:
            rows = np.concatenate([i * seats.shape[1] + np.arange(len(x)) for i, x in enumerate(blocks)])
            lanes = np.concatenate(blocks)

        def spread(values: np.ndarray, empty: int) -> np.ndarray:
            padded = np.full((seats.size, *values.shape[1:]), empty)
            padded[rows] = values
            return padded.reshape(*seats.shape, *values.shape[1:])

        pulses: Any = 1 if width == 1 else np.minimum(self.backlog(lanes), width)
        unsent = self._length[lanes] - self.steps[lanes] * self._pulses[0]
        seats[:], lengths[:] = (
            spread(lanes, -1),
            spread(np.minimum(unsent, pulses * self._pulses[0]).clip(0), 0),
        )
        if width > 1:
            counts[:] = spread(pulses, 0)
        pages = [
            queues.heads(lanes, np.minimum(queues.count[lanes], pulses), width) for queues in self.inputs
        ]
        for queues, heads, section in zip(self.inputs, pages, inputs):
            for block, out in zip(spread(heads, ZERO_PAGE), section):
                queues.copy(block, out)
        return Batch(rows, lanes, self._tenancy[lanes], pulses, pages)

    def settle(self, batch: Batch, records: np.ndarray) -> list[Step]:
        """Swaps a batch's input for its output, except for streams that were closed meanwhile."""
        lanes, pulses, pages, records = batch.lanes, batch.pulses, batch.pages, records[batch.rows]
        if not (present := self._tenancy[lanes] == batch.tenancies).all():
            pulses = np.broadcast_to(pulses, lanes.shape)[present]
            lanes, pages, records = lanes[present], [x[present] for x in pages], records[present]
        flags = records[..., :1].view(np.int16)
        emitted, status, steps = flags[..., 0] != 0, flags[:, 0, 1], self.steps[lanes] + pulses
        if records.shape[1] == 1 and emitted.all():
            changes = self.output.push(lanes, records[:, 0])
        else:
            counts = emitted.sum(axis=1)
            changes = self.output.push(lanes[counts > 0], records[emitted], counts[counts > 0])
        for queues, taken in zip(self.inputs, pages):
            changes += queues.pop(lanes, taken)
        if status.any():
            is_early = (status == DRAINED) & (steps * self._pulses[0] <= self._length[lanes])
            changes.append((setitem, self.status, lanes, np.where(is_early, LIVE, status)))
        if self.waiters.by_lane:
            self.waiters.wake([TURNER, *lanes.tolist()])
        return [*changes, (setitem, self.steps, lanes, steps)]

    def dump(self, lane: int) -> Entry:
        """Copies one lane's entries."""
        steps, pages = self.steps.item(lane), self.output.pages(lane)
        unread = np.empty((len(pages), self.ports.output_record.words), np.uint32)
        self.output.copy(np.array(pages, np.intp), unread)
        return Entry(
            steps,
            self._length.item(lane) if self.ended[lane] else None,
            self.status.item(lane),
            [queues.buffered(lane) for queues in self.inputs],
            unread,
            [Update(steps, self._values[lane]), *self.updates.get(lane, ())],
        )

    def load(self, entry: Entry, state: Any) -> tuple[int, list[Step]]:
        """Opens a lane from `dump`, and the state that went with it."""
        now, *later = entry.updates
        lane, steps = self.open(Arrival(now.values, state))
        for queues, pulse, frames in zip(self.inputs, self._pulses, entry.inputs):
            steps += queues.append(lane, frames)
            steps.append((setitem, queues.frames, lane, entry.steps * pulse + len(frames)))
        if len(entry.unread):
            steps += self.output.push(np.array([lane]), entry.unread, np.array([len(entry.unread)]))
        if later:
            steps.append((setitem, self.updates, lane, tuple(later)))
        self.waiters.wake([TURNER])
        return lane, [*steps, *self._progressed(lane, entry.steps, entry.length, entry.status)]

    def _progressed(self, lane: int, steps: int, length: int | None, status: int) -> list[Step]:
        return [
            (setitem, self.steps, lane, steps),
            (setitem, self.ended, lane, length is not None),
            (setitem, self._length, lane, _ENDLESS if length is None else length),
            (setitem, self.status, lane, status),
        ]
