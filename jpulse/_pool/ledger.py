"""The host's side of a pool: who holds each lane, what is buffered, and who is ready."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jpulse._pool.errors import BufferFull, PoolFull
from jpulse._pool.ports import Ports
from jpulse._pool.queues import ZERO_PAGE, Queues

_ENDLESS = 2**62


class Batch(NamedTuple):
    """The occupied seats of one launch, and what each was given."""

    rows: np.ndarray | slice
    lanes: np.ndarray
    tenancies: np.ndarray
    lengths: np.ndarray
    pages: list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Buffers:
    """A copy of all that the host knows of one stream."""

    queues: list[tuple[np.ndarray, int]]
    written: list[int]
    unsent: int
    ended: bool
    draining: bool


class Ledger:
    """Tables with an entry for each lane, so that a turn has no loop over its seats.

    Callers hold `lock`. It is never held while the device works.

    Attributes:
        changed: notified when a stream may have become ready, or a buffer has room.
        arrivals: the `PerLane` values of each lane that still holds the last stream's state.
        written: for each lane, the frames written to each input.
    """

    def __init__(self, ports: Ports, lanes: int, devices: int, max_pulses: int) -> None:
        self.ports, self.max_pulses = ports, max_pulses
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.inputs = [Queues(lanes, record) for record in ports.input_records]
        self.output = Queues(lanes, ports.output_record)
        self.arrivals: dict[int, list[np.ndarray]] = {}
        self.written = [[0] * len(self.inputs) for _ in range(lanes)]
        self.ended = [False] * lanes
        self.draining = np.zeros(lanes, bool)
        self._unsent = np.full(lanes, _ENDLESS)  # Frames of the first input before the end.
        self._tenancy = np.zeros(lanes, np.int64)  # Counts closes, so that a late result can be told apart.
        self._vacant = [block[::-1].tolist() for block in np.arange(lanes).reshape(devices, -1)]
        self._lanes_each = lanes // devices
        self._pulses = [pulse.frames for pulse in ports.pulses]

    @property
    def open_count(self) -> int:
        """How many lanes hold a stream."""
        return len(self.ended) - sum(map(len, self._vacant))

    def open(self) -> int:
        """Takes a lane on the device that has most to spare."""
        vacant = max(self._vacant, key=len)
        if not vacant:
            raise PoolFull(
                f"The pool is full: all {len(self.ended)} lanes hold open streams. Close one first."
            )
        return vacant.pop()

    def close(self, lane: int) -> None:
        """Forgets a lane's stream."""
        for queues in (*self.inputs, self.output):
            queues.clear(lane, queues.pages(lane))
        self.arrivals.pop(lane, None)
        self.written[lane] = [0] * len(self.inputs)
        self.ended[lane], self.draining[lane], self._unsent[lane] = False, False, _ENDLESS
        self._tenancy[lane] += 1
        self._vacant[lane // self._lanes_each].append(lane)
        self.changed.notify_all()

    def room(self, lane: int, index: int) -> int:
        """How many more frames an input can buffer."""
        queues = self.inputs[index]
        return (self.max_pulses - queues.count.item(lane)) * self._pulses[index] - queues.fill[lane]

    def write(self, lane: int, pieces: Sequence[np.ndarray | None]) -> None:
        """Buffers a piece of each input."""
        for index, piece in enumerate(pieces):
            if piece is not None:
                self.inputs[index].append(lane, piece)
                self.written[lane][index] += len(piece)
        self.changed.notify_all()

    def write_pulses(self, lanes: np.ndarray, batches: Sequence[np.ndarray]) -> None:
        """Buffers a pulse of each input for each lane, or raises and buffers none."""
        if any(ended := list(map(self.ended.__getitem__, lanes.tolist()))):
            raise ValueError(f"Stream {ended.index(True)} has ended: nothing can be written after end().")
        for index, queues in enumerate(self.inputs):
            for row in np.flatnonzero(queues.count[lanes] >= self.max_pulses - 1).tolist():
                if self.room(lanes.item(row), index) < self._pulses[index]:
                    raise BufferFull(
                        f"The buffer of stream {row} has no room for a pulse within its limit of "
                        f"{self.max_pulses}. Turn and read first."
                    )
        for index, (queues, batch, pulse) in enumerate(zip(self.inputs, batches, self._pulses)):
            queues.append_pulses(lanes, batch)
            for lane in lanes.tolist():
                self.written[lane][index] += pulse
        self.changed.notify_all()

    def end(self, lane: int) -> None:
        """Pads each input to a whole pulse, and lets the stream drain."""
        totals, first = self.ports.final_lengths(self.written[lane]), self.inputs[0]
        buffered = first.count.item(lane) * self._pulses[0] + first.fill[lane]
        self._unsent[lane] = buffered + totals[0] - self.written[lane][0]
        for queues, pulse, written, total in zip(self.inputs, self._pulses, self.written[lane], totals):
            queues.append_zeros(lane, total - written + -total % pulse)
        self.ended[lane] = self.draining[lane] = True
        self.changed.notify_all()

    def read(self, lane: int) -> Any:
        """Takes a lane's unread output."""
        pages = self.output.pages(lane)
        results = self.ports.results(self.output.fields, pages)
        self.output.clear(lane, pages)
        if len(pages) >= self.max_pulses:
            self.changed.notify_all()
        return results

    def read_pulses(self, lanes: np.ndarray) -> Any:
        """Takes the oldest unread pulse of each lane's output."""
        pages = self.output.heads(lanes)
        chunks = self.ports.chunks(self.output.fields, pages)
        self.output.pop(lanes[pages != ZERO_PAGE])
        self.changed.notify_all()
        return chunks

    def ready(self) -> np.ndarray:
        """For each lane, whether a turn would step it."""
        ready = self.inputs[0].count > 0
        for queues in self.inputs[1:]:
            ready &= queues.count > 0
        ready |= self.draining
        ready &= self.output.count < self.max_pulses
        return ready

    def seat(self, blocks: Sequence[np.ndarray], sections: Sequence[np.ndarray]) -> Batch:
        """Fills a turn's sections with the next pulses of each device's lanes. They stay buffered."""
        seats, lengths, *inputs = sections
        rows: Any = slice(len(blocks[0]))
        lanes = blocks[0]
        if len(blocks) > 1:
            rows = np.concatenate([i * seats.shape[1] + np.arange(len(x)) for i, x in enumerate(blocks)])
            lanes = np.concatenate(blocks)

        def spread(values: np.ndarray, empty: int) -> np.ndarray:
            padded = np.full(seats.size, empty)
            padded[rows] = values
            return padded.reshape(seats.shape)

        frames = np.minimum(self._unsent[lanes], self._pulses[0])
        seats[:], lengths[:] = spread(lanes, -1), spread(frames, 0)
        pages = [queues.heads(lanes) for queues in self.inputs]
        for queues, heads, section in zip(self.inputs, pages, inputs):
            for block, out in zip(spread(heads, ZERO_PAGE), section):
                queues.copy(block, out)
        return Batch(rows, lanes, self._tenancy[lanes], frames, pages)

    def settle(self, batch: Batch, records: np.ndarray) -> None:
        """Swaps a batch's input for its output, except for streams that were closed meanwhile."""
        lanes, records = batch.lanes, records[batch.rows]
        flags = records[:, :1].view(bool)
        present = self._tenancy[lanes] == batch.tenancies
        emitted = present & flags[:, 0]
        self.output.push(*((lanes, records) if emitted.all() else (lanes[emitted], records[emitted])))
        for queues, pages in zip(self.inputs, batch.pages):
            queues.pop(lanes[present & (pages != ZERO_PAGE)])
        self._unsent[lanes] -= batch.lengths * present
        self.draining[lanes[present & flags[:, 1] & (batch.lengths < self._pulses[0])]] = False
        self.changed.notify_all()

    def dump(self, lane: int) -> Buffers:
        """Copies one lane's entries."""
        queues = [queues.dump(lane) for queues in (*self.inputs, self.output)]
        unsent, draining = self._unsent.item(lane), self.draining.item(lane)
        return Buffers(queues, list(self.written[lane]), unsent, self.ended[lane], draining)

    def load(self, lane: int, buffers: Buffers) -> None:
        """Fills a lane that was just opened from `dump`."""
        for queues, dumped in zip((*self.inputs, self.output), buffers.queues):
            queues.load(lane, *dumped)
        self.written[lane], self._unsent[lane] = list(buffers.written), buffers.unsent
        self.ended[lane], self.draining[lane] = buffers.ended, buffers.draining
        self.changed.notify_all()
