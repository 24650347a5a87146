"""How many frames a signal inside the function has, for every length of the input."""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Length:
    """`frames(T) = T // period * step + table[T % period]`, for `T` frames of the first streamed argument.

    An endless signal is padded so far that only a later crop decides its length.
    """

    table: np.ndarray
    step: int
    endless: bool = False

    @classmethod
    def of(cls, frames: Callable[[np.ndarray], np.ndarray], period: int) -> "Length":
        """Tabulates a function that grows by the same amount in every `period`."""
        table = np.asarray(frames(np.arange(period + 1)), np.int64)
        return cls(table[:-1], int(table[-1] - table[0]))

    @property
    def period(self) -> int:
        return len(self.table)

    @property
    def rate(self) -> Fraction:
        return Fraction(self.step, self.period)

    def __call__(self, length: Any) -> Any:
        return length // self.period * self.step + self.table[length % self.period]

    def plus(self, frames: int) -> "Length":
        return dataclasses.replace(self, table=self.table + frames)

    def floored(self, times: int, offset: int, over: int) -> "Length":
        """`times * ((frames + offset) // over)`."""
        period = self.period * over // math.gcd(self.step, over)
        scaled = Length.of(lambda length: times * ((self(length) + offset) // over), period)
        return dataclasses.replace(scaled, endless=self.endless)


@dataclasses.dataclass(frozen=True)
class Phase:
    """The remainder `(frames + offset) % over` of a rounding, as a function of the input's length.

    Traces at its least and greatest value confirm the rounding. A table needs one at `every` value.
    """

    base: Length
    offset: int
    over: int
    every: bool = False

    def __call__(self, length: Any) -> Any:
        return (self.base(length) + self.offset) % self.over
