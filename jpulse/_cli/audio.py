"""Reads an audio file a block at a time: all of it, or else with a message that says why not."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from jpulse._cli import container, report
from jpulse._cli.bad_file import BadFile, blaming
from jpulse._cli.phase import PhaseMeter
from jpulse._extras import needs_extra

with needs_extra("models"):
    import soundfile
    import soxr

_BLOCK = 2**14
_UNKNOWN_LENGTH = 2**62
# Writers get sizes wrong by a header's length, and leave stray bytes. So few hold no audio to speak of.
_SLACK_BYTES = 128
# Up to here the rest is an odd tag or the last frames of an MP3, and the result is still of use.
_MOST_UNREAD_BYTES = 4096
# How libsndfile logs a size in a header that the file does not have.
_WRONG_SIZE = re.compile(r"(?:RIF[FX]|riff|Riff size|FORM|data|Data Size) *: (\d+) \(should be (\d+)\)")
# An Ogg whose first page of audio is damaged passes for a shorter one, except in the log.
_DAMAGED_PAGE = re.compile(r"Corrupted bitstream.*\n.*reports a hole")
_OTHER_FORMATS = "Convert m4a, webm and other such formats first: ffmpeg -i IN OUT.wav"


class _Sequential(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Stops soundfile from seeking after each read, which makes the MP3 decoder drop audio."""
        return False


class Recording:
    """An open audio file.

    Attributes:
        seconds: its length, by its header.
        seconds_read: how far `blocks` has got.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        with blaming(path, "read", _OTHER_FORMATS), contextlib.ExitStack() as stack:
            # Python's `open` names the cause of a failure, and libsndfile then goes by content, not by name.
            self._file = stack.enter_context(_open_seekable(path))
            if not self._file.read(1):
                raise BadFile(f"{path} is empty")
            if container.is_joined(self._file):
                raise BadFile(f"{path} is several recordings joined together: give each as a file of its own")
            self._file.seek(0)
            self._sound = stack.enter_context(_Sequential(self._file.fileno(), closefd=False))
            if not self._sound.frames:
                if container.unread_bytes(self._file) > _SLACK_BYTES:
                    raise BadFile(f"{path} has audio, but its header states a size of 0. {self._repair()}")
                raise BadFile(f"{path} holds no audio")
            self.close = stack.pop_all().close
        self.seconds, self.seconds_read = self._sound.frames / self._sound.samplerate, 0.0

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        """The mean of the channels at `rate`, in float32 pieces of uneven length."""
        sound, frames, samples, last = self._sound, 0, 0, False
        resampler, phase = soxr.ResampleStream(sound.samplerate, rate, 1), PhaseMeter()
        # Asking for one frame too many takes the decoder past an MP3's padding, but not far into audio.
        most = sound.frames + (sound.format == "MP3")
        while not last:
            wanted = min(_BLOCK, sound.samplerate, most - frames)
            with blaming(self.path, "read", "It is damaged or cut short."):
                block = sound.read(wanted, dtype="float32", always_2d=True)
            if not np.isfinite(block).all():
                raise BadFile(f"{self.path} holds samples that are NaN or infinite")
            frames, last = frames + len(block), not len(block)
            self.seconds_read = frames / sound.samplerate
            phase.measure(block, len(block) / sound.samplerate)
            block = resampler.resample_chunk(block.mean(1), last=last)
            samples += len(block)
            yield block
        if not samples:
            raise BadFile(f"{self.path} holds no audio")
        with blaming(self.path, "read"):
            self._check_end(frames)
        phase.check(self.path)

    def _check_end(self, frames: int) -> None:
        """libsndfile stops at the length in the header, skips a damaged Ogg page, and accepts a cut."""
        sound, seconds = self._sound, f"{self.seconds_read:.2f} s"
        unread, short = container.unread_bytes(self._file), frames < sound.frames < _UNKNOWN_LENGTH
        if sound.subtype.startswith("MPEG"):
            cut = short and container.mp3_states_length(self._file)
        elif short or _DAMAGED_PAGE.search(sound.extra_info):  # Unlike a cut, a gap makes later times wrong.
            raise BadFile(f"{self.path} is damaged: only {seconds} of it can be read")
        elif sound.format == "OGG":
            cut = container.ogg_lacks_end(self._file)
            unread = 0 if cut else unread  # The rest is part of a page.
        else:
            cut = _logs_a_cut(sound.extra_info)

        fault = (
            f"{self.path} is joined from several files, or misstates its length: "
            f"{unread} bytes after {seconds} were not read. {self._repair()}"
        )
        if unread > _MOST_UNREAD_BYTES:
            raise BadFile(fault)
        if cut:
            report.warning(f"{self.path} is cut short, and was read as far as it goes: {seconds}")
        elif unread > _SLACK_BYTES:
            report.warning(fault)

    def _repair(self) -> str:
        option = "-ignore_length 1 " if self._sound.format in ("WAV", "WAVEX", "RF64") else ""
        return f"Convert it first: ffmpeg {option}-i IN OUT.wav"


@contextlib.contextmanager
def _open_seekable(path: str) -> Iterator[BinaryIO]:
    """Copies a pipe to disk, since libsndfile misreads several formats in one and leaves nothing to check."""
    with open(path, "rb", buffering=0) as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            with open(copy.fileno(), "rb", buffering=0, closefd=False) as unbuffered:
                yield unbuffered


def _logs_a_cut(log: str) -> bool:
    """libsndfile shortens the length to fit the file, and says so only in its log."""
    sizes = [(int(stated), int(actual)) for stated, actual in _WRONG_SIZE.findall(log)]
    # A program that writes to a pipe does not know the size, and states about 2 or 4 GiB.
    is_placeholder = lambda size: abs(size - 2**31) <= 2**24 or abs(size - 2**32) <= 2**24
    return any(stated > actual + _SLACK_BYTES and not is_placeholder(stated) for stated, actual in sizes)
