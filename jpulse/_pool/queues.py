"""A queue of pulses for each lane, which a turn reads and writes for all its seats at once."""

import itertools
from operator import setitem
from typing import Any

import numpy as np

from jpulse._pool.atomic import Step
from jpulse._pool.record import Record

ZERO_PAGE = 0  # Never written: what an empty seat or a draining stream is fed.


class Queues:
    """Linked lists of pages in one table, so that memory follows what is buffered and not the limit.

    A page is one record. A lane's list is `count` complete pages from `head`, then the `tail` page, which
    `append` may have partly filled.

    A method that would change a list only writes where no list reaches, and returns the steps that make the
    change. They must run, or be dropped, before the next such call. Nothing here locks.

    Attributes:
        count: each lane's complete pages.
        frames: all that `append` has added to each lane.
        fields: the record's fields, with a row for each page.
    """

    def __init__(self, lanes: int, record: Record) -> None:
        self.count, self.frames = np.zeros(lanes, np.int64), np.zeros(lanes, np.int64)
        self._record = record
        self._head = np.arange(1, lanes + 1)
        self._tail = self._head.copy()
        self._next, self._free, self._spare = np.zeros(lanes + 1, np.intp), np.zeros(0, np.intp), 0
        self._pages = np.zeros((lanes + 1, record.words), np.uint32)
        self.fields: list[np.ndarray] = []
        self._grow(lanes)

    def heads(self, lanes: np.ndarray, counts: np.ndarray, width: int) -> np.ndarray:
        """`[len(lanes), width]`: each lane's oldest `counts` pages, then the zero page."""
        if width == 1:
            return (self._head[lanes] * counts)[:, None]
        pages = np.empty((width, len(lanes)), np.intp)
        pages[0] = self._head[lanes]
        for earlier, later in itertools.pairwise(pages):
            self._next.take(earlier, out=later, mode="clip")
        return pages.T * (np.arange(width) < counts[:, None])

    def pages(self, lane: int) -> list[int]:
        """One lane's complete pages, oldest first."""
        pages, page, following = [], self._head.item(lane), self._next.item
        for _ in range(self.count.item(lane)):
            pages.append(page)
            page = following(page)
        return pages

    def copy(self, pages: np.ndarray, out: np.ndarray) -> None:
        """Copies `pages` into `out`."""
        self._pages.take(pages, axis=0, out=out, mode="clip")  # The default mode copies twice.

    def buffered(self, lane: int) -> np.ndarray:
        """A copy of the frames that `append` has added to one lane, and that are still there."""
        pages, (_, pulse, *frame) = [*self.pages(lane), self._tail.item(lane)], self.fields[0].shape
        frames = self.fields[0][pages].reshape(len(pages) * pulse, *frame)
        return frames[: (len(pages) - 1) * pulse + self.frames.item(lane) % pulse].copy()

    def pop(self, lanes: np.ndarray, pages: np.ndarray) -> list[Step]:
        """Drops what `heads` gave for these lanes."""
        if pages.shape[1] == 1 and pages.all():
            counts: Any = 1
            pages = last = pages[:, 0]
        else:
            counts = np.count_nonzero(pages, axis=1)
            lanes, pages, counts = lanes[counts > 0], pages[counts > 0], counts[counts > 0]
            last, pages = pages[np.arange(len(lanes)), counts - 1], pages[pages != ZERO_PAGE]
        return [
            (setitem, self._head, lanes, self._next[last]),
            (setitem, self.count, lanes, self.count[lanes] - counts),
            self._release(pages),
        ]

    def clear(self, lane: int, pages: list[int]) -> list[Step]:
        """Empties one lane, given its `pages`."""
        return [
            (setitem, self._head, lane, self._tail.item(lane)),
            (setitem, self.count, lane, 0),
            (setitem, self.frames, lane, 0),
            self._release(pages),
        ]

    def push(self, lanes: np.ndarray, rows: np.ndarray, counts: np.ndarray | None = None) -> list[Step]:
        """Adds one of the rows to each lane, or else `counts` of them, at least one."""
        fresh, claim = self._allocate(len(rows))
        filled, tails = self._tail[lanes], fresh
        if counts is not None:
            ends = np.cumsum(counts)
            filled, tails = np.roll(fresh, 1), fresh[ends - 1]
            filled[ends - counts] = self._tail[lanes]
        self._pages[filled], self._next[filled] = rows, fresh
        return self._extended(lanes, tails, 1 if counts is None else counts, claim)

    def append_pulses(self, lanes: np.ndarray, pulses: np.ndarray) -> list[Step]:
        """`append` of one pulse to each lane."""
        fresh, claim = self._allocate(len(lanes))
        pages, tails, before, pulse = self.fields[0], self._tail[lanes], self.frames[lanes], pulses.shape[1]
        if not (fills := before % pulse).any():
            pages[tails] = pulses
        else:
            for fill in np.unique(fills).tolist():
                rows = fills == fill
                pages[tails[rows], fill:] = pulses[rows, : pulse - fill]
                pages[fresh[rows], :fill] = pulses[rows, pulse - fill :]
        self._next[tails] = fresh
        return [(setitem, self.frames, lanes, before + pulse), *self._extended(lanes, fresh, 1, claim)]

    def append(self, lane: int, frames: np.ndarray) -> list[Step]:
        """Adds any number of frames to one lane. The record's one field is `[pulse, *frame]`."""
        pulse, before, tail = self.fields[0].shape[1], self.frames.item(lane), self._tail.item(lane)
        fill, counted = before % pulse, (setitem, self.frames, lane, before + len(frames))
        complete, rest = divmod(fill + len(frames), pulse)
        if not complete:
            self.fields[0][tail, fill:rest] = frames
            return [counted]
        fresh, claim = self._allocate(complete)
        pages, room, last = self.fields[0], pulse - fill, len(frames) - rest
        pages[tail, fill:], self._next[tail] = frames[:room], fresh.item(0)
        if complete > 1:
            pages[fresh[:-1]] = frames[room:last].reshape(complete - 1, *pages.shape[1:])
            self._next[fresh[:-1]] = fresh[1:]
        if rest:
            pages[fresh.item(-1), :rest] = frames[last:]
        tailed, count = (setitem, self._tail, lane, fresh.item(-1)), self.count.item(lane) + complete
        return [counted, tailed, (setitem, self.count, lane, count), claim]

    def append_zeros(self, lane: int, count: int) -> list[Step]:
        """Adds `count` zero frames to one lane."""
        zero = self.fields[0][ZERO_PAGE, 0]
        return self.append(lane, np.broadcast_to(zero, (count, *zero.shape)))

    def _extended(self, lanes: np.ndarray, tails: np.ndarray, counts: Any, claim: Step) -> list[Step]:
        return [
            (setitem, self._tail, lanes, tails),
            (setitem, self.count, lanes, self.count[lanes] + counts),
            claim,
        ]

    def _allocate(self, count: int) -> tuple[np.ndarray, Step]:
        """Free pages, and the step that claims them. The table may move."""
        if count > self._spare:
            self._grow(max(count, len(self._pages)))
        left = self._spare - count
        return self._free[left : self._spare], (setattr, self, "_spare", left)

    def _release(self, pages: np.ndarray | list[int]) -> Step:
        spare = self._spare + len(pages)
        self._free[self._spare : spare] = pages
        return setattr, self, "_spare", spare

    def _grow(self, count: int) -> None:
        def longer(x: np.ndarray) -> np.ndarray:
            grown = np.zeros((before + count, *x.shape[1:]), x.dtype)
            grown[: len(x)] = x
            return grown

        before, spare = len(self._pages), self._spare + count
        pages, links, free = longer(self._pages), longer(self._next), longer(self._free)
        free[self._spare : spare] = np.arange(before, before + count)
        vars(self).update(
            _pages=pages, _next=links, _free=free, _spare=spare, fields=self._record.unpack(pages)
        )
