"""Notices channels in opposite phase, whose mean loses the sound."""

import numpy as np

from jpulse._cli import report
from jpulse._cli.bad_file import BadFile

# The sum of unrelated channels has all of their power, and that of like ones more. Lossy codecs leave
# up to this share of opposite ones.
_CANCELLED = 0.1
_AUDIBLE_POWER = 1e-5  # 50 dB below full scale.
_NOTABLE_SECONDS = 0.5


class PhaseMeter:
    """Compares the power of the channels with that of their sum, over one file."""

    def __init__(self) -> None:
        self._apart = self._summed = self._seconds_lost = 0.0

    def measure(self, block: np.ndarray, seconds: float) -> None:
        """Takes the next `[frames, channels]`."""
        if len(block) and block.shape[1] > 1:
            covariance = np.cov(block.T, bias=True)
            apart, summed = covariance.trace(), covariance.sum()
            self._apart += apart * seconds
            self._summed += summed * seconds
            if apart > _AUDIBLE_POWER and summed < _CANCELLED * apart:
                self._seconds_lost += seconds

    def check(self, path: str) -> None:
        """Refuses a file that cancels as a whole, and warns of one that does in places."""
        fault = f"{path} has channels in opposite phase, which cancel when they are averaged"
        advice = 'Keep one channel: ffmpeg -i IN -af "pan=mono|c0=c0" OUT.wav'
        if self._summed < _CANCELLED * self._apart:
            raise BadFile(f"{fault}. {advice}")
        if self._seconds_lost >= _NOTABLE_SECONDS:
            report.warning(f"{fault}, for about {self._seconds_lost:.1f} s. {advice}")
