"""Why a conversion failed, and where in the user's code."""

import dataclasses
import linecache
import os
import sysconfig
from typing import Any

import jax

from jpulse._types import NotStreamable

_JAX = os.path.dirname(jax.__file__) + os.sep
_JPULSE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELS = os.path.join(_JPULSE, "models")
_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")


def is_jax(file: str) -> bool:
    """Whether a source file is JAX's own."""
    return file.startswith(_JAX)


def is_machinery(file: str) -> bool:
    """Whether a source file is JAX's or jpulse's, the models apart."""
    return is_jax(file) or (file.startswith(_JPULSE) and not file.startswith(_MODELS))


def defining_file(jaxpr: Any) -> str:
    """The file of the function that a jaxpr was traced from."""
    return (jaxpr.debug_info.func_src_info or "").partition(" at ")[2].rpartition(":")[0]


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

    def frames(self) -> list[tuple[str, int]]:
        """Each file and line on the way to it, innermost first."""
        own = [(frame.file_name, frame.line_num) for frame in self.traceback.frames] if self.traceback else []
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
        lines = [f"Cannot stream {subject}: {self.why}."]
        if line := self.line or (self.site.line() if self.site else None):
            lines.append(f"  at {line[0]}:{line[1]}: {linecache.getline(*line).strip()}".rstrip(": "))
        return NotStreamable("\n".join([*lines, f"  Repair: {self.repair}."]))


def varies(what: str, site: Site | None = None) -> Refusal:
    """The refusal for something that differs between traces but must not."""
    why = f"{what} depends on the signal's length, which a stream does not know until it ends"
    return Refusal(why, "make it independent of the length", site, provisional=True)


def needs_whole_signal(what: str, repair: str) -> Refusal:
    """The refusal for unbounded look-ahead."""
    return Refusal(f"{what}, so no output is known until the signal ends", repair)


def no_rule(what: str) -> Refusal:
    """The refusal for something that may stream in principle."""
    return Refusal(f"{what} has no streaming rule", "respell it, or give it a rule with jpulse.custom_stream")
