"""The host buffers from which a batch goes to the device in one transfer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jpulse._pool.pinned import pinned_zeros
from jpulse._pool.record import Record

_COUNTS = 3  # Words for each seat ahead of its input: its lane, its length and its pulses.


class Size(NamedTuple):
    """Of a batch: the seats on each device, and the pulses in each seat."""

    seats: int
    width: int


class Staging:
    """Two buffers used in turn, so that one can be filled while the device reads the other.

    A batch is `uint32[devices, words]`. Each row has the lanes of that device's seats, their lengths, how
    many pulses each takes, and then their pulses of each input.
    """

    def __init__(self, inputs: Sequence[Record], devices: Sequence[Any], sizes: Sequence[Size]) -> None:
        self._words = [record.words for record in inputs]
        self._buffers = [self._views(devices, sizes) for _ in range(2)]

    def current(self, size: Size) -> tuple[np.ndarray, list[np.ndarray]]:
        """The buffer for the next batch, and its `split`."""
        return self._buffers[0][size]

    def swap(self) -> None:
        """Moves on to the other buffer, whose batch must be over before it is filled again."""
        self._buffers.reverse()

    def split(self, packed: Any, size: Size) -> list[Any]:
        """The counts as `int32[devices, seats]`, and each input as `uint32[devices, seats, width, words]`."""
        sections = [packed[:, i * size.seats : (i + 1) * size.seats].view(np.int32) for i in range(_COUNTS)]
        start = _COUNTS * size.seats
        for words in self._words:
            stop = start + size.seats * size.width * words
            sections.append(packed[:, start:stop].reshape(len(packed), *size, words))
            start = stop
        return sections

    def _views(self, devices: Sequence[Any], sizes: Sequence[Size]) -> dict[Size, Any]:
        needed = {
            size: len(devices) * size.seats * (_COUNTS + size.width * sum(self._words)) for size in sizes
        }
        words = pinned_zeros(max(needed.values()), np.uint32, devices[0])
        batches = {size: words[:count].reshape(len(devices), -1) for size, count in needed.items()}
        return {size: (packed, self.split(packed, size)) for size, packed in batches.items()}
