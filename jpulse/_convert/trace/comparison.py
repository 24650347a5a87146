"""Compares two traces as wholes: what they do to their arguments, and how fast their constants grow."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal, jaxprs_in_params

from jpulse._convert.jaxprs import live_equations, time_axes
from jpulse._convert.refusal import Site, branches
from jpulse._convert.trace.tracer import Trace
from jpulse._jax_internals import literal

# Primitives that come and go with the length for innocent reasons: JAX drops them when they change nothing.
_MOVEMENT = frozenset(
    """
    broadcast_in_dim concatenate convert_element_type copy jit pad reshape rev slice squeeze tile transpose
    """.split()
)
_SHORT_CUTS = frozenset(
    """
    dynamic_slice dynamic_update_slice gather reduce_sum reduce_window reduce_window_max reduce_window_min
    reduce_window_sum scatter scatter-add select_n split stack unstack
    """.split()
)


def check_same_arithmetic(a: Trace, b: Trace) -> None:
    """Refuses unless two traces do the same to their arguments, data movement apart."""
    if sites := [*_surplus(a, b), *_surplus(b, a)]:
        raise branches(sites[0])


def special_case(short: Trace, long: Trace, has_empty: bool) -> Site | None:
    """Where the user's own code treats a very short signal differently, if anywhere.

    At such a length JAX may leave out a gather or a reduction, and jpulse's functions may take another route.
    If the trace `has_empty` arrays, JAX may leave out anything.
    """
    missing = [site for site in _surplus(long, short) if site.name not in _SHORT_CUTS and not has_empty]
    return next((site for site in [*_surplus(short, long), *missing] if not site.is_in_jpulse()), None)


def _surplus(a: Trace, b: Trace) -> list[Site]:
    """Where `a` does arithmetic on its arguments that `b` does not."""
    for trace in (a, b):
        if not trace.arithmetic:
            trace.arithmetic.extend(_arithmetic(trace.jaxpr, [True] * len(trace.jaxpr.invars), None))
    ours, theirs = a.arithmetic, b.arithmetic
    extra = collections.Counter(key for key, _ in ours) - collections.Counter(key for key, _ in theirs)
    return [site for key, site in ours if key in extra]


def _arithmetic(jaxpr: Any, fed: Sequence[bool], caller: Site | None) -> Iterator[tuple[Any, Site]]:
    live = {var for var, is_fed in zip(jaxpr.invars, fed) if is_fed}
    for eqn in (jaxpr.eqns[place] for place in live_equations(jaxpr)):
        feeds = [not isinstance(atom, Literal) and atom in live for atom in eqn.invars]
        if not any(feeds):
            continue
        live.update(eqn.outvars)
        site = Site(eqn.primitive.name, eqn.source_info.traceback, caller, jaxpr)
        if site.name == "jit":
            yield from _arithmetic(eqn.params["jaxpr"], feeds, site)
        if site.name not in _MOVEMENT:
            yield (site.name, *(literal(x).tobytes() for x in eqn.invars if isinstance(x, Literal))), site


class Growth(NamedTuple):
    """How a function's arrays grow with the signal.

    Attributes:
        rank: the most time axes on any array.
        constants: by their number of time axes, the bytes of NumPy-built constants for each frame, or pair.
        square: the entries of the largest constant with two time axes, for each pair of frames.
        pairs: the same for any array.
    """

    rank: int
    constants: dict[int, float]
    square: float
    pairs: float

    def bytes_at(self, length: int) -> float:
        return sum(size * length**axes for axes, size in self.constants.items())


def growth(short: Trace, long: Trace) -> Growth:
    """From two traces of one structure."""
    rank, square, pairs, constants = 0, 0.0, 0.0, collections.defaultdict[int, float](float)
    pending, seen = [(short.jaxpr, long.jaxpr)], set()

    def grows(x: Any, y: Any) -> tuple[int, float]:
        """A variable's time axes and, if it has several, its entries along them for each pair of frames."""
        shapes = [getattr(var.aval, "shape", ()) for var in (x, y)]
        sizes = [shapes[1][axis] for axis in time_axes(shapes)]
        return len(sizes), math.prod(sizes) / long.length**2 if len(sizes) > 1 else 0

    while pending:
        a, b = pending.pop()
        if id(b) in seen:
            continue
        seen.add(id(b))
        for x, y in zip(a.constvars, b.constvars):
            count, entries = grows(x, y)
            square = max(square, entries)
            if count:
                constants[count] += math.prod(y.aval.shape) * y.aval.dtype.itemsize / long.length**count
        for first, second in zip(a.eqns, b.eqns):
            for count, entries in map(grows, first.outvars, second.outvars):
                rank, pairs = max(rank, count), max(pairs, entries)
            pending += zip(jaxprs_in_params(first.params), jaxprs_in_params(second.params))
    return Growth(max([rank, *constants]), dict(constants), square, max(pairs, square))
