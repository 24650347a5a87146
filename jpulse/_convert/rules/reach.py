"""Finds the band outside which a value with two time axes, such as attention scores, has no effect."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jpulse._convert import concrete, patterns
from jpulse._convert.nodes.attention import Band
from jpulse._convert.operations import ELEMENTWISE
from jpulse._convert.refusal import Refusal
from jpulse._convert.values import Equation, Value

# A score at least this low counts as masked: its exponential vanishes beside that of any ordinary score.
MASKED = -5e3

LAYOUT = ("transpose", "broadcast_in_dim", "reshape", "squeeze")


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
        rough: it is that number plus an ordinary score.
        soft: it is zero only beside a key that is not masked.
        partial: the data may mask further keys.
    """

    value: Any
    bounds: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    rough: bool = False
    soft: bool = False
    partial: bool = False

    @property
    def is_masked(self) -> bool:
        return self.value.dtype != bool and bool(self.value.real <= MASKED)

    @property
    def extent(self) -> float:
        return float(np.sum(next(iter(self.bounds.values()), np.inf)))


def matrices(value: Value, roles: Roles) -> list[tuple[int, np.ndarray]]:
    """A known value's contents in each trace, as `[..., query, key]` with broadcast axes left at size 1."""
    listed = []
    for trace, array in concrete.samples(value):
        small = np.moveaxis(concrete.compact(array), roles, (-2, -1))
        listed.append(
            (trace, np.broadcast_to(small, (*small.shape[:-2], *(array.shape[axis] for axis in roles))))
        )
    return listed


def _known(value: Value, roles: Roles) -> tuple[Far | None, Far | None]:
    sides, listed = [], matrices(value, roles)
    for corner, inwards in (((-1, 0), 1), ((0, -1), -1)):
        entries = np.unique(listed[0][1][..., corner[0], corner[1]])
        bounds = {}
        for trace, matrix in listed if len(entries) == 1 else ():
            differs = (matrix != entries[0]).any(tuple(range(matrix.ndim - 2)))[:, ::inwards]
            bounds[trace] = np.where(differs.any(1), differs.argmax(1), differs.shape[1])
        sides.append(Far(np.asarray(entries[0]), bounds) if bounds else None)
    return sides[0], sides[1]


def far(value: Value, roles: Roles) -> tuple[Far | None, Far | None]:
    """What it holds far in the past and far in the future, where that is known."""
    if (scalar := concrete.scalar(value)) is not None:
        return Far(scalar), Far(scalar)
    if len(value.axes) != 2:
        return None, None
    if ("far", roles) not in value.facts:
        equation = value.equation
        if value.known and not (equation and equation.name in LAYOUT and len(equation.inputs[0].axes) == 2):
            sides = _known(value, roles)
        elif equation is None:
            sides = None, None
        else:
            operands = [
                far(x, roles.of_operand(equation, x) if len(x.axes) == 2 else roles) for x in equation.inputs
            ]
            past, future = (_through(equation, side) for side in zip(*operands))
            sides = past, future
        value.facts["far", roles] = sides
    return value.facts["far", roles]


def _wherever_all(value: Any, parts: Sequence[Far], **flags: bool) -> Far:
    """`value`, wherever each of `parts` holds its own."""
    bounded = [part.bounds for part in parts if part.bounds]
    traces = [
        trace for trace in (bounded[0] if bounded else ()) if all(trace in bounds for bounds in bounded)
    ]
    bounds = {trace: np.min([bounds[trace] for bounds in bounded], axis=0) for trace in traces}
    inherited = {name: any(getattr(part, name) for part in parts) for name in ("rough", "soft", "partial")}
    return Far(np.asarray(value), bounds, **(inherited | flags))


def _through(equation: Equation, operands: Sequence[Far | None]) -> Far | None:
    name, dtype, first = equation.name, equation.outputs[0].dtype, operands[0]
    given = [x for x in operands if x]
    widest = lambda options: max(options, key=lambda x: x.extent, default=None)
    if name in (*LAYOUT, "copy", "stop_gradient"):
        return first
    if name == "select_n":
        branches = [operands[1 + int(first.value)]] if first else operands[1:]
        known = [x for x in branches if x]
        alike = all(x.is_masked for x in known) or all(x.value == known[0].value for x in known)
        if len(known) < len(branches) or not alike:
            return None
        flags = {} if first or any(x.soft for x in known) else {"partial": True}
        return _wherever_all(max(x.value for x in known), [*known, *([first] if first else [])], **flags)
    absorbing = {"mul": 0, "and": 0, "or": True if dtype == np.bool_ else None, "div": 0}.get(name)
    if best := widest(
        x for x in operands[: 1 if name == "div" else 2] if x and x.value == absorbing and not x.rough
    ):
        return _wherever_all(
            best.value.astype(dtype), [best], partial=best.partial or not (len(given) == 2 or best.soft)
        )
    if name in ("add", "sub"):
        options = [x for x in operands[: 1 if name == "sub" else 2] if x and x.is_masked]
        raised = name == "sub" and operands[1] and operands[1].is_masked
        if (best := widest(options)) and not raised:
            return _wherever_all(best.value, [best], rough=True)
    if name == "exp" and first and first.is_masked:
        return _wherever_all(np.zeros((), dtype), [first], rough=False, soft=bool(np.isfinite(first.value)))
    keeps_rough = name == "convert_element_type" or (
        name in ("mul", "div") and not any(x.bounds for x in given[1:])
    )
    if (
        name in ELEMENTWISE
        and len(given) == len(operands)
        and (keeps_rough or not any(x.rough for x in given))
    ):
        return _wherever_all(concrete.apply(equation.eqns[0], [x.value for x in given])[0], given)
    return None


def band_of(value: Value, roles: Roles, neutral: Any) -> Band:
    """The band outside which `value` holds `neutral`, or any masked score if that is minus infinity."""
    is_neutral = lambda x: (
        x and x.bounds and (x.is_masked if neutral == -np.inf else x.value == neutral and not x.rough)
    )
    past, future = far(value, roles)
    repair = "mask it to a bounded window, or use jpulse.attention, or jnp.cumsum for a running sum"
    for side, which in ((future, "later"), (past, "earlier")):
        if not is_neutral(side):
            raise Refusal(f"a frame meets {which} frames however distant they are", repair, provisional=True)
    assert past and future
    sizes = value.sizes(roles.key)
    edges = {
        t: np.stack([past.bounds[t], sizes[t] - future.bounds[t]], 1)
        for t in past.bounds
        if t in future.bounds
    }
    may_be_blind = past.partial or future.partial or any((x[:, 0] >= x[:, 1]).any() for x in edges.values())
    if (past.soft or future.soft) and may_be_blind:
        raise Refusal(
            "a frame may see no key at all, and a finite mask then spreads its weight over the whole signal",
            "mask with -inf, or let each frame see itself",
        )
    trace, longest = next(iter(edges.items()))
    inside = np.flatnonzero(
        (longest[:, 0] > 0) & (longest[:, 0] < longest[:, 1]) & (longest[:, 1] < sizes[trace])
    )
    stairs = patterns.staircase(longest[inside[0] : inside[-1] + 1]) if len(inside) else None
    if stairs is None or stairs.step[0] != stairs.step[1] or stairs.step[0] <= 0:
        raise Refusal("its mask is no band of bounded width", repair, provisional=True)
    rows = stairs(np.arange(stairs.period) - inside[0])
    band = Band(
        stairs.period, int(stairs.step[0]), int(rows[:, 0].min()), int(rows[:, 1].max() - rows[:, 0].min())
    )
    for rows in edges.values():
        start, seeing = band.start(np.arange(len(rows))), rows[:, 0] < rows[:, 1]
        if (seeing & ((rows[:, 0] < start) | (rows[:, 1] > start + band.width))).any():
            raise patterns.irregular("its mask")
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
                    raise patterns.irregular("its mask")
                first = -(-whole[0] // band.queries) * band.queries
                table = held[..., first : first + band.queries, :]
            expected = table[..., queries % band.queries, :]
            if (exists & (held != expected) & ((held == held) | (expected == expected))).any():
                raise patterns.irregular("a mask or bias")
        value.facts["table", roles, band] = table
    return value.facts["table", roles, band]
