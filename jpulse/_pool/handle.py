"""One stream of a pool."""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jpulse._pool import atomic
from jpulse._pool.errors import BufferFull
from jpulse._pool.ledger import Ledger
from jpulse._pool.ports import DRAINED, LIVE
from jpulse._pool.snapshot import Snapshot

Planned = tuple[Any, Sequence[atomic.Step]]


class Handle:
    """A stream that `Pool.open` began. Any thread may use it. Leaving a `with` block closes it.

    A call that raises has changed nothing, even if Ctrl-C is the cause.
    """

    _is_open = False

    def __init__(self, ledger: Ledger, lane: int, snapshot: Callable[["Handle"], Snapshot]) -> None:
        self._ledger, self._lane, self._snapshot = ledger, lane, snapshot

    def __repr__(self) -> str:
        ledger, lane = self._ledger, self._lane
        if not self._is_open:
            return "Handle(closed)"
        phases = {LIVE: "draining" if ledger.ended[lane] else "open", DRAINED: "drained"}
        return (
            f"Handle(lane {lane}, {phases.get(ledger.status.item(lane), 'failed')}, "
            f"{ledger.written(lane)} frames written, {ledger.inputs[0].count[lane]} pulses waiting, "
            f"{ledger.output.count[lane]} pulses unread)"
        )

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, modules may have been emptied already.
        if self._is_open and not is_exiting():
            self._ledger.dropped.append(self._lane)
            message = f"A handle was dropped without close(), so the stream in lane {self._lane} is lost."
            warnings.warn(message, ResourceWarning, stacklevel=2)

    def __aiter__(self) -> "Handle":
        return self

    async def __anext__(self) -> Any:
        """Waits for valid frames, and gives them as `read` does, until the stream is done."""

        def plan() -> Planned:
            if self._is_done():
                raise StopAsyncIteration
            return self._read()

        return await self._ledger.waiters.achange(self._lane, self._awaits_frames, plan)

    @property
    def lane(self) -> int:
        """The lane that holds this stream."""
        if not self._is_open:
            raise ValueError("This handle is closed, and its lane may hold another stream. Open a new one.")
        return self._lane

    @property
    def done(self) -> bool:
        """Whether the stream has ended and drained, and all its output has been read."""
        with self._ledger.lock:
            return self._is_done()

    @property
    def failed(self) -> bool:
        """Whether the stream has stopped. `read` then gives its last good frames, and after them says why."""
        return self._ledger.status.item(self.lane) > DRAINED

    def write(self, *pieces: Any, timeout: float | None = 0) -> None:
        """Copies frames into the stream's buffer.

        Args:
            *pieces: for each streamed argument, any number of frames in its dtype, or None.
            timeout: seconds to wait for another thread's turns to make room. None waits without limit.

        Raises:
            BufferFull: the stream would buffer more than the pool's `max_pulses`.
            ValueError: a wrong shape or dtype, or the stream has ended or is closed.
        """
        frames = self._ledger.ports.frames(pieces)
        plan = lambda: self._write(frames)
        if timeout == 0:
            return atomic.change(self._ledger.lock, plan)
        return self._ledger.waiters.change(self._lane, lambda: self._awaits_room(frames), plan, timeout)

    async def awrite(self, *pieces: Any) -> None:
        """`write` for a coroutine, which waits for room. If it is cancelled, nothing has been written."""
        frames = self._ledger.ports.frames(pieces)
        await self._ledger.waiters.achange(
            self._lane, lambda: self._awaits_room(frames), lambda: self._write(frames)
        )

    def update(self, *per_lane: Any) -> None:
        """Gives the stream new `PerLane` values. Whole pulses that were written before keep the old ones."""
        values = self._ledger.ports.lane_values(per_lane, "update")

        def plan() -> Planned:
            self._ledger.require_writable(self.lane)
            return None, self._ledger.update(self._lane, values)

        return atomic.change(self._ledger.lock, plan)

    def end(self) -> None:
        """Marks the end of the signal, so that later turns drain it. A second call does nothing.

        Raises:
            ValueError: the signal is shorter than `min_length`, or its inputs differ in duration.
        """
        ledger = self._ledger
        is_over = lambda: ledger.ended[self.lane] or self.failed
        return atomic.change(ledger.lock, lambda: (None, () if is_over() else ledger.end(self._lane)))

    def read(self, timeout: float | None = 0) -> Any:
        """The valid frames not yet read, possibly none, in the structure of the stream's outputs.

        Args:
            timeout: seconds to wait for another thread's turns to give a frame, or to reach the end. None
                waits without limit.

        Raises:
            StreamFailed: the stream has stopped, and its good frames have all been read.
            PoolBroken: likewise, if the whole pool has.
        """
        if timeout == 0:
            return atomic.change(self._ledger.lock, self._read)
        return self._ledger.waiters.change(self._lane, self._awaits_frames, self._read, timeout)

    def snapshot(self) -> Snapshot:
        """A copy of the stream between two turns, which `resume` continues on any pool of the same stream."""
        return self._snapshot(self)

    def close(self) -> None:
        """Frees the lane and drops whatever is buffered or unread. A second call does nothing."""
        steps = lambda: [*self._ledger.close(self._lane), (setattr, self, "_is_open", False)]
        return atomic.change(self._ledger.lock, lambda: (None, steps() if self._is_open else ()))

    def _is_done(self) -> bool:
        return self._ledger.status.item(self.lane) == DRAINED and not self._ledger.output.count.item(
            self._lane
        )

    def _awaits_frames(self) -> bool:
        ledger, lane = self._ledger, self.lane
        return not (ledger.output.count.item(lane) or ledger.status.item(lane) or ledger.fault)

    def _read(self) -> Planned:
        ledger, lane = self._ledger, self.lane
        if not ledger.output.count.item(lane):
            if self.failed:
                raise ledger.ports.error(ledger.status.item(lane))
            if ledger.status.item(lane) == LIVE:
                ledger.require_working()
        return ledger.read(lane)

    def _overflow(self, frames: list[np.ndarray | None]) -> int | None:
        """An input that has no room for its piece, if any. Raises if the stream takes no more input."""
        ledger, lane = self._ledger, self.lane
        for index, piece in enumerate(frames):
            if piece is None:
                continue
            ledger.require_writable(lane)
            if len(piece) > ledger.room(lane, index) and not self.failed:
                return index
        return None

    def _awaits_room(self, frames: list[Any]) -> bool:
        return self._overflow(frames) is not None and self._too_long(frames) is None

    def _too_long(self, frames: list[Any]) -> int | None:
        """Turns take whole pulses, so the frames of a partial one stay however long we wait."""
        ledger = self._ledger
        for index, (piece, pulse) in enumerate(zip(frames, ledger.ports.pulses)):
            most = (
                ledger.max_pulses * pulse.frames - ledger.inputs[index].frames.item(self._lane) % pulse.frames
            )
            if piece is not None and len(piece) > most:
                return index
        return None

    def _write(self, frames: list[Any]) -> Planned:
        ledger = self._ledger
        if (full := self._overflow(frames)) is None:
            # A writer cannot know when its stream fails, so it is the reader who is told.
            return None, () if ledger.status.item(self._lane) else ledger.write(self._lane, frames)
        if (index := self._too_long(frames)) is not None:
            raise BufferFull(
                f"A piece of {len(frames[index])} frames cannot fit in this stream's buffer, whose limit is "
                f"{ledger.max_pulses} pulses of {ledger.ports.pulses[index].frames}. "
                "Split it, or raise max_pulses."
            )
        raise BufferFull(
            f"This stream's buffer is full: it has room for {ledger.room(self._lane, full)} frames, not "
            f"{len(frames[full])}, within its limit of {ledger.max_pulses} pulses. Turn and read, or give "
            "write a timeout."
        )


def opened(ledger: Ledger, planned: Planned, snapshot: Callable[[Handle], Snapshot]) -> Planned:
    """Adds a handle to a plan that takes a lane. It holds the lane only once the plan has run."""
    lane, steps = planned
    handle = Handle(ledger, lane, snapshot)
    return handle, [*steps, (setattr, handle, "_is_open", True)]


def lanes_of(handles: Sequence[Handle], ledger: Ledger) -> np.ndarray:
    """The lanes of distinct open streams of one pool. The caller holds its lock."""
    if not all(getattr(handle, "_ledger", None) is ledger for handle in handles):
        raise ValueError("These are not all handles that this pool has opened.")
    lanes = [handle.lane for handle in handles]
    if len(set(lanes)) < len(lanes):
        raise ValueError("A handle is given more than once.")
    return np.array(lanes, np.intp)
