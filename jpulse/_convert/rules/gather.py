"""The rule for gathers: lookups, framing, and pads or shifts spelled as index arrays."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.graph.nodes import Wire
from jpulse._convert.graph.windows import Gather
from jpulse._convert.jaxprs import Contents
from jpulse._convert.refusal import Refusal, varies
from jpulse._convert.rules.framewise import each_frame, each_frame_or_fixed
from jpulse._convert.rules.indices import TimeIndices
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.staircase import Staircase, irregular
from jpulse._convert.rules.values import Equation

_FILLED = np.iinfo(np.int64).min  # Stands for an index that is out of range, and gives the fill value.


def gather(lowering: Lowering, equation: Equation) -> list[Wire]:
    (x, indices), (out,) = equation.inputs, equation.outputs
    numbers = equation.params["dimension_numbers"]
    if not x.axes or x.axis in numbers.operand_batching_dims:
        return each_frame(lowering, equation)
    wire, sizes = lowering.wire(x, folded=True), x.sizes(x.axis)
    extents = [int(slice_sizes[x.axis]) for slice_sizes in equation.each("slice_sizes")]
    if x.axis not in numbers.start_index_map:
        if extents != sizes:
            x = lowering.value(lowering.cut(lowering.wire(x), [0] * len(sizes), extents))
        return each_frame_or_fixed(lowering, equation, [x, indices])
    time = TimeIndices(lowering, indices, numbers.start_index_map.index(x.axis))
    fills = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    for trace, places in time.places.items():
        fitted = places.clip(0, sizes[trace] - extents[trace])
        time.places[trace] = np.where(places == fitted, places, _FILLED) if fills else fitted
    if not indices.axes:
        if len(time.places) < len(sizes) or any(_FILLED in places for places in time.places.values()):
            raise varies("whether its indices are in range")
        starts, ends = ([int(pick(time.places[t])) for t in range(len(sizes))] for pick in (np.min, np.max))
        piece = lowering.cut(lowering.wire(x), starts, np.add(ends, extents).tolist())
        return each_frame_or_fixed(lowering, equation, [lowering.value(piece), time.from_zero(starts)])
    if len(set(extents)) > 1:
        raise varies("the size of what it takes")
    if extents[0] == 1 and time.count_frames(sizes):
        return each_frame(lowering, equation, [x, time.within_chunk()])
    stairs, wire = time.stairs(), lowering.wire(x)
    wire, front = _padded(lowering, wire, time, stairs, extents[0], _fill_value(equation))
    op = Gather(
        Contents(stairs.rows + front), int(stairs.step[0]), extents[0], gather=time.indexing(equation)
    )
    return [lowering.signal(op, [lowering.stream(wire)], out.type(), out.sizes(out.axis))]


def _fill_value(equation: Equation) -> Any:
    value, dtype = equation.params["fill_value"], equation.outputs[0].dtype
    return np.asarray(0 if value is None and not jnp.issubdtype(dtype, jnp.inexact) else value, dtype)


def _padded(
    lowering: Lowering, wire: Wire, time: TimeIndices, stairs: Staircase, extent: int, fill: Any
) -> tuple[Wire, int]:
    """The signal padded so that the pattern holds at its ends too, and how many frames went in front."""
    sizes, front, back = lowering.sizes(wire), {}, {}  # type: ignore[var-annotated]
    for trace in time.places:
        actual, size = time.rows(trace), sizes[trace]
        regular = stairs(np.arange(len(actual)))
        early, late = regular < 0, regular + extent > size
        if (actual != regular)[~early & ~late].any() or (extent > 1 and (early | late).any()):
            raise irregular("its index array")
        from_end = np.where(actual == _FILLED, _FILLED, size - actual)
        for found, places, sources in (
            (front, -1 - regular[early], actual[early]),
            (back, regular[late] - size, from_end[late]),
        ):
            if any(
                found.setdefault(place, source) != source
                for place, source in zip(places.tolist(), sources.tolist())
            ):
                raise Refusal(
                    "its indices wrap around, so that frames at one end need those at the other",
                    "pad the signal, or clip the indices",
                    provisional=True,
                )
    in_front, behind = (_listed(found) for found in (front, back))
    if _FILLED in in_front:
        wire = lowering.prefix(wire, len(in_front), fill)
    elif in_front:
        frames = lowering.take(lowering.first(wire, max(in_front) + 1), wire.axis, in_front[::-1])
        wire = lowering.prefix(wire, len(in_front), frames)
    longer = [size + len(behind) for size in lowering.sizes(wire)]
    return lowering.resize(wire, longer, fill if _FILLED in behind else behind), len(in_front)


def _listed(found: dict[int, int]) -> tuple[int, ...]:
    """What stands at each distance from an end. Any frame will do where nothing is read."""
    if _FILLED in found.values() and len(set(found.values())) > 1:
        raise irregular("its index array")
    return tuple(found.get(place, min(found.values())) for place in range(max(found, default=-1) + 1))
