"""The error for a file at fault."""

import contextlib
from collections.abc import Iterator

from jpulse._extras import needs_extra

with needs_extra("models"):
    import soundfile


class BadFile(ValueError):
    """A file that cannot be read or written. The message names it and says why."""


@contextlib.contextmanager
def blaming(path: str, action: str, advice: str = "") -> Iterator[None]:
    """Turns the errors of the system and of libsndfile into `BadFile`. `advice` follows libsndfile's."""
    try:
        yield
    except OSError as error:
        raise BadFile(f"cannot {action} {path}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise BadFile(f"cannot {action} {path} as audio: {error.error_string} {advice}".rstrip()) from error
