"""The host buffers from which a batch goes to the device in one transfer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jpulse._pool.pinned import pinned_zeros
from jpulse._pool.record import Record


class Staging:
    """Two buffers used in turn, so that one can be filled while the device reads the other.

    A batch is `uint32[devices, words]`. Each row has the lanes of that device's seats, their lengths, and
    then their pulses of each input.
    """

    def __init__(self, inputs: Sequence[Record], devices: Sequence[Any], seat_counts: Sequence[int]) -> None:
        self._widths = [1, 1, *(record.words for record in inputs)]
        self._buffers = [self._views(devices, seat_counts) for _ in range(2)]

    def current(self, seats: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """The buffer for the next batch, with `seats` on each device, and its `split`."""
        return self._buffers[0][seats]

    def swap(self) -> None:
        """Moves on to the other buffer, whose batch must be over before it is filled again."""
        self._buffers.reverse()

    def split(self, packed: Any) -> list[Any]:
        """Lanes and lengths as `int32[devices, seats]`, then inputs as `uint32[devices, seats, words]`."""
        seats, sections, start = packed.shape[1] // sum(self._widths), [], 0
        for width in self._widths:
            sections.append(packed[:, start : start + seats * width].reshape(len(packed), seats, width))
            start += seats * width
        return [*(x[..., 0].view(np.int32) for x in sections[:2]), *sections[2:]]

    def _views(self, devices: Sequence[Any], seat_counts: Sequence[int]) -> dict[int, Any]:
        seat_words = len(devices) * sum(self._widths)
        words = pinned_zeros(max(seat_counts) * seat_words, np.uint32, devices[0])
        batches = {seats: words[: seats * seat_words].reshape(len(devices), -1) for seats in seat_counts}
        return {seats: (packed, self.split(packed)) for seats, packed in batches.items()}
