"""Traces the user's function at concrete lengths."""

import collections
import dataclasses
import math
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import InconclusiveDimensionOperation, Literal, jaxprs_in_params

from jpulse import _marks
from jpulse._convert.arguments import Signature
from jpulse._convert.refusal import Refusal, Site, is_jax, is_machinery, user_line
from jpulse.pallas.primitive import Implementation

# Primitives that come and go with the length for innocent reasons: JAX drops them when they change nothing.
_MOVEMENT = frozenset(
    """
    broadcast_in_dim concatenate convert_element_type copy jit pad reshape rev slice squeeze tile transpose
    """.split()
)


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The function at one length.

    Attributes:
        length: frames of the first streamed argument.
        jaxpr: takes the arrays of all arguments, flat.
        out_tree: the structure of the result.
        structure: equal for traces that differ in sizes, parameters and constants alone.
        far: it is far longer than the others, and is there for its shapes and scalars.
    """

    length: int
    jaxpr: Any
    out_tree: Any
    structure: int
    far: bool = False


class Tracer:
    """Traces on demand, once for each length, and remembers what the function raised."""

    def __init__(self, fn: Callable[..., Any], signature: Signature, implementation: Implementation) -> None:
        self.fn, self.signature, self._implementation = fn, signature, implementation
        self._results: dict[int, Trace | Exception] = {}
        self._structures: dict[int, int] = {}

    def __call__(self, length: int) -> Trace | None:
        """The trace at `length`, or None if the function does not accept that length."""
        if length not in self._results:
            try:
                jaxpr, result = self._trace(length)
                tree = jax.tree.structure(result)
                self._results[length] = Trace(length, jaxpr, tree, hash((self._structure(jaxpr), tree)))
            except Exception as error:
                self._results[length] = error
        result = self._results[length]
        return result if isinstance(result, Trace) else None

    def error(self, length: int) -> Exception:
        """What the function raised at `length`."""
        error = self._results[length]
        assert isinstance(error, Exception)
        return error

    def check_no_branch_beyond(self, length: int, step: int) -> None:
        """Refuses a Python comparison whose outcome changes at some greater length, however great.

        Most functions cannot be traced with a symbolic length, and then nothing is learned.
        """
        try:
            self._trace(length + step * jax.export.symbolic_shape("periods")[0])
        except InconclusiveDimensionOperation as error:
            frames = [frame for frame in _frames(error) if not frame[0].endswith("shape_poly.py")]
            if "comparison" in str(error) and not is_machinery(frames[0][0]):
                raise branches(line=frames[0]) from None
        except Exception:
            return

    def _trace(self, length: Any) -> tuple[Any, Any]:
        flat = lambda *arrays: self.fn(*self.signature.join(arrays))
        # Precision is left open, so that a step follows the setting under which it is called.
        with (
            _marks.converting(_marks.Converting(self._implementation)),
            jax.default_matmul_precision(None),
            warnings.catch_warnings(action="ignore"),
        ):
            return jax.make_jaxpr(flat, return_shape=True)(*self.signature.whole(length))

    def _structure(self, jaxpr: Any) -> int:
        if id(jaxpr) not in self._structures:
            self._structures[id(jaxpr)] = structure(jaxpr, self._structure)
        return self._structures[id(jaxpr)]


def structure(jaxpr: Any, of_body: Callable[[Any], int] | None = None) -> int:
    """A hash of the primitives, their wiring, ranks and dtypes."""
    numbers = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
    number = lambda atom: -1 if isinstance(atom, Literal) else numbers[atom]
    parts: list[Any] = [len(jaxpr.constvars)]
    for eqn in jaxpr.eqns:
        parts += [eqn.primitive.name, *map(number, eqn.invars)]
        parts += map(of_body or structure, jaxprs_in_params(eqn.params))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
            parts += [getattr(var.aval, "ndim", None), getattr(var.aval, "dtype", None)]
    return hash((*parts, *map(number, jaxpr.outvars)))


def branches(site: Site | None = None, line: tuple[str, int] | None = None) -> Refusal:
    """The refusal for Python control flow on the length."""
    return Refusal(
        "the function does different things at different lengths, as a Python branch or loop on the length "
        "does, and a stream does not know its length until it ends",
        "do the same at every length: use lax.scan for a loop over frames, and jpulse.linear_recurrence "
        "for lax.associative_scan",
        site,
        line=line,
    )


def check_same_arithmetic(a: Trace, b: Trace) -> None:
    """Refuses unless two traces do the same to their arguments, data movement apart."""
    steps = [list(_arithmetic(t.jaxpr, [True] * len(t.jaxpr.invars), None)) for t in (a, b)]
    counts = [collections.Counter(key for key, _ in listed) for listed in steps]
    differing = (counts[0] - counts[1]) + (counts[1] - counts[0])
    for key, site in (*steps[0], *steps[1]):
        if key in differing:
            raise branches(site)


def _arithmetic(jaxpr: Any, fed: Sequence[bool], caller: Site | None) -> Iterator[tuple[Any, Site]]:
    live = {var for var, is_fed in zip(jaxpr.invars, fed) if is_fed}
    for eqn in jaxpr.eqns:
        feeds = [not isinstance(atom, Literal) and atom in live for atom in eqn.invars]
        if not any(feeds):
            continue
        live.update(eqn.outvars)
        site = Site(eqn.primitive.name, eqn.source_info.traceback, caller, jaxpr)
        if site.name == "jit":
            yield from _arithmetic(eqn.params["jaxpr"], feeds, site)
        if site.name not in _MOVEMENT:
            yield (site.name, *(repr(atom.val) for atom in eqn.invars if isinstance(atom, Literal))), site


def failure(error: Exception, length: int, repair: str) -> Refusal:
    """The refusal for a function that raises at a length that it has to accept."""
    message = " ".join(str(error).split())[:200].rstrip(".")
    why = f"at a length of {length} it raises {type(error).__name__} ({message})"
    return Refusal(why, repair, line=user_line(_frames(error)), provisional=True)


def _frames(error: Exception) -> list[tuple[str, int]]:
    """The traceback, innermost first."""
    return [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)][::-1]


def first_line(fn: Callable[..., Any]) -> tuple[str, int] | None:
    """Where a function is defined, for refusals that no single operation is to blame for."""
    code = getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code and not is_jax(code.co_filename) else None


def growth(short: Trace, long: Trace) -> tuple[int, int]:
    """The most time axes on any array, and the bytes that NumPy-built constants gain between two traces."""
    rank = gain = 0
    pending, seen = [(short.jaxpr, long.jaxpr)], set()
    while pending and short.structure == long.structure:
        a, b = pending.pop()
        if id(b) in seen:
            continue
        seen.add(id(b))
        for x, y in zip(a.constvars, b.constvars):
            gain += (math.prod(y.aval.shape) - math.prod(x.aval.shape)) * y.aval.dtype.itemsize
        pairs = list(zip(a.constvars, b.constvars))
        for first, second in zip(a.eqns, b.eqns):
            pairs += zip(first.outvars, second.outvars)
            pending += zip(jaxprs_in_params(first.params), jaxprs_in_params(second.params))
        for x, y in pairs:
            shapes = (getattr(var.aval, "shape", ()) for var in (x, y))
            rank = max(rank, sum(m != n for m, n in zip(*shapes)))
    return rank, gain
