"""Rules for updates: overlap-add, interleaving, and changes to one stretch of a signal."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.graph.evaluation import Call, evaluate
from jpulse._convert.graph.nodes import Wire
from jpulse._convert.graph.operations import Operation, operation
from jpulse._convert.graph.ops import identity
from jpulse._convert.graph.pieces import TIME
from jpulse._convert.graph.windows import Scatter
from jpulse._convert.jaxprs import Contents
from jpulse._convert.refusal import Refusal, needs_whole_signal, varies
from jpulse._convert.rules.builder import replaced, shape_of
from jpulse._convert.rules.edges import from_start, join, known_starts
from jpulse._convert.rules.framewise import each_frame, each_frame_or_fixed
from jpulse._convert.rules.indices import TimeIndices
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.staircase import irregular
from jpulse._convert.rules.values import Equation, Value

# How each scatter joins its operand with what it would make of an array of identities.
COMBINERS: dict[str, Callable[..., Any] | None] = {
    "scatter": None,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.add,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}


def dynamic_update_slice(lowering: Lowering, equation: Equation) -> list[Wire]:
    x, update, *indices = equation.inputs
    if not x.axes or update.axes not in ((), x.axes):
        raise varies("the size of the update")
    extents, rest = update.sizes(x.axis), [update, *from_start(lowering, indices, x.axis)]
    if extents == x.sizes(x.axis):
        return each_frame(lowering, equation, [x, *rest])
    return [_in_stretch(lowering, equation, known_starts(x, indices[x.axis], extents), extents, rest, update)]


def _in_stretch(
    lowering: Lowering,
    equation: Equation,
    starts: Sequence[int],
    extents: Sequence[int],
    rest: Sequence[Value],
    whole: Value | None,
) -> Wire:
    """Applies the equation to one stretch of its first operand. `whole` may replace all of the stretch."""
    x = equation.inputs[0]
    wire, sizes, ends = lowering.wire(x), x.sizes(x.axis), np.add(starts, extents).tolist()
    cut = lambda starts, ends: lowering.value(lowering.cut(wire, starts, ends))
    stretch = Value([replaced(shape, x.axis, n) for shape, n in zip(x.shapes, extents)], x.dtype)
    if whole and not whole.axes and not stretch.axes and np.prod(whole.shape) == np.prod(stretch.shape):
        whole = lowering.value(lowering.reshape(lowering.wire(whole), stretch.shape))
    if whole is None or whole.shapes != stretch.shapes:
        changed = Equation(equation.eqns, equation.inputs, equation.site, [stretch])
        whole = lowering.value(each_frame_or_fixed(lowering, changed, [cut(starts, ends), *rest])[0])
    return join(lowering, [cut([0] * len(sizes), starts), whole, cut(ends, sizes)], x.axis)


def scatter(lowering: Lowering, equation: Equation) -> list[Wire]:
    (x, indices, update), numbers = equation.inputs, equation.params["dimension_numbers"]
    if not x.axes:
        lowering.wire(update)
        raise needs_whole_signal(
            "it gathers all frames into one array", "use lax.scan to keep a running result"
        )
    if x.axis in numbers.operand_batching_dims:
        return each_frame(lowering, equation)
    sizes, dropped = x.sizes(x.axis), (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windowed = [axis for axis in range(len(x.shape)) if axis not in dropped]
    extents = (
        update.sizes(numbers.update_window_dims[windowed.index(x.axis)])
        if x.axis in windowed
        else [1] * len(sizes)
    )
    if x.axis not in numbers.scatter_dims_to_operand_dims:
        if extents == sizes:
            return each_frame(lowering, equation)
        return [_in_stretch(lowering, equation, [0] * len(sizes), extents, [indices, update], None)]
    time = TimeIndices(lowering, indices, numbers.scatter_dims_to_operand_dims.index(x.axis))
    if indices.axes:
        if set(extents) == {1} and time.count_frames(sizes):
            return each_frame(lowering, equation, [x, time.within_chunk(), update])
        return [_along_time(lowering, equation, time, extents)]
    starts, ends = ([int(pick(time.places[t])) for t in sorted(time.places)] for pick in (np.min, np.max))
    if len(starts) < len(sizes) or min(starts) < 0 or np.any(np.add(ends, extents) > sizes):
        raise varies("whether its indices are in range")
    replaces = (
        equation.name == "scatter" and equation.params["update_jaxpr"] is None and indices.shape == (1,)
    )
    if len({*np.add(ends, extents)}) == 1 and not update.axes and (starts[0] or not replaces):
        return [_near_start(lowering, equation, ends[0] + extents[0], time.from_zero([0] * len(sizes)))]
    extents, rest = (np.add(ends, extents) - starts).tolist(), [time.from_zero(starts), update]
    return [_in_stretch(lowering, equation, starts, extents, rest, update if replaces else None)]


def _near_start(lowering: Lowering, equation: Equation, frames: int, indices: Value) -> Wire:
    """An update of the first frames, made as they pass rather than once all have come."""
    x = equation.inputs[0]
    shape, sizes = replaced(x.shape, x.axis, TIME), x.sizes(x.axis)

    def placed(updates: Wire, neutral: np.ndarray) -> Wire:
        operands = [lowering.constant(neutral), lowering.wire(indices), updates]
        bind = operation(equation.eqns)
        head = lowering.each_frame(_onto_neutral, operands, replaced(shape, x.axis, frames), bind)
        rest = lowering.broadcast(operands[0], shape, [size - frames for size in sizes])
        return lowering.prefix(rest, frames, head)

    wire = lowering.resize(lowering.wire(x), sizes, least=frames)
    return _combined(lowering, equation, wire, placed)


def _onto_neutral(neutral: Any, indices: Any, updates: Any, shape: Any, scatter: Operation) -> Any:
    return evaluate(scatter, Call(), [jnp.broadcast_to(neutral, shape), indices, updates])[0]


def _combined(
    lowering: Lowering, equation: Equation, x: Wire, placed: Callable[[Wire, np.ndarray], Wire]
) -> Wire:
    """The scatter's result, given how to place updates in a signal that is otherwise neutral."""
    updates, combine = lowering.wire(equation.inputs[2]), COMBINERS[equation.name]
    if combine is None and equation.params["update_jaxpr"] is not None:
        raise Refusal(
            "`.at[].apply` along time has no streaming rule", "compute the new values, and use .set"
        )
    operands = [x, placed(updates, identity(equation.name, x.type.dtype))]
    if combine is not None:
        return lowering.each_frame(_combine, operands, shape_of(x), combine)
    everywhere = lowering.broadcast(
        lowering.constant(np.ones((), bool)), shape_of(updates), lowering.sizes(updates)
    )
    return lowering.each_frame(_overwrite, [*operands, placed(everywhere, np.zeros((), bool))], shape_of(x))


def _along_time(lowering: Lowering, equation: Equation, time: TimeIndices, extents: Sequence[int]) -> Wire:
    (x, _, _), (out,), combine = equation.inputs, equation.outputs, COMBINERS[equation.name]
    stairs, sizes = time.stairs(), x.sizes(x.axis)
    drops = equation.params["mode"] != lax.GatherScatterMode.CLIP and extents[0] == 1
    for trace in time.places:
        rows = time.rows(trace)
        outside = (rows < 0) | (rows + extents[trace] > sizes[trace])
        if (
            (rows != stairs(np.arange(len(rows)))).any()
            or (outside.any() and not drops)
            or len(set(extents)) > 1
        ):
            raise irregular("its index array")
        if combine is None and _rows_overlap(rows, extents[0]):
            raise Refusal(
                "it sets one frame several times, in no defined order", "use .add, or distinct indices"
            )
    indexing = time.indexing(equation)

    def placed(wire: Wire, neutral: np.ndarray) -> Wire:
        op = Scatter(Contents(stairs.rows), int(stairs.step[0]), extents[0], indexing, Contents(neutral))
        return lowering.signal(op, [lowering.stream(wire)], out.type()._replace(dtype=neutral.dtype), sizes)

    return _combined(lowering, equation, lowering.wire(x), placed)


def _rows_overlap(rows: np.ndarray, extent: int) -> bool:
    """Whether two different rows reach one frame."""
    order = np.argsort(rows, axis=None, kind="stable")
    return bool(((np.diff(rows.ravel()[order]) < extent) & (np.diff(order // rows.shape[1]) != 0)).any())


def _combine(x: Any, placed: Any, shape: Any, combine: Callable[..., Any]) -> Any:
    return combine(x, placed)


def _overwrite(x: Any, placed: Any, hit: Any, shape: Any) -> Any:
    return lax.select(hit, placed, x)
