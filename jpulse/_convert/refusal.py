"""Why a conversion failed, and where in the user's code."""

import dataclasses
import linecache
import os
import sysconfig
from typing import Any

from jpulse._jax_internals import defining_file, is_jax, stack_of
from jpulse._types import NotStreamable

_JPULSE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELS = os.path.join(_JPULSE, "models")
_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")


def is_machinery(file: str) -> bool:
    """Whether a source file is JAX's or jpulse's, the models apart."""
    return is_jax(file) or (file.startswith(_JPULSE) and not file.startswith(_MODELS))


def user_line(frames: list[tuple[str, int]]) -> tuple[str, int] | None:
    """The innermost line outside any library, or else outside JAX and jpulse."""
    outside = [frame for frame in frames if not is_machinery(frame[0])]
    own = [frame for frame in outside if frame[0].startswith(_MODELS) or not frame[0].startswith(_INSTALLED)]
    return next(iter(own or outside), None)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """An operation in a trace.

    Attributes:
        name: the operation.
        traceback: the Python stack when it was traced.
        caller: the call whose body it is in.
        body: that body.
    """

    name: str
    traceback: Any = None
    caller: "Site | None" = None
    body: Any = None

    def line(self) -> tuple[str, int] | None:
        """The user's file and line."""
        return user_line(self.frames())

    def is_in_jpulse(self) -> bool:
        """Whether one of jpulse's whole-signal functions wrote it."""
        files = [file for file, _ in stack_of(self.traceback) if not is_jax(file)]
        is_own = bool(files) and is_machinery(files[0]) and not files[0].startswith(_JPULSE + "_convert")
        return is_own or (self.caller is not None and self.caller.is_in_jpulse())

    def frames(self) -> list[tuple[str, int]]:
        """Each file and line on the way to it, innermost first."""
        own = stack_of(self.traceback)
        # The stack goes on into whoever called `pulsify`, or first traced a body that JAX has cached.
        inside = next((i for i, (file, _) in enumerate(own) if file.startswith(_JPULSE + "_convert")), None)
        if self.caller is None:
            return own[:inside] or own
        cached_elsewhere = is_machinery(defining_file(self.body)) and self.caller.name == "jit"
        return ([] if cached_elsewhere else own[:inside]) + self.caller.frames()


class Refusal(Exception):
    """A reason not to stream. `pulsify` raises it as `NotStreamable` once nothing else is left to try.

    Attributes:
        why: the reason.
        repair: what the user can do.
        site: the operation.
        line: the file and line, if they are not the site's.
        provisional: longer traces might show that nothing is wrong.
    """

    def __init__(
        self,
        why: str,
        repair: str,
        site: Site | None = None,
        *,
        line: tuple[str, int] | None = None,
        provisional: bool = False,
    ) -> None:
        super().__init__(why)
        self.why, self.repair, self.site, self.line, self.provisional = why, repair, site, line, provisional

    def at(self, site: Site | None) -> "Refusal":
        """Names the site, unless one is named already."""
        self.site = self.site or site
        return self

    def public(self) -> NotStreamable:
        """The error that users see."""
        subject = f"`{self.site.name}`" if self.site else "this function"
        line = self.line or (self.site.line() if self.site else None)
        return NotStreamable(f"Cannot stream {subject}: {self.why}.{quoted(line)}\n  Repair: {self.repair}.")


def quoted(line: tuple[str, int] | None) -> str:
    """The part of a message that shows a line of source, if one is known."""
    return f"\n  at {line[0]}:{line[1]}: {linecache.getline(*line).strip()}".rstrip(": ") if line else ""


def branches(
    site: Site | None = None, *, line: tuple[str, int] | None = None, provisional: bool = False
) -> Refusal:
    """The refusal for Python control flow on the length."""
    return Refusal(
        "the function does different things at different lengths, as a Python branch or loop on the length "
        "does, and a stream does not know its length until it ends",
        "do the same at every length: use lax.scan for a loop over frames, and jpulse.linear_recurrence "
        "for lax.associative_scan",
        site,
        line=line,
        provisional=provisional,
    )


def varies(what: str, site: Site | None = None) -> Refusal:
    """The refusal for something that differs between traces but must not."""
    why = f"{what} depends on the signal's length, which a stream does not know until it ends"
    return Refusal(why, "make it independent of the length", site, provisional=True)


def needs_whole_signal(what: str, repair: str, *, provisional: bool = False) -> Refusal:
    """The refusal for unbounded look-ahead."""
    return Refusal(f"{what}, so no output is known until the signal ends", repair, provisional=provisional)


def no_rule(what: str) -> Refusal:
    """The refusal for something that may stream in principle."""
    return Refusal(f"{what} has no streaming rule", "respell it, or give it a rule with jpulse.custom_stream")
