"""Rules for `arange` and for arithmetic on it, which stays exact past the range of an int32."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jpulse._convert.graph.nodes import Wire
from jpulse._convert.graph.ops import Periodic, Position
from jpulse._convert.jaxprs import Contents
from jpulse._convert.refusal import Refusal
from jpulse._convert.rules import sampling
from jpulse._convert.rules.framewise import each_frame
from jpulse._convert.rules.lowering import Lowering, Rule
from jpulse._convert.rules.values import Equation, Value

_LAYOUT = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "copy")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "min", "max", "clamp", "sign")
_FOLDED = frozenset((*_LAYOUT, *_COMPARISONS, "add", "sub", "mul", "rem", "convert_element_type"))

# A count that is multiplied by more is a hash, and is meant to overflow.
_STEEPEST = 2**12
_LONGEST_TABLE = 2**16


def iota(lowering: Lowering, equation: Equation) -> list[Wire]:
    (out,) = equation.outputs
    if equation.params["dimension"] != out.axis:
        return each_frame(lowering, equation)
    return [lowering.signal(Position(), [], out.type(), out.sizes(out.axis))]


def applies(equation: Equation) -> bool:
    """Whether an equation might be arithmetic on positions."""
    signals = [x for x in equation.inputs if x.axes]
    return equation.name in _FOLDED and len(signals) == 1 and signals[0].known


def arithmetic(otherwise: Rule) -> Rule:
    """Folds the equation into its operand if that is a plain count."""

    def rule(lowering: Lowering, equation: Equation) -> Sequence[Wire | Value | Refusal]:
        (x,), (out,) = [x for x in equation.inputs if x.axes], equation.outputs
        wire = lowering.wire(x, folded=True)
        count, sizes = wire.node.op, x.sizes(x.axis)
        is_wide = jnp.issubdtype(x.dtype, jnp.signedinteger) and x.dtype.itemsize >= 4
        if isinstance(count, Position) and is_wide and out.axes and out.sizes(out.axis) == sizes:
            if equation.name in _COMPARISONS:
                capped = lowering.signal(dataclasses.replace(count, saturate=True), [], wire.type, sizes)
                return each_frame(
                    lowering, equation, [lowering.value(capped) if y is x else y for y in equation.inputs]
                )
            if count.over == 1 and (op := _folded(equation, x, count)):
                return [lowering.signal(op, [], out.type(), sizes)]
        return otherwise(lowering, equation)

    return rule


def _folded(equation: Equation, x: Value, count: Position) -> Position | Periodic | None:
    name, (out,) = equation.name, equation.outputs
    if name in _LAYOUT or (name == "convert_element_type" and out.dtype.kind in "if"):
        return count
    other = sampling.scalar(equation.inputs[equation.inputs[0] is x]) if len(equation.inputs) == 2 else None
    if other is None:
        return None
    n, start, slope, first = int(other), count.start, count.slope, equation.inputs[0] is x
    if name == "rem":
        if not (first and 0 < n <= _LONGEST_TABLE and start >= 0 and slope > 0):
            return None
        table = (start + slope * np.arange(n // math.gcd(n, slope))) % n
        others = [axis for axis in range(len(out.shape)) if axis != out.axis]
        return Periodic(Contents(np.expand_dims(table.astype(out.dtype), others)))
    start, slope = {
        "add": (start + n, slope),
        "sub": (start - n, slope) if first else (n - start, -slope),
        "mul": (start * n, slope * n),
    }[name]
    return Position(start, slope) if 0 < abs(slope) <= _STEEPEST and abs(start) < 2**30 else None
