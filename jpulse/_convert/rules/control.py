"""Rules for primitives that have bodies, and for recurrences along time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._convert.graph import independence
from jpulse._convert.graph.guard import no_derivative
from jpulse._convert.graph.independence import Kind, Mixes
from jpulse._convert.graph.nodes import Wire
from jpulse._convert.graph.operations import bodies, program
from jpulse._convert.graph.ops import Cumulative, Gate, Scan
from jpulse._convert.graph.pieces import TIME
from jpulse._convert.refusal import Refusal, needs_whole_signal
from jpulse._convert.rules import concrete, sampling
from jpulse._convert.rules.builder import shape_of
from jpulse._convert.rules.framewise import each_frame
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.values import Equation, Value
from jpulse._jax_internals import has_standard_rule, scan_counts

Results = Sequence[Wire | Value | Refusal]


def cumulative(lowering: Lowering, equation: Equation) -> Results:
    (x,), (out,) = equation.inputs, equation.outputs
    if equation.params["axis"] != x.axis:
        return each_frame(lowering, equation)
    wire, op = lowering.stream(lowering.wire(x)), Cumulative(equation.name)
    if equation.params["reverse"]:
        raise needs_whole_signal(
            "it runs backwards through time", "run it forwards, or over a bounded window"
        )
    dtype = (
        np.dtype(np.float32) if x.dtype.itemsize < 4 and jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
    )
    initial = lowering.constant(np.full(wire.type.shape, op.neutral(dtype)))
    return [lowering.signal(op, [wire, initial], out.type(), out.sizes(out.axis))]


def _kept_whole(lowering: Lowering, equation: Equation) -> Results | None:
    """The equation as one node, if its bodies treat each frame by itself."""
    try:
        for x in equation.inputs:
            lowering.wire(x, folded=True)
        given = [Kind(x.fold if x.axes else 0) for x in equation.inputs]
        kinds, fold = independence.of_equation(equation.eqns, given), max((x.fold for x in given), default=0)
        if all(not kind.is_sum and kind.fold in (0, fold) for kind in kinds):
            return each_frame(lowering, equation)
    except (Mixes, Refusal):
        pass
    return None


def _whole_or_inlined(lowering: Lowering, equation: Equation, inline: Callable[[], Results]) -> Results:
    """A node that is kept whole has only the results that are signals. The others come from its bodies."""
    kept = _kept_whole(lowering, equation)
    if kept and all(out.axes for out in equation.outputs):
        return kept
    inlined = inline()
    return (
        [wire if out.axes else x for out, wire, x in zip(equation.outputs, kept, inlined)]
        if kept
        else inlined
    )


def custom_derivative(lowering: Lowering, equation: Equation) -> Results:
    def inline() -> Results:
        results = lowering.call(bodies(equation.eqns), equation.inputs, equation.site)
        return (
            results
            if has_standard_rule(equation.eqns[0])
            else [_without_derivative(lowering, x) for x in results]
        )

    return _whole_or_inlined(lowering, equation, inline)


def _without_derivative(lowering: Lowering, x: Value) -> Value:
    if len(x.axes) > 1:
        x.facts["underivable"] = True
    elif isinstance(wire := lowering.attempt(x), Wire) and jnp.issubdtype(x.dtype, jnp.inexact):
        return x if x.known else lowering.value(underivable(lowering, wire), x)
    return x


def underivable(lowering: Lowering, wire: Wire) -> Wire:
    """The same values, but differentiating them raises."""
    return lowering.each_frame(_no_derivative, [wire], shape_of(wire))


def _no_derivative(x: jax.Array, shape: Any) -> jax.Array:
    return no_derivative(x)


def while_loop(lowering: Lowering, equation: Equation) -> Results:
    if kept := _kept_whole(lowering, equation):
        return kept
    for x in equation.inputs:
        lowering.wire(x, folded=True)
    raise Refusal(
        "its body works along time", "use lax.scan over the frames, or over a fixed number of layers"
    )


def cond(lowering: Lowering, equation: Equation) -> Results:
    (index, *operands), bodies = equation.inputs, list(zip(*equation.each("branches")))
    if (chosen := sampling.scalar(index)) is not None:
        return lowering.call(bodies[int(chosen)], operands, equation.site)

    def inline() -> Results:
        seen = lambda branch: [_gated(lowering, x, index, branch) for x in operands]
        branches = [lowering.call(body, seen(i), equation.site) for i, body in enumerate(bodies)]
        return [_chosen(lowering, index, options) for options in zip(*branches)]

    return _whole_or_inlined(lowering, equation, inline)


def _gated(lowering: Lowering, x: Value, index: Value, branch: int) -> Value:
    if (
        x.known
        or not jnp.issubdtype(x.dtype, jnp.inexact)
        or not isinstance(wire := lowering.attempt(x), Wire)
    ):
        return x
    inputs = [wire, lowering.wire(index)]
    if not x.axes:
        return lowering.value(lowering.fixed(Gate(branch), inputs, wire.type), x)
    return lowering.value(lowering.signal(Gate(branch), inputs, wire.type, lowering.sizes(wire)), x)


def _chosen(lowering: Lowering, index: Value, options: Sequence[Value]) -> Wire | Refusal:
    """All branches run, so that their states keep up, and one's result is taken."""
    return _gathered(
        lowering, lambda wires: (_select, [*wires, lowering.wire(index)], shape_of(wires[0])), options
    )


def _gathered(
    lowering: Lowering, arguments: Callable[[list[Wire]], Any], values: Sequence[Value]
) -> Wire | Refusal:
    try:
        return lowering.each_frame(*arguments([lowering.wire(x) for x in values]))
    except Refusal as refusal:
        return refusal


def _select(*operands: Any) -> Any:
    *options, index, _ = operands
    return jax.lax.select_n(index, *options)


def scan(lowering: Lowering, equation: Equation) -> Results:
    lengths, inputs, (first, count) = equation.each("length"), equation.inputs, scan_counts(equation.eqns[0])
    consts, carry, xs = inputs[:first], inputs[first : first + count], inputs[first + count :]
    if len(set(lengths)) > 1:
        return _over_time(lowering, equation, consts, carry, xs)
    return _kept_whole(lowering, equation) or _unrolled(lowering, equation, consts, carry, xs)


def _unrolled(
    lowering: Lowering,
    equation: Equation,
    consts: Sequence[Value],
    carry: Sequence[Value],
    xs: Sequence[Value],
) -> Results:
    order, turns = range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1], []
    count = len(carry)
    if not order:
        return [
            *carry,
            *[Refusal("it has no rounds", "leave the loop out")] * (len(equation.outputs) - count),
        ]
    for i in order:
        operands = [*consts, *carry, *(_element(lowering, x, i) for x in xs)]
        results = lowering.call(equation.each("jaxpr"), operands, equation.site)
        carry = results[:count]
        turns.append(results[count:])
    stack = lambda wires: (_stack, wires, (len(wires), *shape_of(wires[0])))
    return [*carry, *(_gathered(lowering, stack, ys) for ys in zip(*turns[:: order.step]))]


def _stack(*operands: Any) -> Any:
    return jnp.stack(operands[:-1])


def _element(lowering: Lowering, x: Value, i: int) -> Value:
    if x.known and not x.varies and np.prod(x.shape[1:]) <= 1:
        return lowering.constant_value([concrete.evaluate(x, 0)[i, ...]] * len(x.shapes))
    wire = lowering.wire(x)
    return lowering.value(lowering.reshape(lowering.take(wire, 0, [i]), shape_of(wire)[1:]))


def _over_time(
    lowering: Lowering,
    equation: Equation,
    consts: Sequence[Value],
    carry: Sequence[Value],
    xs: Sequence[Value],
) -> Results:
    lengths, ys = equation.each("length"), equation.outputs[len(carry) :]
    if any(x.axes for x in (*consts, *carry)) or any(x.axes != (0,) for x in (*xs, *ys)):
        raise Refusal(
            "each turn of this loop over time has a whole signal in reach",
            "pass signals to lax.scan as `xs`, and keep the carry a fixed size",
        )
    signals = [lowering.wire(x) for x in xs] or [
        lowering.broadcast(lowering.constant(np.zeros((), np.float32)), [TIME], lengths)
    ]
    if equation.params["reverse"]:
        raise needs_whole_signal("it runs backwards through time", "run it forwards, or within blocks")
    op = Scan(program(equation.each("jaxpr"), None), len(carry), counted=not xs)
    inputs = [*map(lowering.stream, signals), *map(lowering.wire, (*consts, *carry))]
    final = needs_whole_signal(
        "its last carry depends on every frame", "return the carry of each frame among the `ys`"
    )
    return [*[final] * len(carry), *lowering.signals(op, inputs, [y.type() for y in ys], lengths)]
