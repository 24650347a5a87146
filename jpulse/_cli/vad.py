"""`jpulse vad`: the stretches of speech in each file."""

import argparse
from typing import Any

import jax
import numpy as np

from jpulse._cli import batch
from jpulse.models import silero

# In seconds. These and the release level are the defaults of Silero's own package.
_SHORTEST_SILENCE, _SHORTEST_SPEECH, _MARGIN = 0.1, 0.25, 0.03
_FRAMES_IN_PULSE = 32


def run(options: argparse.Namespace) -> int:
    def load() -> batch.Model:
        params, pulse = silero.load(options.model), _FRAMES_IN_PULSE * silero.FRAME
        listener = lambda: Segments(options.threshold)
        return batch.Model(silero.speech_probability, params, silero.SAMPLE_RATE, pulse, listener)

    with jax.default_matmul_precision("highest"):
        return batch.run(options, load)


class Segments:
    """Speech starts at the threshold, and ends a little below it unless it soon comes back."""

    def __init__(self, threshold: float) -> None:
        self._threshold, self._release = threshold, max(threshold - 0.15, min(threshold, 0.01))
        self._frames = 0
        self._start: float | None = None
        self._lull: float | None = None
        self._segments: list[tuple[float, float]] = []

    def hear(self, frames: np.ndarray) -> None:
        for probability in frames.tolist():
            now = self._frames * silero.FRAME / silero.SAMPLE_RATE
            self._frames += 1
            if probability >= self._threshold:
                self._start, self._lull = now if self._start is None else self._start, None
            elif probability < self._release and self._start is not None:
                self._lull = now if self._lull is None else self._lull
                if now - self._lull >= _SHORTEST_SILENCE:
                    self._close(self._lull)

    def finish(self, seconds: float) -> tuple[dict[str, Any], list[str]]:
        self._close(seconds)
        spans = [(max(start - _MARGIN, 0.0), min(end + _MARGIN, seconds)) for start, end in self._segments]
        fields = {"speech": [{"start": round(start, 3), "end": round(end, 3)} for start, end in spans]}
        return fields, [f"{start:.3f}\t{end:.3f}" for start, end in spans] or ["no speech"]

    def _close(self, end: float) -> None:
        if self._start is not None and end - self._start > _SHORTEST_SPEECH:
            self._segments.append((self._start, end))
        self._start = self._lull = None
