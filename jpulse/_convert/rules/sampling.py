"""Gives rules the contents of known values, once it is safe to conclude from them."""

from collections.abc import Iterator

import numpy as np

from jpulse._convert.refusal import Refusal
from jpulse._convert.rules import concrete, proofs
from jpulse._convert.rules.staircase import irregular
from jpulse._convert.rules.values import Value

# Past this, a float32 count is too coarse for the whole-signal function itself to keep to a pattern.
_MOST_FRAMES_IN_FLOATS = 2**21


def samples(value: Value) -> Iterator[tuple[int, np.ndarray]]:
    """The contents of a known value in the traces that together show all that it ever holds, longest first.

    With two time axes, that is so only near the diagonal.
    """
    if not value.varies:
        array = concrete.evaluate(value, 0)
        return ((trace, array) for trace in reversed(range(len(value.shapes))))
    if "traces" not in value.facts:
        value.facts["traces"] = _telling_traces(value)
    return ((trace, concrete.evaluate(value, trace)) for trace in reversed(value.facts["traces"]))


def shown(value: Value) -> int:
    """The length of the longest trace in which rules look at a value whose pattern is proved."""
    return value.family.lengths[_without_rungs(value)[-1]]


def _without_rungs(value: Value) -> list[int]:
    traces, family = concrete.affordable(value), value.family
    return [trace for trace in traces if family.lengths[trace] not in family.rungs] or traces


def _telling_traces(value: Value) -> list[int]:
    traces, family = concrete.affordable(value), value.family
    site = value.equation.site if value.equation else None
    if value.arrays is None:
        parts = [proofs.steady(x, shown(value)) for x in _columns(value)]
        if value.axes and all(x.period and not x.sampled for x in parts):
            return _without_rungs(value)
        if len(value.axes) > 1 and not all(x.period for x in parts):
            raise irregular("a mask or bias")
        if len(value.axes) == 1 and concrete.passes_through_floats(value):
            is_coarse = lambda trace: value.shapes[trace][value.axis] > _MOST_FRAMES_IN_FLOATS
            traces = [trace for trace in traces if trace in _without_rungs(value) or not is_coarse(trace)]
        if any(proofs.steady(x, family.lengths[traces[-1]]).crosses for x in _columns(value)):
            raise Refusal(
                "an index, a mask or a constant changes at some position or length that no trace reaches",
                "make it regular, or apply the change with jnp.where on the signal itself",
                site,
                provisional=True,
            )
        if not value.axes and not any(x.sampled for x in parts):
            return traces
    if value.axes or value.equation:
        family.sampled.add(site)
    return traces


def _columns(value: Value) -> list[Value]:
    """The parts of an index array, which each follow a pattern of their own."""
    joined = value.made_by("concatenate")
    return list(joined.inputs) if joined and joined.params["dimension"] not in value.axes else [value]


def scalar(value: Value) -> np.ndarray | None:
    """The one number that fills a known value at every length, if there is one."""
    if not value.known:
        return None
    if "scalar" not in value.facts:
        source = value
        while (equation := source.made_by(*concrete.MOVES)) and source.axes:
            source = equation.inputs[0]
        value.facts["scalar"] = None if source.axes and source.arrays is None else _only_entry(source)
    return value.facts["scalar"]


def _only_entry(value: Value) -> np.ndarray | None:
    entry = None
    for _, array in samples(value) if value.varies else [(0, concrete.evaluate(value, 0))]:
        if array.size:
            array = concrete.compact(array)
            entry = np.asarray(array.flat[0]) if entry is None else entry
            if not np.all((array == entry) | ((array != array) & (entry != entry))):
                return None
    return entry
