"""Rules for values with two time axes.

Such a value is left alone until one axis is summed away. If only a band around the diagonal counts in that
sum, the value is rebuilt as an ordinary signal, with the band's width in place of that axis.
"""

from collections.abc import Sequence

from jpulse._convert.graph.nodes import Wire
from jpulse._convert.graph.operations import operation
from jpulse._convert.graph.ops import Framewise, identity
from jpulse._convert.graph.primitives import REDUCTIONS
from jpulse._convert.refusal import Refusal, needs_whole_signal
from jpulse._convert.rules import assumptions, softmax
from jpulse._convert.rules.banded import REPAIR, Banded
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.operands import Operand
from jpulse._convert.rules.reach import Roles, assumptions_of, band_of
from jpulse._convert.rules.values import Equation


def postpone(lowering: Lowering, equation: Equation) -> list[Refusal]:
    """Its results can only be used by way of `eliminate`."""
    return [Refusal("its result has two time axes", REPAIR)] * len(equation.outputs)


def eliminate(lowering: Lowering, equation: Equation) -> list[Wire]:
    """An equation that takes a value with two time axes and gives one with fewer."""
    squares, out = [x for x in equation.inputs if len(x.axes) > 1], equation.outputs[0]
    square = squares[0]
    if equation.name == "dot_general":
        product = Operand(equation, equation.inputs.index(square))
        summed: Sequence[int] = product.contracted
    else:
        summed = equation.params["axes"] if equation.name in REDUCTIONS else ()
    keys = [axis for axis in square.axes if axis in summed]
    if len(squares) > 1 or len(square.axes) > 2 or len(keys) != 1 or len(out.axes) != 1:
        raise needs_whole_signal("it takes a value with two time axes", REPAIR)
    roles = Roles(sum(square.axes) - keys[0], keys[0])
    neutral = identity("sum" if equation.name == "dot_general" else equation.name, square.dtype)
    banded = Banded(lowering, band_of(square, roles, neutral))
    if equation.name != "dot_general":
        wire = banded.within_signal(square, roles, neutral)
        result = lowering.signal(Framewise(operation(equation.eqns)), [wire], out.type(), out.sizes(out.axis))
        maximum = lowering.value(result) if equation.name == "reduce_max" else None
        assumptions.check(lowering, result, assumptions_of(square, roles, maximum))
        return [result]
    if len(summed) > 1:
        raise Refusal("it sums over time and another axis at once", "sum over one axis at a time")
    if matched := softmax.attention(banded, product, roles):
        return [matched]
    result = banded.weighted_sum(product, roles)
    assumptions.check(lowering, result, assumptions_of(square, roles))
    return [result]
