"""Writes an audio file a block at a time."""

import contextlib
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

from jpulse._cli.bad_file import BadFile, blaming
from jpulse._extras import needs_extra

with needs_extra("models"):
    import soundfile

# RAW has no header, and SD2 keeps its own in a second file.
_WRITABLE = soundfile.available_formats().keys() - {"RAW", "SD2"}


@contextlib.contextmanager
def writer(path: str, rate: int) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that appends mono blocks. Whatever is at `path` is replaced only once all went well."""
    target, kind = pathlib.Path(path).resolve(), pathlib.Path(path).suffix[1:].upper()
    if kind not in _WRITABLE:
        raise BadFile(f"cannot write {path}: its extension must name a format, such as .wav, .flac or .ogg")

    def write(block: np.ndarray) -> None:
        with blaming(path, "write"):
            sound.write(block)

    with contextlib.ExitStack() as stack:
        with blaming(path, "write"):
            _check_replaceable(path, target)
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=".jpulse-", dir=target.parent))
            draft = pathlib.Path(folder) / "draft"
            sound = stack.enter_context(soundfile.SoundFile(bytes(draft), "w", rate, 1, format=kind))
        yield write
        with blaming(path, "write"):
            sound.close()
            _check_replaceable(path, target)
            if target.exists():
                _copy_permissions(target, draft)
            draft.replace(target)


def _check_replaceable(path: str, target: pathlib.Path) -> None:
    """A rename needs leave to write only the folder, so the file's own permissions are checked here."""
    if not target.exists():
        return
    if not target.is_file():
        raise BadFile(f"cannot write {path}: it is not a regular file")
    # Root may write anything, so the mode counts too.
    if not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise BadFile(f"cannot write {path}: it is read-only")


def _copy_permissions(old: pathlib.Path, new: pathlib.Path) -> None:
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(
            OSError, AttributeError
        ):  # Only root may give a file away, and only on Unix.
            os.chown(new, owner, group)
    shutil.copystat(old, new)  # Unlike `copymode`, it keeps access control lists.
    new.touch()
