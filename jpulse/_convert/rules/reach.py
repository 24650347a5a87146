"""Finds the band outside which a value with two time axes, such as attention scores, has no effect."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jpulse._convert.graph.ops import Band
from jpulse._convert.graph.primitives import ELEMENTWISE, LAYOUT
from jpulse._convert.refusal import Refusal
from jpulse._convert.rules import concrete, proofs, sampling
from jpulse._convert.rules.assumptions import Assumption, Term
from jpulse._convert.rules.memo import memoized
from jpulse._convert.rules.staircase import irregular, staircase
from jpulse._convert.rules.values import Equation, Value

# A score at least this low counts as masked. If it is finite, the stream checks that the others stay clear.
MASKED = -1e3

PAST, FUTURE = 0, 1


class Roles(NamedTuple):
    """Which time axis of a value stays, and which is summed over."""

    query: int
    key: int

    def of_operand(self, equation: Equation, x: Value) -> "Roles":
        """The roles in an operand that has both axes."""
        if equation.name == "transpose":
            return Roles(*(equation.params["permutation"][axis] for axis in self))
        return Roles(*x.axes[:: 1 if self.query < self.key else -1])


@dataclasses.dataclass(frozen=True)
class Far:
    """What a value holds far to one side of the diagonal.

    Attributes:
        value: the number there.
        bounds: for each trace and query, how many keys from that side inwards hold it. Empty if all do.
        terms: values that are added to that number.
        assumptions: it holds that number only if these hold.
    """

    value: Any
    bounds: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    terms: tuple[Term, ...] = ()
    assumptions: tuple[Assumption, ...] = ()

    @property
    def is_masked(self) -> bool:
        return self.value.dtype != bool and bool(self.value.real <= MASKED)

    @property
    def extent(self) -> float:
        """How much of the value it covers, for choosing among several."""
        return float(np.mean(self.bounds[min(self.bounds)])) if self.bounds else np.inf


def matrices(value: Value, roles: Roles) -> list[tuple[int, np.ndarray]]:
    """A known value's contents in each trace, as `[..., query, key]` with broadcast axes left at size 1."""
    listed = []
    for trace, array in sampling.samples(value):
        small = np.moveaxis(concrete.compact(array), roles, (-2, -1))
        listed.append(
            (trace, np.broadcast_to(small, (*small.shape[:-2], *(array.shape[axis] for axis in roles))))
        )
    return listed


def _from_contents(value: Value, roles: Roles) -> list[Far | None]:
    sides, listed = [], matrices(value, roles)
    for corner, inwards in (((-1, 0), 1), ((0, -1), -1)):
        entries = np.unique(listed[0][1][..., corner[0], corner[1]])
        bounds = {}
        for trace, matrix in listed if len(entries) == 1 else ():
            differs = (matrix != entries[0]).any(tuple(range(matrix.ndim - 2)))[:, ::inwards]
            bounds[trace] = np.where(differs.any(1), differs.argmax(1), differs.shape[1])
        sides.append(Far(np.asarray(entries[0]), bounds) if bounds else None)
    return sides


def _from_proof(value: Value, roles: Roles, side: int) -> Far | None:
    """Bounds that follow from the expression alone, for a value that follows no pattern inside them."""
    if not (found := proofs.reach(value, value.axes.index(roles[side]), sampling.shown(value))):
        return None
    (number, distance), rates = found, [proofs.rate_of(value, axis) for axis in roles]
    ratio: Fraction = rates[1] / rates[0]
    edge, bounds = rates[1] * distance * (1 if side == FUTURE else -1), {}
    for trace in reversed(concrete.affordable(value)):
        queries, keys = (value.shapes[trace][axis] for axis in roles)
        over = ratio.denominator * edge.denominator
        last = np.arange(queries) * int(ratio * over) + int(edge * over)
        bounds[trace] = np.clip(last // over + 1 if side == PAST else keys + -last // over, 0, keys)
    return Far(np.asarray(number).astype(value.dtype), bounds)


def far(value: Value, roles: Roles, side: int) -> Far | None:
    """What it holds far in the `PAST` or in the `FUTURE`, if that is known."""
    if (scalar := sampling.scalar(value)) is not None:
        return Far(scalar)
    if len(value.axes) != 2:
        return None
    return memoized(value.facts, ("far", roles, side), lambda: _far(value, roles, side))


def _far(value: Value, roles: Roles, side: int) -> Far | None:
    equation = value.equation
    is_moved = equation and equation.name in LAYOUT and len(equation.inputs[0].axes) == 2
    try:
        if value.known and _is_shown(value, roles, side) and not (is_moved and _keeps_time(value)):
            return memoized(value.facts, ("sides", roles), lambda: _from_contents(value, roles))[side]
    except Refusal:
        return None
    if equation is None:
        return None
    operands = [
        far(x, roles.of_operand(equation, x) if len(x.axes) == 2 else roles, side) for x in equation.inputs
    ]
    found = _through(equation, operands) if not is_moved or _keeps_time(value) else None
    return found or (_from_proof(value, roles, side) if value.known else None)


def _is_shown(value: Value, roles: Roles, side: int) -> bool:
    return proofs.is_table(value) or proofs.settles(
        value, value.axes.index(roles[side]), sampling.shown(value)
    )


def _keeps_time(value: Value) -> bool:
    """Whether a rearrangement leaves the sizes of the time axes as they are."""
    assert value.equation is not None
    sizes = lambda x: sorted(x.sizes(axis) for axis in x.axes)
    return sizes(value) == sizes(value.equation.inputs[0])


def _wherever_all(value: Any, parts: Sequence[Far], **changes: Any) -> Far:
    """`value`, wherever each of `parts` holds its own."""
    bounded = [part.bounds for part in parts if part.bounds]
    traces = [
        trace for trace in (bounded[0] if bounded else ()) if all(trace in bounds for bounds in bounded)
    ]
    bounds = {trace: np.min([bounds[trace] for bounds in bounded], axis=0) for trace in traces}
    joined = lambda name: tuple(dict.fromkeys(x for part in parts for x in getattr(part, name)))
    return Far(
        np.asarray(value), bounds, **({name: joined(name) for name in ("terms", "assumptions")} | changes)
    )


def _through(equation: Equation, operands: Sequence[Far | None]) -> Far | None:
    name, dtype = equation.name, equation.outputs[0].dtype
    first, given = operands[0] if operands else None, [x for x in operands if x]
    widest = lambda options: max(options, key=lambda x: x.extent, default=None)
    if name in (*LAYOUT, "copy", "stop_gradient"):
        return first
    if name == "select_n":
        branches = [operands[1 + int(first.value)]] if first else operands[1:]
        known = [x for x in branches if x]
        alike = all(x.is_masked for x in known) or all(x.value == known[0].value for x in known)
        if len(known) < len(branches) or not alike:
            return None
        return _wherever_all(max(x.value for x in known), [*known, *([first] if first else [])])
    absorbing = {"mul": 0, "and": 0, "or": True if dtype == np.bool_ else None, "div": 0}.get(name)
    if best := widest(
        x for x in operands[: 1 if name == "div" else 2] if x and x.value == absorbing and not x.terms
    ):
        return _wherever_all(best.value.astype(dtype), [best])
    if name in ("add", "sub") and (found := _masked_sum(equation, operands)):
        return found
    if name == "exp" and first and first.is_masked:
        # From this far below zero, an exponential is exactly zero.
        margin = 1 - float(np.log(float(jnp.finfo(dtype).smallest_subnormal)))
        new = [Assumption(float(first.value), margin, first.terms)] if np.isfinite(first.value) else []
        return _wherever_all(np.zeros((), dtype), [first], terms=(), assumptions=(*first.assumptions, *new))
    if name not in ELEMENTWISE or len(given) < len(operands):
        return None
    number = concrete.apply(equation.eqns[0], [x.value for x in given])[0]
    if not (rough := [x for x in given if x.terms]) or name == "convert_element_type":
        return _wherever_all(number, given)
    if len(rough) == 1 and (name == "mul" or (name == "div" and rough[0] is first)):
        (other,) = (float(x.value) for x in given if x is not rough[0])
        factor = other if name == "mul" else 1 / other if other else np.inf
        return _wherever_all(number, given, terms=tuple((x, own * factor) for x, own in rough[0].terms))
    return None


def _masked_sum(equation: Equation, operands: Sequence[Far | None]) -> Far | None:
    """A sum with a masked score in it is that score, and a further term."""
    sign = -1.0 if equation.name == "sub" else 1.0
    places = [i for i, x in enumerate(operands[: 1 if sign < 0 else 2]) if x and x.is_masked]
    if not places or (sign < 0 and operands[1] and operands[1].is_masked):
        return None
    place = max(places, key=lambda i: (operands[i].extent, -float(operands[i].value)))  # type: ignore[union-attr]
    best = operands[place]
    assert best is not None
    return _wherever_all(best.value, [best], terms=(*best.terms, (equation.inputs[1 - place], sign)))


def assumptions_of(value: Value, roles: Roles, maximum: Value | None = None) -> list[Assumption]:
    """What must hold for `band_of` to be right. No masked score may beat a `maximum` over the band."""
    assumptions: list[Assumption] = []
    for side in filter(None, (far(value, roles, PAST), far(value, roles, FUTURE))):
        assumptions += side.assumptions
        if maximum is not None and side.is_masked and np.isfinite(side.value):
            assumptions.append(Assumption(float(side.value), 0, (*side.terms, (maximum, -1.0))))
    return list(dict.fromkeys(assumptions))


def band_of(value: Value, roles: Roles, neutral: Any) -> Band:
    """The band outside which `value` holds `neutral`, or any masked score if that is minus infinity."""
    is_neutral = lambda x: (
        x and x.bounds and (x.is_masked if neutral == -np.inf else x.value == neutral and not x.terms)
    )
    past, future = far(value, roles, PAST), far(value, roles, FUTURE)
    repair = "mask it to a bounded window, or use jpulse.attention, or jnp.cumsum for a running sum"
    for side, which in ((future, "later"), (past, "earlier")):
        if not is_neutral(side):
            raise Refusal(f"a frame meets {which} frames however distant they are", repair, provisional=True)
    assert past and future
    sizes = value.sizes(roles.key)
    traces = sorted(past.bounds.keys() & future.bounds.keys(), reverse=True)
    edges = {t: np.stack([past.bounds[t], sizes[t] - future.bounds[t]], 1) for t in traces}
    is_finite = any(x.assumptions or (x.is_masked and np.isfinite(x.value)) for x in (past, future))
    if is_finite and any((x[:, 0] >= x[:, 1]).any() for x in edges.values()):
        raise Refusal(
            "a frame may see no key at all, and a finite mask then spreads its weight over the whole signal",
            "mask with -inf, or let each frame see itself",
        )
    trace, longest = next(iter(edges.items()))
    inside = np.flatnonzero(
        (longest[:, 0] > 0) & (longest[:, 0] < longest[:, 1]) & (longest[:, 1] < sizes[trace])
    )
    stairs = staircase(longest[inside[0] : inside[-1] + 1]) if len(inside) else None
    if stairs is None or stairs.step[0] != stairs.step[1] or stairs.step[0] <= 0:
        raise Refusal("its mask is no band of bounded width", repair, provisional=True)
    rows = stairs(np.arange(stairs.period) - inside[0])
    band = Band(
        stairs.period, int(stairs.step[0]), int(rows[:, 0].min()), int(rows[:, 1].max() - rows[:, 0].min())
    )
    for rows in edges.values():
        start, seeing = band.start(np.arange(len(rows))), rows[:, 0] < rows[:, 1]
        if (seeing & ((rows[:, 0] < start) | (rows[:, 1] > start + band.width))).any():
            raise irregular("its mask")
    return band


def table_of(value: Value, roles: Roles, band: Band) -> np.ndarray:
    """One period of what a known value holds within the band: `[..., band.queries, band.width]`."""
    if ("table", roles, band) not in value.facts:
        table = None
        for _, matrix in matrices(value, roles):
            queries = np.arange(matrix.shape[-2])
            keys = band.start(queries)[:, None] + np.arange(band.width)
            exists = (keys >= 0) & (keys < matrix.shape[-1])
            held = matrix[..., queries[:, None], keys.clip(0, matrix.shape[-1] - 1)]
            if table is None:
                whole = np.flatnonzero(exists.all(1))
                if len(whole) < 2 * band.queries:
                    raise irregular("its mask")
                first = -(-whole[0] // band.queries) * band.queries
                table = held[..., first : first + band.queries, :]
            expected = table[..., queries % band.queries, :]
            if (exists & (held != expected) & ((held == held) | (expected == expected))).any():
                raise irregular("a mask or bias")
        value.facts["table", roles, band] = table
    return value.facts["table", roles, band]
