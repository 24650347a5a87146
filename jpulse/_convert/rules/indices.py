"""What gathers and scatters share: reading the time component of an index array."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.graph.operations import Primitive, operation
from jpulse._convert.graph.windows import Indexing
from jpulse._convert.jaxprs import Contents
from jpulse._convert.refusal import Refusal
from jpulse._convert.rules import concrete, sampling
from jpulse._convert.rules.builder import shape_of
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.staircase import Staircase, irregular, staircase
from jpulse._convert.rules.values import Equation, Value


@dataclasses.dataclass
class TimeIndices:
    """Entry `component` of each index in `value` is a place in time.

    Attributes:
        places: those entries in each trace that can be afforded, longest first.
    """

    lowering: Lowering
    value: Value
    component: int

    def __post_init__(self) -> None:
        source, column = self.value, self.component
        while joined := source.made_by("concatenate"):
            if joined.params["dimension"] != len(source.shape) - 1:
                break
            for source in joined.inputs:
                if column < source.shape[-1]:
                    break
                column -= source.shape[-1]
        if not source.known:
            raise Refusal(
                "where it lies in time depends on the data, or on a loop",
                "use plain arithmetic on jnp.arange, or jax.image.resize to interpolate",
            )
        self.places = {
            trace: array[..., column].astype(np.int64) for trace, array in sampling.samples(source)
        }

    def rows(self, trace: int) -> np.ndarray:
        """`[time, entries]`."""
        places = np.moveaxis(self.places[trace], self.value.axis, 0)
        return places.reshape(len(places), int(np.prod(places.shape[1:])))

    def stairs(self) -> Staircase:
        """The pattern in which rows move forwards through time."""
        stairs = staircase(self.rows(next(iter(self.places))))
        if stairs is None or np.ptp(stairs.step) or stairs.step.min() <= 0:
            raise irregular("its index array")
        return stairs

    def count_frames(self, sizes: list[int]) -> bool:
        """Whether row `t` is all at frame `t`, for every frame."""
        if not self.value.axes or self.value.sizes(self.value.axis) != sizes:
            return False
        return all((self.rows(trace) == np.arange(sizes[trace])[:, None]).all() for trace in self.places)

    def within_chunk(self) -> Value:
        """The indices, with each row at its own frame of whatever chunk it is in."""
        return self._with(_own_frame, self.value.axis)

    def from_zero(self, starts: list[int]) -> Value:
        """The indices, counted from `starts`."""
        places = [Contents(places - starts[trace]) for trace, places in self.places.items()]
        if self.value.axes or any(other != places[0] for other in places):
            raise irregular("its index array")
        if self.value.known:
            indices = np.array(concrete.evaluate(self.value, 0))
            indices[..., self.component] = places[0].array
            return self.lowering.value(self.lowering.constant(indices))
        return self._with(_given, places[0])

    def _with(self, places: Any, detail: Any) -> Value:
        wire = self.lowering.wire(self.value)
        changed = self.lowering.each_frame(_replace, [wire], shape_of(wire), self.component, places, detail)
        return self.lowering.value(changed)

    def indexing(self, equation: Equation) -> Indexing:
        """The equation, ready for other places in time. The other components must not change with time."""
        axis, first = self.value.axis, None
        for _, array in sampling.samples(self.value) if self.value.known else ():
            first = np.take(array, [0], axis) if first is None else first
            first[..., self.component] = 0
            if np.delete(array != first, self.component, -1).any():
                first = None
                break
        if first is None:
            raise Refusal(
                "it moves along time and picks along another axis at once", "index one axis at a time"
            )
        primitive = operation(equation.eqns)
        assert isinstance(primitive, Primitive)
        unsorted = Primitive(primitive.primitive, {**primitive.params, "indices_are_sorted": False})
        return Indexing(unsorted, Contents(first), axis, self.component)


def _replace(indices: Any, shape: Any, component: int, places: Any, detail: Any) -> Any:
    is_time = lax.broadcasted_iota(np.int32, shape, len(shape) - 1) == component
    return jnp.where(is_time, places(shape, detail).astype(indices.dtype), indices)


def _own_frame(shape: Any, axis: int) -> Any:
    return lax.broadcasted_iota(np.int32, shape, axis)


def _given(shape: Any, places: Contents) -> Any:
    return places.array[..., None]
