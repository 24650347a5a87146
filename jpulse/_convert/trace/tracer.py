"""Traces the user's function at concrete lengths."""

import dataclasses
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jpulse import _marks
from jpulse._convert.jaxprs import structure
from jpulse._convert.refusal import Refusal, branches, is_machinery, user_line
from jpulse._jax_internals import is_jax, is_symbolic_arithmetic, is_undecided_comparison
from jpulse._stream.arguments import Signature
from jpulse.pallas.primitive import Implementation


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The function at one length.

    Attributes:
        length: frames of the first streamed argument.
        jaxpr: takes the arrays of all arguments, flat.
        out_tree: the structure of the result.
        structure: equal for traces that differ in sizes, parameters and constants alone.
        arithmetic: what it does to its arguments, once `comparison.py` has listed that.
    """

    length: int
    jaxpr: Any
    out_tree: Any
    structure: int
    arithmetic: list[Any] = dataclasses.field(default_factory=list)


class Tracer:
    """Traces on demand, once for each length, and remembers what the function raised.

    Attributes:
        wasted: the equations that were traced at lengths at which the function then raised.
    """

    def __init__(self, fn: Callable[..., Any], signature: Signature, implementation: Implementation) -> None:
        self.fn, self.signature, self.implementation = fn, signature, implementation
        self.wasted = 0
        self._results: dict[int, Trace | Exception] = {}
        self._structures: dict[Any, int] = {}
        self._x64 = jax.config.jax_enable_x64

    def __call__(self, length: int) -> Trace | None:
        """The trace at `length`, or None if the function does not accept that length."""
        if length not in self._results:
            jaxpr, result = self._trace(length)
            if isinstance(result, Exception):
                self._results[length], self.wasted = result, self.wasted + len(jaxpr.eqns)
            else:
                self._results[length] = Trace(length, jaxpr, result, hash((self._structure(jaxpr), result)))
        found = self._results[length]
        return found if isinstance(found, Trace) else None

    def accepted(self) -> list[int]:
        """The lengths that have been traced so far."""
        return [length for length, found in self._results.items() if isinstance(found, Trace)]

    def forget(self) -> None:
        """Frees the traces, which may hold large constants."""
        self._results, self._structures = {}, {}

    def error(self, length: int) -> Exception:
        """What the function raised at `length`."""
        error = self._results[length]
        assert isinstance(error, Exception)
        return error

    def failure(self, length: int, repair: str) -> Refusal:
        """The refusal for a function that raises at a length that it has to accept."""
        error = self.error(length)
        message = " ".join(str(error).split())[:200].rstrip(".")
        why = f"at a length of {length} it raises {type(error).__name__} ({message})"
        return Refusal(why, repair, line=user_line(_stack(error)), provisional=True)

    def check_no_branch_beyond(self, length: int, step: int) -> None:
        """Refuses a Python comparison whose outcome changes at some greater length, however great.

        Most functions cannot be traced with a symbolic length, and then nothing is learned.
        """
        error = self._trace(length + step * jax.export.symbolic_shape("periods")[0])[1]
        if is_undecided_comparison(error):
            line = next(line for line in _stack(error) if not is_symbolic_arithmetic(line[0]))
            if not is_machinery(line[0]):
                raise branches(line=line)

    def _trace(self, length: Any) -> tuple[Any, Any]:
        """The jaxpr as far as the function got, and the structure of its result or else its error."""
        errors: list[Exception] = []

        def flat(*arrays: Any) -> Any:
            try:
                return self.fn(*self.signature.join(arrays))
            except MemoryError:
                raise  # It says nothing about the function, so nothing may be concluded from it.
            except Exception as error:
                return errors.append(error)

        # Precision is left open, so that a step follows the setting under which it is called.
        with (
            _marks.converting(_marks.Converting(self.implementation)),
            jax.default_matmul_precision(None),
            jax.enable_x64(self._x64),
            warnings.catch_warnings(action="ignore"),
        ):
            jaxpr, result = jax.make_jaxpr(flat, return_shape=True)(*self.signature.whole(length))
        return jaxpr, errors[0] if errors else jax.tree.structure(result)

    def _structure(self, jaxpr: Any) -> int:
        if jaxpr not in self._structures:
            self._structures[jaxpr] = structure(jaxpr, self._structure)
        return self._structures[jaxpr]


def _stack(error: Exception) -> list[tuple[str, int]]:
    """The traceback, innermost first."""
    return [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)][::-1]


def first_line(fn: Callable[..., Any]) -> tuple[str, int] | None:
    """Where a function is defined, for messages that no single operation is to blame for."""
    code = getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code and not is_jax(code.co_filename) else None
