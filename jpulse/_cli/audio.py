"""Audio files, read and written a block at a time."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

from jpulse._extras import needs_extra

with needs_extra("models"):
    import soundfile
    import soxr

# RAW has no header, and SD2 keeps its own in a second file.
_WRITABLE = soundfile.available_formats().keys() - {"RAW", "SD2"}
_BLOCK = 2**14
_UNKNOWN_LENGTH = 2**62
# More than the frames of padding that an encoder leaves after the audio.
_MP3_PADDING_BYTES = 4096


class BadFile(ValueError):
    """A file that cannot be read or written. The message names it and says why."""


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
        with _blaming(path, "read"), contextlib.ExitStack() as stack:
            # Python's `open` names the cause of a failure, and libsndfile then goes by content, not by name.
            self._file = stack.enter_context(open(path, "rb", buffering=0))
            if os.path.isfile(path) and not os.path.getsize(path):
                raise BadFile(f"{path} is empty")
            self._sound = stack.enter_context(_Sequential(self._file.fileno(), closefd=False))
            if not self._sound.frames:
                raise BadFile(f"{path} holds no audio")
            self.close = stack.pop_all().close
        self.seconds, self.seconds_read = self._sound.frames / self._sound.samplerate, 0.0

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        """The mean of the channels at `rate`, in float32 pieces of uneven length."""
        sound, frames, samples, last = self._sound, 0, 0, False
        resampler = soxr.ResampleStream(sound.samplerate, rate, 1)
        while not last:
            with _blaming(self.path, "read"):
                block = sound.read(min(_BLOCK, sound.samplerate), dtype="float32", always_2d=True)
            if not np.isfinite(block).all():
                raise BadFile(f"{self.path} holds samples that are NaN or infinite")
            frames, last = frames + len(block), not len(block)
            self.seconds_read = frames / sound.samplerate
            block = resampler.resample_chunk(block.mean(1), last=last)
            samples += len(block)
            yield block
        if not samples:
            raise BadFile(f"{self.path} holds no audio")
        if self._file.seekable() and self._lost_audio(frames):
            raise BadFile(
                f"{self.path} is damaged or misstates its length: it ends after {self.seconds_read:.2f} s"
            )

    def _lost_audio(self, frames: int) -> bool:
        """libsndfile silently skips a damaged Ogg page, and stops an MP3 at a length that may be a guess."""
        if self._sound.format == "MP3":
            rest = self._file.read(_MP3_PADDING_BYTES)
            return len(rest) == _MP3_PADDING_BYTES and rest.startswith((b"\xff", b"ID3"))
        return frames < self._sound.frames < _UNKNOWN_LENGTH


@contextlib.contextmanager
def writer(path: str, rate: int) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that appends mono blocks. Whatever is at `path` is replaced only once all went well."""
    target, kind = pathlib.Path(path).resolve(), pathlib.Path(path).suffix[1:].upper()
    if kind not in _WRITABLE:
        raise BadFile(f"cannot write {path}: its extension must name a format, such as .wav, .flac or .ogg")
    if target.exists() and not target.is_file():
        raise BadFile(f"cannot write {path}: it is not a regular file")

    def write(block: np.ndarray) -> None:
        with _blaming(path, "write"):
            sound.write(block)

    with contextlib.ExitStack() as stack:
        with _blaming(path, "write"):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=".jpulse-", dir=target.parent))
            draft = pathlib.Path(folder) / "draft"
            sound = stack.enter_context(soundfile.SoundFile(bytes(draft), "w", rate, 1, format=kind))
        yield write
        with _blaming(path, "write"):
            sound.close()
            draft.replace(target)


@contextlib.contextmanager
def _blaming(path: str, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadFile(f"cannot {action} {path}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise BadFile(f"cannot {action} {path} as audio: {error.error_string}") from error
