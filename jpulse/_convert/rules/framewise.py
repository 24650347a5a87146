"""The rule for operations that treat each frame by itself."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._convert import concrete
from jpulse._convert.build import TIME, replaced, shape_of
from jpulse._convert.graph import Type, Wire, upstream
from jpulse._convert.lowering import Lowering
from jpulse._convert.nodes.framewise import Framewise
from jpulse._convert.nodes.positions import FirstFrame
from jpulse._convert.operations import ELEMENTWISE, Operation, operation
from jpulse._convert.refusal import Refusal, needs_whole_signal, no_rule, varies
from jpulse._convert.values import Equation, Value

REDUCTIONS = frozenset(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor"))

# Where these change or remove the time axis, its size shows it.
_SHOWN_BY_SIZE = frozenset(
    """
    argmax argmin bitcast_convert_type broadcast_in_dim device_put dot_general iota optimization_barrier
    reduce sharding_constraint squeeze stack tile transpose unstack
    """.split()
)
_MATRICES = ("cholesky", "eig", "eigh", "householder_product", "lu", "qr", "svd", "triangular_solve", "geqrf")

# From the parameters and an operand's rank, the axes along which a primitive mixes entries.
_MIXED_AXES: dict[str, Callable[[dict[str, Any], int], Iterable[int]]] = {
    **dict.fromkeys(ELEMENTWISE | REDUCTIONS | _SHOWN_BY_SIZE, lambda params, rank: ()),
    **dict.fromkeys(_MATRICES, lambda params, rank: (rank - 2, rank - 1)),
    "lu_pivots_to_permutation": lambda params, rank: (rank - 1,),
    "rev": lambda params, rank: params["dimensions"],
    "sort": lambda params, rank: (params["dimension"],),
    "top_k": lambda params, rank: (params.get("axis", -1) % rank,),
    "fft": lambda params, rank: range(rank - len(params["fft_lengths"]), rank),
}

_REPAIRS = {
    "rev": "leave time running forwards",
    "fft": "cut the signal into frames first and transform each, or filter with jnp.convolve",
}


def framewise(lowering: Lowering, equation: Equation) -> list[Wire]:
    """The rule for any primitive that has no other."""
    for x in equation.inputs:
        lowering.wire(x, folded=True)
    if equation.name not in _MIXED_AXES:
        if equation.name.startswith("random_"):
            repair = "turn dropout off, or pass the noise as a streamed argument"
            raise Refusal("it draws random numbers for the whole signal at once", repair)
        raise no_rule("on a signal it")
    signals = [x for x in equation.inputs if x.axes]
    if any(x.axis in _MIXED_AXES[equation.name](equation.params, len(x.shape)) for x in signals):
        repair = _REPAIRS.get(equation.name, "apply it along another axis, or to frames cut from the signal")
        refusal = needs_whole_signal("it works along the whole time axis", repair)
        # `jnp.convolve` flips the signal rather than the kernel for as long as it is the shorter.
        refusal.provisional = equation.name == "rev"
        raise refusal
    return each_frame(lowering, equation)


def select(lowering: Lowering, equation: Equation) -> list[Wire]:
    """A known mask can hide frames that were rolled in from the end."""
    (wire,), (which, *cases) = framewise(lowering, equation), equation.inputs
    if (frames := wire.node.unknowable) and which.known and which.axes and which.fold == 1:
        picks = [np.moveaxis(array, which.axis, 0)[:frames] for _, array in concrete.samples(which)]
        counts = [lowering.wire(x).node.unknowable for x in cases]
        if not any((pick[:count] == case).any() for pick in picks for case, count in enumerate(counts)):
            wire.node.unknowable = 0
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
        function = _across_folds(function, inputs, equation.outputs, fold)
    results = iter(
        lowering.signals(Framewise(function), wires, [x.type() for x in outputs], [n // fold for n in sizes])
    )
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


def _across_folds(
    inner: Operation, inputs: Sequence[Value], outputs: Sequence[Value], fold: int
) -> Operation:
    """Merges each operand's fold with its time axis, as the equation has them, and keeps the signals."""
    merged = [replaced(x.shape, x.axis, -1) if x.axes else None for x in inputs]
    types = [x.type() if x.axes else None for x in outputs]

    def function(frames: int, *arrays: jax.Array) -> list[jax.Array]:
        operands = [x if shape is None else jnp.reshape(x, shape) for x, shape in zip(arrays, merged)]
        results = inner.function(frames * fold, *operands)
        return [y.reshape(kind.of(frames).shape) for y, kind in zip(results, types) if kind]

    return Operation(inner.name, (inner, fold), function)
