"""The rule for operations that treat each frame by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jpulse._convert.graph.nodes import Type, Wire, upstream
from jpulse._convert.graph.operations import Folded, operation
from jpulse._convert.graph.ops import FirstFrame, Framewise, Product
from jpulse._convert.graph.pieces import TIME
from jpulse._convert.graph.primitives import MIXED_AXES
from jpulse._convert.refusal import Refusal, needs_whole_signal, no_rule, varies
from jpulse._convert.rules import sampling
from jpulse._convert.rules.builder import replaced, shape_of
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.values import Equation, Value

_REPAIRS = {
    "rev": "leave time running forwards",
    "fft": "cut the signal into frames first and transform each, or filter with jnp.convolve",
}


def framewise(lowering: Lowering, equation: Equation) -> list[Wire]:
    """The rule for any primitive that has no other."""
    for x in equation.inputs:
        lowering.wire(x, folded=True)
    if equation.name not in MIXED_AXES:
        if equation.name.startswith("random_"):
            repair = "turn dropout off, or pass the noise as a streamed argument"
            raise Refusal("it draws random numbers for the whole signal at once", repair)
        raise no_rule("on a signal it")
    signals = [x for x in equation.inputs if x.axes]
    if any(x.axis in MIXED_AXES[equation.name](equation.params, len(x.shape)) for x in signals):
        repair = _REPAIRS.get(equation.name, "apply it along another axis, or to frames cut from the signal")
        # `jnp.convolve` flips the signal rather than the kernel for as long as it is the shorter.
        raise needs_whole_signal(
            "it works along the whole time axis", repair, provisional=equation.name == "rev"
        )
    return each_frame(lowering, equation)


def select(lowering: Lowering, equation: Equation) -> list[Wire]:
    """A known mask can hide frames that were rolled in from the end."""
    (wire,), (which, *cases) = framewise(lowering, equation), equation.inputs
    if (frames := lowering.wrapped.get(wire.node)) and which.known and which.axes and which.fold == 1:
        picks = [np.moveaxis(array, which.axis, 0)[:frames] for _, array in sampling.samples(which)]
        counts = [lowering.wrapped.get(lowering.wire(x).node, 0) for x in cases]
        if not any((pick[:count] == case).any() for pick in picks for case, count in enumerate(counts)):
            lowering.wrapped[wire.node] = 0
    return [wire]


def empty(lowering: Lowering, equation: Equation) -> list[Wire]:
    """The rule for any result whose frames hold nothing, such as a pad of width 0 along another axis."""
    (out,) = equation.outputs
    nothing = lowering.constant(np.zeros((), out.dtype))
    return [lowering.broadcast(nothing, replaced(out.shape, out.axis, TIME), out.sizes(out.axis))]


def each_frame(lowering: Lowering, equation: Equation, inputs: Sequence[Value] | None = None) -> list[Wire]:
    """Applies an equation that is known not to mix frames, to its own inputs or to these."""
    inputs = equation.inputs if inputs is None else inputs
    wires = [lowering.wire(x, folded=True) for x in inputs]
    outputs, signals = [x for x in equation.outputs if x.axes], [x for x in inputs if x.axes]
    if not outputs:
        raise needs_whole_signal(
            "it reduces over time", "use a running form, such as jnp.cumsum, or a window"
        )
    sizes = outputs[0].sizes(outputs[0].axis)
    if any(x.sizes(x.axis) != sizes for x in (*signals, *outputs)):
        raise needs_whole_signal("it lays whole signals end to end", "repeat or join along another axis")
    fold = max((x.fold for x in signals), default=1)
    for x in outputs:
        x.fold = fold
    function = operation(equation.eqns, sizes)
    if fold > 1 or len(outputs) < len(equation.outputs):
        wires = [_refolded(lowering, x, wire, fold) for x, wire in zip(inputs, wires)]
        merged = tuple(replaced(x.shape, x.axis, -1) if x.axes else None for x in inputs)
        function = Folded(
            function, fold, merged, tuple(x.type() if x.axes else None for x in equation.outputs)
        )
    op = Product(function) if function.name == "dot_general" else Framewise(function)
    results = iter(lowering.signals(op, wires, [x.type() for x in outputs], [n // fold for n in sizes]))
    summary: Any = needs_whole_signal("this result sums up all frames", "use the results for each frame")
    return [next(results) if x.axes else summary for x in equation.outputs]


def each_frame_or_fixed(lowering: Lowering, equation: Equation, inputs: Sequence[Value]) -> list[Wire]:
    """An equation that does not mix frames, on inputs that may have lost their time axis."""
    if any(x.axes for x in inputs):
        return each_frame(lowering, equation, inputs)
    return lowering.apply(Equation(equation.eqns, inputs, equation.site, equation.outputs))


def only_frame(lowering: Lowering, wire: Wire) -> Wire | None:
    """The one frame that a signal is a broadcast of, as a fixed value."""
    nodes = upstream([wire], stop=lambda node: not node.is_signal)
    if not wire.node.generated or not all(isinstance(node.op, Framewise) for node in nodes):
        return None
    return lowering.fixed(FirstFrame(), [wire], Type(wire.type.shape, wire.type.dtype))


def _refolded(lowering: Lowering, value: Value, wire: Wire, fold: int) -> Wire:
    if not value.axes or value.fold == fold:
        return wire
    frame = only_frame(lowering, wire) if value.fold == 1 else None
    if frame is None:
        raise Refusal("its operands have batch axes merged with time in different ways", "reshape them apart")
    if any(size % fold for size in value.sizes(value.axis)):
        raise varies("how its operands line up")
    unfolded = lambda *time: (*value.shape[: value.axis], *time, *shape_of(frame)[value.axis + 1 :])
    sizes = [size // fold for size in value.sizes(value.axis)]
    return lowering.broadcast(lowering.reshape(frame, unfolded(1, 1)), unfolded(fold, TIME), sizes)
