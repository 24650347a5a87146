"""One stream of a pool."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jpulse._pool.errors import BufferFull
from jpulse._pool.ledger import Buffers, Ledger


@dataclasses.dataclass(frozen=True, repr=False)
class Snapshot:
    """A live stream in NumPy arrays, for `Pool.resume`: its state, buffered input and unread output."""

    ports: str
    state: Any
    buffers: Buffers

    def __repr__(self) -> str:
        return f"Snapshot({self.buffers.written[0]} frames written, {self.ports})"


class Handle:
    """A stream that `Pool.open` began. Any thread may use it. Leaving a `with` block closes it.

    A call that raises has changed nothing.
    """

    def __init__(self, ledger: Ledger, lane: int, snapshot: Callable[["Handle"], Snapshot]) -> None:
        self._ledger, self._lane, self._snapshot = ledger, lane, snapshot
        self._closed = False

    def __repr__(self) -> str:
        ledger, lane = self._ledger, self._lane
        if self._closed:
            return "Handle(closed)"
        phase = "open" if not ledger.ended[lane] else "draining" if ledger.draining[lane] else "drained"
        return (
            f"Handle(lane {lane}, {phase}, {ledger.written[lane][0]} frames written, "
            f"{ledger.inputs[0].count[lane]} pulses waiting, {ledger.output.count[lane]} pulses unread)"
        )

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def lane(self) -> int:
        """The lane that holds this stream."""
        if self._closed:
            raise ValueError("This handle is closed, and its lane may hold another stream. Open a new one.")
        return self._lane

    @property
    def done(self) -> bool:
        """Whether the stream has ended and drained, and all its output has been read."""
        ledger = self._ledger
        with ledger.lock:
            lane = self.lane
            return (
                ledger.ended[lane] and not ledger.draining.item(lane) and not ledger.output.count.item(lane)
            )

    def write(self, *pieces: Any, timeout: float | None = 0) -> None:
        """Copies frames into the stream's buffer.

        Args:
            *pieces: for each streamed argument, any number of frames in its dtype, or None.
            timeout: seconds to wait for another thread's turns to make room. None waits without limit.

        Raises:
            BufferFull: the stream would buffer more than the pool's `max_pulses`.
            ValueError: a wrong shape or dtype, or the stream has ended or is closed.
        """
        ledger = self._ledger
        frames = ledger.ports.frames(pieces)
        with ledger.lock:
            if self._overflow(frames) is not None:
                self._wait_for_room(frames, timeout)
            ledger.write(self._lane, frames)

    def end(self) -> None:
        """Marks the end of the signal, so that later turns drain it. A second call does nothing.

        Raises:
            ValueError: the signal is shorter than `min_length`, or its inputs differ in duration.
        """
        with self._ledger.lock:
            if not self._ledger.ended[self.lane]:
                self._ledger.end(self._lane)

    def read(self) -> Any:
        """The valid frames not yet read, possibly none, in the structure of the stream's outputs."""
        with self._ledger.lock:
            return self._ledger.read(self.lane)

    def snapshot(self) -> Snapshot:
        """A copy of the stream between two turns, which `resume` continues on any pool of the same stream."""
        return self._snapshot(self)

    def close(self) -> None:
        """Frees the lane and drops whatever is buffered or unread. A second call does nothing."""
        with self._ledger.lock:
            if not self._closed:
                self._closed = True
                self._ledger.close(self._lane)

    def _overflow(self, frames: list[np.ndarray | None]) -> int | None:
        """An input that has no room for its piece, if any. Raises if the stream takes no more input."""
        lane = self.lane
        for index, piece in enumerate(frames):
            if piece is None:
                continue
            if self._ledger.ended[lane]:
                raise ValueError("This stream has ended: nothing can be written after end().")
            if len(piece) > self._ledger.room(lane, index):
                return index
        return None

    def _wait_for_room(self, frames: list[Any], timeout: float | None) -> None:
        ledger = self._ledger
        for index, (piece, pulse) in enumerate(zip(frames, ledger.ports.pulses)):
            # Turns take whole pulses, so the frames of a partial one stay however long we wait.
            most = ledger.max_pulses * pulse.frames - ledger.inputs[index].fill[self._lane]
            if piece is not None and len(piece) > most:
                raise BufferFull(
                    f"A piece of {len(piece)} frames cannot fit in this stream's buffer, whose limit is "
                    f"{ledger.max_pulses} pulses of {pulse.frames}. Split it, or raise max_pulses."
                )
        ledger.changed.wait_for(lambda: self._overflow(frames) is None, timeout)
        if (full := self._overflow(frames)) is not None:
            room = ledger.room(self._lane, full)
            raise BufferFull(
                f"This stream's buffer is full: it has room for {room} frames, not {len(frames[full])}, "
                f"within its limit of {ledger.max_pulses} pulses. Turn and read, or give write a timeout."
            )


def lanes_of(handles: Sequence[Handle], ledger: Ledger) -> np.ndarray:
    """The lanes of distinct open streams of one pool. The caller holds its lock."""
    if not all(getattr(handle, "_ledger", None) is ledger for handle in handles):
        raise ValueError("These are not all handles that this pool has opened.")
    lanes = [handle.lane for handle in handles]
    if len(set(lanes)) < len(lanes):
        raise ValueError("A handle is given more than once.")
    return np.array(lanes, np.intp)
