"""A live stream as named arrays, and the file that holds them."""

import contextlib
import dataclasses
import json
import os
import pathlib
import pickle
import shutil
import uuid
import zipfile
from typing import Any

import jax.numpy as jnp
import numpy as np

from jpulse._pool import format1
from jpulse._stream import pickles

FORMAT = 2

_HEADER = "jpulse snapshot"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Snapshot:
    """A live stream for `Pool.resume`: its state, buffered input and unread output.

    Attributes:
        header: the format's version, the fingerprints of the function and the weights, and a few counts.
        arrays: NumPy arrays, each named for what it holds.
    """

    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def __repr__(self) -> str:
        return f"Snapshot({self.header['written']} frames written, {self.header['ports']})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_old = "buffers" in state
        vars(self).update(vars(_from_fields(pickles.read(pickle.dumps(state)) if is_old else state)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces whatever is at `path` only once it is complete."""
        target = pathlib.Path(path).resolve()
        header = {**self.header, "dtypes": {name: x.dtype.name for name, x in self.arrays.items()}}
        # NumPy's format has no name for bfloat16 and its kin, so their bits go as integers.
        stored = {
            name: x.view(f"u{x.itemsize}") if x.dtype.isbuiltin == 2 else x for name, x in self.arrays.items()
        }
        stored[_HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        draft = target.with_name(f".{uuid.uuid4().hex}.draft")
        try:
            with draft.open("xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(target, draft)
                np.savez(file, allow_pickle=False, **stored)
            draft.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Snapshot":
        """Reads a file from `save`, or a pickled snapshot. No code in it is run.

        Raises:
            ValueError: the file is cut short, damaged, of a later release, or no snapshot at all.
        """
        with open(path, "rb") as file:
            is_archive = file.read(2) == b"PK"
            file.seek(0)
            try:
                fields = _read_archive(file) if is_archive else _read_pickle(file.read())
                return _from_fields(fields)
            except _Unreadable as error:
                raise ValueError(f"{os.fspath(path)} {error}.") from None
            except (MemoryError, RecursionError):
                raise
            except Exception as error:  # Neither reader has an error of its own for all kinds of damage.
                kind = "is cut short or damaged" if isinstance(error, zipfile.BadZipFile) else _FOREIGN
                raise ValueError(f"{os.fspath(path)} {kind} ({error or type(error).__name__}).") from error


_FOREIGN = "is not a jpulse snapshot, or is cut short or damaged"


class _Unreadable(ValueError):
    pass


def _read_archive(file: Any) -> dict[str, Any]:
    with np.load(file, allow_pickle=False) as archive:
        if _HEADER not in archive:
            raise _Unreadable("is an archive, but not a jpulse snapshot")
        header = json.loads(archive[_HEADER].tobytes())
        _require_known(header)
        arrays = {name: archive[name].view(jnp.dtype(dtype)) for name, dtype in header.pop("dtypes").items()}
    return {"header": header, "arrays": arrays}


def _read_pickle(data: bytes) -> dict[str, Any]:
    found = pickles.read(data)
    if getattr(found, "kind", None) != "Snapshot":
        raise _Unreadable("is a pickle, but not of a jpulse snapshot")
    return found.state


def _from_fields(fields: dict[str, Any]) -> Snapshot:
    header, arrays = (
        format1.unpickled(fields) if "buffers" in fields else (fields["header"], fields["arrays"])
    )
    _require_known(header)
    return Snapshot(header, arrays)


def _require_known(header: dict[str, Any]) -> None:
    if header["format"] not in range(1, FORMAT + 1):
        raise _Unreadable(
            f"is a snapshot of format {header['format']}, and this release reads up to {FORMAT}: "
            "upgrade jpulse"
        )
