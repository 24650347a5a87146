"""What a fused region is, and which primitives it may have."""

import functools
from collections.abc import Callable
from typing import Any

from jax import lax

THREADS = 128  # Each takes an equal part of a row.
WIDEST = 8192
LONGEST_PULSE = 32  # Of a convolution, whose frames are unrolled.
LARGEST_FILTER = 96 * THREADS  # It stays in registers, with as much of its window.

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    name: getattr(lax, name)
    for name in (
        *"abs add div erf erfc exp logistic max min mul neg rsqrt sqrt square sub tanh".split(),
        *COMPARISONS,
    )
}
REDUCTIONS: dict[str, Callable[..., Any]] = {"reduce_sum": lax.reduce_sum, "reduce_max": lax.reduce_max}
GUARD = "jpulse_guard"  # Gives its first operand, except under differentiation.


class Region:
    """A jaxpr on arrays `[frames, width]`, where an axis of size 1 is broadcast.

    It takes the history if it has one, then `rows` arrays that differ between seats, then shared ones. It
    gives the next history, and then its results. Without a history it is written for one frame, and with one
    for a whole pulse, which it concatenates to the history.

    Beside the primitives named above, it may have casts, broadcasts, slices, `select_n` and `integer_pow`.
    Regions that do the same are equal, so that a model's layers share one kernel.
    """

    def __init__(self, jaxpr: Any, has_history: bool, rows: int) -> None:
        self.jaxpr, self.has_history, self.rows = jaxpr, has_history, rows
        self.results = jaxpr.out_avals[has_history:]
        self.shared_widths = [x.shape[1] for x in jaxpr.in_avals[has_history + rows :]]

    @property
    def is_storable(self) -> bool:
        """Whether every result is a new row of numbers, as the kernel needs."""
        is_new = set(self.jaxpr.outvars).isdisjoint(self.jaxpr.invars)
        return is_new and all(y.shape[1] > 1 and y.dtype != bool for y in self.results)

    def uses(self, *names: str) -> bool:
        """Whether it has one of these primitives."""
        return any(eqn.primitive.name in names for eqn in self.jaxpr.eqns)

    @functools.cached_property
    def _text(self) -> str:
        return f"{self.has_history} {self.rows} {self.jaxpr}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"{{{' '.join(eqn.primitive.name for eqn in self.jaxpr.eqns)}}}".replace("jpulse_", "")
