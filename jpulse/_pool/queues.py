"""A queue of pulses for each lane, which a turn reads and writes for all its seats at once."""

import numpy as np

from jpulse._pool.record import Record

ZERO_PAGE = 0  # Never written: what an empty seat or a draining stream is fed.


class Queues:
    """Linked lists of pages in one table, so that memory follows what is buffered and not the limit.

    A page is one record. A lane's list is `count` complete pages from `head`, then the `tail` page, in
    which `append` has filled `fill` frames. Nothing here locks.
    """

    def __init__(self, lanes: int, record: Record) -> None:
        self.count = np.zeros(lanes, np.int32)
        self.fill = [0] * lanes
        self._record = record
        self._head = np.arange(1, lanes + 1)
        self._tail = self._head.copy()
        self._next, self._free, self._spare = np.zeros(lanes + 1, np.intp), np.zeros(0, np.intp), 0
        self._pages = np.zeros((lanes + 1, record.words), np.uint32)
        self._grow(lanes)

    def heads(self, lanes: np.ndarray) -> np.ndarray:
        """Each lane's oldest complete page, or the zero page if it has none."""
        return self._head[lanes] * (self.count[lanes] > 0)

    def copy(self, pages: np.ndarray, out: np.ndarray) -> None:
        """Copies `pages` into `out`."""
        self._pages.take(pages, axis=0, out=out, mode="clip")  # The default mode copies twice.

    def pop(self, lanes: np.ndarray) -> None:
        """Drops each lane's oldest page."""
        pages = self._head[lanes]
        self._head[lanes] = self._next[pages]
        self.count[lanes] -= 1
        self._release(pages)

    def push(self, lanes: np.ndarray, rows: np.ndarray) -> None:
        """Adds one page to each lane."""
        tails = self._complete(lanes)
        self._pages[tails] = rows

    def append_pulses(self, lanes: np.ndarray, pulses: np.ndarray) -> None:
        """`append` of one pulse to each lane."""
        if any(map(self.fill.__getitem__, lanes.tolist())):
            for lane, frames in zip(lanes.tolist(), pulses):
                self.append(lane, frames)
        else:
            tails = self._complete(lanes)
            self.fields[0][tails] = pulses

    def append(self, lane: int, frames: np.ndarray) -> None:
        """Adds any number of frames to one lane. The record's one field is `[pulse, *frame]`."""
        pulse, fill, tail = self.fields[0].shape[1], self.fill[lane], self._tail.item(lane)
        complete, rest = divmod(fill + len(frames), pulse)
        if not complete:
            self.fields[0][tail, fill:rest] = frames
        else:
            fresh = self._extend(lane, complete)
            pages, room, last = self.fields[0], pulse - fill, len(frames) - rest
            pages[tail, fill:] = frames[:room]
            if complete > 1:
                pages[fresh[:-1]] = frames[room:last].reshape(complete - 1, *pages.shape[1:])
            if rest:
                pages[fresh[-1], :rest] = frames[last:]
        self.fill[lane] = rest

    def append_zeros(self, lane: int, count: int) -> None:
        """Adds `count` zero frames to one lane."""
        self.append(lane, np.broadcast_to(self.fields[0][ZERO_PAGE, 0], (count, *self.fields[0].shape[2:])))

    def pages(self, lane: int) -> list[int]:
        """One lane's complete pages, oldest first."""
        pages, page, following = [], self._head.item(lane), self._next.item
        for _ in range(self.count.item(lane)):
            pages.append(page)
            page = following(page)
        return pages

    def clear(self, lane: int, pages: list[int]) -> None:
        """Empties one lane, given its `pages`."""
        self._head[lane], self.count[lane], self.fill[lane] = self._tail[lane], 0, 0
        self._release(pages)

    def dump(self, lane: int) -> tuple[np.ndarray, int]:
        """A copy of one lane's queue, for `load`."""
        rows, fill = self._pages[[*self.pages(lane), ZERO_PAGE]], self.fill[lane]
        if fill:  # The rest of the tail page is what another stream left there.
            self._record.unpack(rows)[0][-1, :fill] = self.fields[0][self._tail[lane], :fill]
        return rows, fill

    def load(self, lane: int, rows: np.ndarray, fill: int) -> None:
        """Fills an empty lane from `dump`."""
        tail = self._tail.item(lane)
        pages = [tail, *self._extend(lane, len(rows) - 1)] if len(rows) > 1 else [tail]
        self._pages[pages], self.fill[lane] = rows, fill

    def _complete(self, lanes: np.ndarray) -> np.ndarray:
        """Gives each lane a new tail, and returns the old ones for the caller to fill. The table may move."""
        fresh, tails = self._allocate(len(lanes)), self._tail[lanes]
        self._next[tails] = self._tail[lanes] = fresh
        self.count[lanes] += 1
        return tails

    def _extend(self, lane: int, count: int) -> np.ndarray:
        """Links `count` fresh pages after the tail. The last is the new tail."""
        fresh = self._allocate(count)
        self._next[self._tail.item(lane)] = fresh.item(0)
        if count > 1:
            self._next[fresh[:-1]] = fresh[1:]
        self._tail[lane] = fresh.item(-1)
        self.count[lane] = self.count.item(lane) + count
        return fresh

    def _allocate(self, count: int) -> np.ndarray:
        """Free pages, as a view that holds until the next release."""
        if count > self._spare:
            self._grow(max(count, len(self._pages)))
        self._spare -= count
        return self._free[self._spare : self._spare + count]

    def _release(self, pages: np.ndarray | list[int]) -> None:
        self._free[self._spare : self._spare + len(pages)] = pages
        self._spare += len(pages)

    def _grow(self, count: int) -> None:
        def longer(x: np.ndarray) -> np.ndarray:
            grown = np.zeros((before + count, *x.shape[1:]), x.dtype)
            grown[: len(x)] = x
            return grown

        before = len(self._pages)
        self._pages, self._next, self._free = longer(self._pages), longer(self._next), longer(self._free)
        self.fields = self._record.unpack(self._pages)
        self._release(np.arange(before, before + count))
