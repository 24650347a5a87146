"""What the commands print: results on stdout, and failures, warnings and progress on stderr."""

import sys
from typing import Any

from jpulse._extras import needs_extra


def printable(text: object) -> str:
    """`text` with tabs, line breaks and terminal controls escaped, so that a name cannot break a line up."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def failure(error: Exception) -> None:
    print(f"jpulse: {printable(error)}", file=sys.stderr, flush=True)


def warning(message: object) -> None:
    with _bar().external_write_mode():
        print(f"jpulse: warning: {printable(message)}", file=sys.stderr, flush=True)


def progress(total: float, unit: str, shown: bool | None) -> Any:
    """A bar that counts fractions of a unit. If `shown` is None, it appears only on a terminal."""
    return _bar()(
        total=total,
        bar_format="{l_bar}{bar}| {n:.1f}/{total:.1f} " + unit + " [{elapsed}<{remaining}]",
        disable=None if shown is None else not shown,
        leave=False,
    )


def _bar() -> Any:
    with needs_extra("models"):
        import tqdm
    return tqdm.tqdm
