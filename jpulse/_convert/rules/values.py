"""The variables and equations of a family of traces, side by side."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr

from jpulse._convert.graph.nodes import Type, Wire
from jpulse._convert.jaxprs import Contents, time_axes
from jpulse._convert.refusal import Refusal, Site, varies


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """Traces that have one structure, shortest first.

    Attributes:
        lengths: of each.
        pulse: the frames of the first streamed argument in a step.
        rungs: the lengths that are only there to check what cannot be proved from the others.
        sampled: gathers the places where contents were checked in that way.
    """

    lengths: Sequence[int]
    pulse: int
    rungs: frozenset[int]
    sampled: set[Site | None]


class Value:
    """One variable, as it is in each trace.

    Attributes:
        shapes: its shape in each trace.
        axes: those whose size differs between traces. They are its time axes.
        known: it depends on no argument, so its contents can be computed now.
        family: for a known value, its traces.
        varies: for a known value, whether its contents may differ between them.
        arrays: for a constant, its contents in each trace.
        equation: what made any other value, and `output` which of its results this is.
        form: once lowered, its wire, or why it has none.
        fold: its time axis holds this many whole signals, one after another. The wire keeps them apart, on
            an extra axis just before time.
        facts: what rules have worked out about it.
    """

    def __init__(
        self,
        shapes: Sequence[tuple[int, ...]],
        dtype: Any,
        *,
        known: bool = False,
        family: Any = None,
        arrays: Sequence[Any] | None = None,
        equation: "Equation | None" = None,
        output: int = 0,
        form: Wire | Refusal | None = None,
    ) -> None:
        self.shapes, self.dtype, self.known, self.arrays = shapes, dtype, known, arrays
        self.equation, self.output, self.form = equation, output, form
        self.shape = shapes[-1]
        self.axes = time_axes(shapes)
        self.family: Family = family
        self.fold, self.varies = 1, known and bool(self.axes)
        if known and not self.axes:
            contents = list(map(Contents, arrays or ()))
            inputs = equation.inputs if equation else ()
            self.varies = any(x != contents[0] for x in contents[1:]) or any(x.varies for x in inputs)
            self.varies |= equation is not None and not all(map(equation.has_params_of, equation.eqns))
        self.facts: dict[Any, Any] = {}

    @property
    def axis(self) -> int:
        """The time axis of a value that has one."""
        return self.axes[0]

    def sizes(self, axis: int) -> list[int]:
        """The size of an axis in each trace."""
        return [shape[axis] for shape in self.shapes]

    def type(self) -> Type:
        """The type of its wire."""
        if not self.axes:
            return Type(self.shape, self.dtype)
        time = (self.fold, 1) if self.fold > 1 else (1,)
        shape = (*self.shape[: self.axis], *time, *self.shape[self.axis + 1 :])
        return Type(shape, self.dtype, self.axis + len(time) - 1)

    def made_by(self, *names: str) -> "Equation | None":
        """Its equation, if that is one of these primitives."""
        return self.equation if self.equation and self.equation.name in names else None


@dataclasses.dataclass(eq=False)
class Equation:
    """One equation, as it is in each trace."""

    eqns: Sequence[Any]
    inputs: Sequence[Value]
    site: Site
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def name(self) -> str:
        return self.eqns[0].primitive.name

    @property
    def params(self) -> dict[str, Any]:
        """The parameters in the longest trace."""
        return self.eqns[-1].params

    def has_params_of(self, eqn: Any, trace: int = 0) -> bool:
        """Whether it has that equation's parameters in one trace."""
        ours = self.eqns[trace].params
        is_plain = not any(isinstance(x, np.ndarray | Jaxpr) for x in ours.values())
        return ours == eqn.params if is_plain else repr(ours) == repr(eqn.params)

    def each(self, key: str) -> list[Any]:
        """A parameter in each trace."""
        return [eqn.params[key] for eqn in self.eqns]


def constant(values: Sequence[Any], what: str) -> Any:
    """The one value that all traces agree on."""
    if any(value != values[0] for value in values):
        raise varies(what)
    return values[0]
