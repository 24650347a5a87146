"""Rules for primitives that have bodies, and for recurrences along time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._convert import concrete
from jpulse._convert.build import TIME, shape_of
from jpulse._convert.derivatives import bodies
from jpulse._convert.graph import Wire, upstream
from jpulse._convert.lowering import Lowering
from jpulse._convert.nodes.fixed import Apply, Constant
from jpulse._convert.nodes.framewise import Framewise
from jpulse._convert.nodes.recurrences import Cumulative, Scan
from jpulse._convert.operations import program, scan_counts
from jpulse._convert.refusal import Refusal, defining_file, is_jax, needs_whole_signal
from jpulse._convert.rules.framewise import each_frame
from jpulse._convert.values import Equation, Value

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


def _as_one_framewise(lowering: Lowering, equation: Equation, results: Sequence[Value]) -> Results | None:
    """The equation kept whole, if the `results` of its bodies show that they treat each frame by itself."""
    if any(len(x.axes) > 1 for x in (*equation.inputs, *equation.outputs, *results)):
        return None
    try:
        given = {lowering.wire(x, folded=True).node for x in equation.inputs}
        inner = upstream([lowering.wire(x, folded=True) for x in results], stop=given.__contains__)
        if all(isinstance(node.op, Framewise | Apply | Constant) for node in inner):
            return each_frame(lowering, equation)
    except Refusal:
        pass
    return None


def custom_derivative(lowering: Lowering, equation: Equation) -> Results:
    results = lowering.call(jaxprs := bodies(equation.eqns), equation.inputs, equation.site)
    if kept := _as_one_framewise(lowering, equation, results):
        return [wire if out.axes else result for out, wire, result in zip(equation.outputs, kept, results)]
    # JAX's own rules are the derivatives of their bodies. Another's may be anything.
    if equation.name == "call_hi_primitive" or is_jax(defining_file(jaxprs[0])):
        return results
    return [_without_derivative(lowering, x) for x in results]


def _without_derivative(lowering: Lowering, x: Value) -> Value:
    if len(x.axes) > 1:
        x.facts["underivable"] = True
    elif not x.known and isinstance(x.form, Wire) and x.fold == 1:
        return lowering.value(underivable(lowering, x.form))
    return x


def underivable(lowering: Lowering, wire: Wire) -> Wire:
    """The same values, but differentiating them raises."""
    return lowering.each_frame(_no_derivative, [wire], shape_of(wire))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _no_derivative(x: jax.Array, shape: Any) -> jax.Array:
    return x


@_no_derivative.defjvp
def _(shape: Any, primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "This stream has a custom_jvp or custom_vjp function in it that works along time, and its rule "
        "cannot be applied chunk by chunk. Keep custom derivatives to functions of one frame at a time."
    )


def while_loop(lowering: Lowering, equation: Equation) -> Results:
    inputs, first = equation.inputs, equation.params["cond_nconsts"]
    carry = inputs[first + equation.params["body_nconsts"] :]
    test = lowering.call(equation.each("cond_jaxpr"), [*inputs[:first], *carry], equation.site)
    body = lowering.call(equation.each("body_jaxpr"), inputs[first:], equation.site)
    if kept := _as_one_framewise(lowering, equation, [*test, *body]):
        return kept
    for x in inputs:
        lowering.wire(x, folded=True)
    raise Refusal(
        "its body works along time", "use lax.scan over the frames, or over a fixed number of layers"
    )


def cond(lowering: Lowering, equation: Equation) -> Results:
    (index, *operands), bodies = equation.inputs, list(zip(*equation.each("branches")))
    if (chosen := concrete.scalar(index)) is not None:
        return lowering.call(bodies[int(chosen)], operands, equation.site)
    branches = [lowering.call(body, operands, equation.site) for body in bodies]
    if kept := _as_one_framewise(lowering, equation, [x for results in branches for x in results]):
        return [
            wire if out.axes else _chosen(lowering, index, options)
            for out, wire, options in zip(equation.outputs, kept, zip(*branches))
        ]
    return [_chosen(lowering, index, options) for options in zip(*branches)]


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
    order, turns = range(lengths[0])[:: -1 if equation.params["reverse"] else 1], []
    for i in order:
        operands = [*consts, *carry, *(_element(lowering, x, i) for x in xs)]
        results = lowering.call(equation.each("jaxpr"), operands, equation.site)
        if i == order[0] and (kept := _as_one_framewise(lowering, equation, results)):
            return kept
        carry = results[:count]
        turns.append(results[count:])
    stack = lambda wires: (_stack, wires, (len(wires), *shape_of(wires[0])))
    return [*carry, *(_gathered(lowering, stack, ys) for ys in zip(*turns[:: order.step]))]


def _stack(*operands: Any) -> Any:
    return jnp.stack(operands[:-1])


def _element(lowering: Lowering, x: Value, i: int) -> Value:
    if x.known and not x.axes and np.prod(x.shape[1:]) <= 1:
        return lowering.constant_value(
            [concrete.evaluate(x, trace)[i, ...] for trace in range(len(x.shapes))]
        )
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
        lowering.broadcast(lowering.constant(np.zeros(())), [TIME], lengths)
    ]
    if equation.params["reverse"]:
        raise needs_whole_signal("it runs backwards through time", "run it forwards, or within blocks")
    op = Scan(program(equation.each("jaxpr"), None), len(carry), counted=not xs)
    inputs = [*map(lowering.stream, signals), *map(lowering.wire, (*consts, *carry))]
    final = needs_whole_signal(
        "its last carry depends on every frame", "return the carry of each frame among the `ys`"
    )
    return [*[final] * len(carry), *lowering.signals(op, inputs, [y.type() for y in ys], lengths)]
