"""The axes of a `dot_general`, seen from one operand."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.graph.nodes import Wire
from jpulse._convert.refusal import Refusal
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.values import Equation, Value


@dataclasses.dataclass(frozen=True)
class Operand:
    """Operand `side` of a `dot_general`. Its free axes are its time axes and its `features`."""

    equation: Equation
    side: int

    def other(self) -> "Operand":
        return Operand(self.equation, 1 - self.side)

    @property
    def value(self) -> Value:
        return self.equation.inputs[self.side]

    @property
    def contracted(self) -> list[int]:
        return list(self.equation.params["dimension_numbers"][0][self.side])

    @property
    def batch(self) -> list[int]:
        return list(self.equation.params["dimension_numbers"][1][self.side])

    @property
    def free(self) -> list[int]:
        return [axis for axis in range(len(self.value.shape)) if axis not in (*self.contracted, *self.batch)]

    @property
    def features(self) -> list[int]:
        return [axis for axis in self.free if axis not in self.value.axes]

    @property
    def dtype(self) -> Any:
        """One that holds both operands and the result."""
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(*(x.dtype for x in (*self.equation.inputs, *self.equation.outputs)))

    @property
    def precision(self) -> str | None:
        """The equation's own, as a value for `jax.default_matmul_precision`."""
        given = self.equation.params["precision"]
        if given is None:
            return None
        if not isinstance(given, tuple):
            raise Refusal(
                f"a product over a band cannot keep to the algorithm {given}", "give it a lax.Precision"
            )
        return "default" if given == (lax.Precision.DEFAULT,) * 2 else "highest"

    def places(self, axes: Sequence[int]) -> list[int]:
        """Where batch or free axes are in the result."""
        first = len(self.batch) + (len(self.other().free) if self.side else 0)
        return [self.batch.index(a) if a in self.batch else first + self.free.index(a) for a in axes]

    def grouped(self, lowering: Lowering, *groups: Sequence[int]) -> Wire:
        """The operand in `dtype`, with time first and each group of axes merged."""
        wire = lowering.cast(lowering.wire(self.value), self.dtype)
        return lowering.stream(lowering.grouped(wire, *groups))


def arranged(lowering: Lowering, wire: Wire, order: Sequence[int], shape: Sequence[int]) -> Wire:
    """A wire whose entries run through the axes of `shape` in `order`, as that shape."""
    return lowering.transpose(
        lowering.reshape(wire, [shape[axis] for axis in order]), np.argsort(order).tolist()
    )
