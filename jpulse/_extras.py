"""Names the extra that a missing package belongs to."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional feature."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{error.name} is missing: run `pip install ".[{extra}]"` in a clone of jpulse.'
        raise ModuleNotFoundError(message, name=error.name) from None
