"""Ops in which each frame comes from a window of the input, at the same rate or another."""

import dataclasses
from fractions import Fraction
from typing import Any

import numpy as np

from jpulse._convert.graph.lengths import Length
from jpulse._convert.graph.nodes import Op, Read
from jpulse._convert.graph.operations import Primitive
from jpulse._convert.jaxprs import Contents


class Window(Op):
    """A subclass says which input frames each output frame needs. Delays and histories follow."""

    def support(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and last input frame that each of the outputs `t` needs."""
        raise NotImplementedError

    def fill(self) -> Any:
        """What lies outside the signal. Masking it keeps stray NaN out of a library's fast algorithm."""
        return 0

    def length(self, given: Length) -> Length | None:
        return None

    def hull(self, t: range) -> tuple[int, int]:
        """The first and last input frame that any of the outputs needs."""
        # Supports repeat with the grain, so those at the two ends decide.
        first, last = self.support(np.concatenate([t[: self.grain()], t[-self.grain() :]]))
        return min(int(first.min()), int(last.max())), int(last.max())

    def reads(self, t: range) -> tuple[Read, ...]:
        first, last = self.hull(t)
        return (Read(0, first, last + 1 - first, self.fill()),)


@dataclasses.dataclass(frozen=True)
class Regroup(Window):
    """A reshape that makes `out` frames of every `into`."""

    into: int
    out: int
    label = "reshape"

    def rate(self) -> Fraction:
        return Fraction(self.out, self.into)

    def grain(self) -> int:
        return self.out

    def length(self, given: Length) -> Length:
        return given.floored(self.out, 0, self.into)

    def fill(self) -> None:
        return None

    def support(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return t * self.into // self.out, ((t + 1) * self.into - 1) // self.out


@dataclasses.dataclass(frozen=True)
class Sliding(Window):
    """Output `t` takes `size` taps, `dilation` apart, from `t * stride - before` in the input spread by `up`.

    `after` is the padding at the end in one trace, which only hints at the length.
    """

    size: int = 1
    stride: int = 1
    dilation: int = 1
    up: int = 1
    before: int = 0
    after: int = dataclasses.field(default=0, compare=False, repr=False)

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def rate(self) -> Fraction:
        return Fraction(self.up, self.stride)

    def grain(self) -> int:
        return self.rate().numerator

    def likely_offset(self) -> int:
        return self.before + self.after - self.span

    def support(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        start = t * self.stride - self.before
        return -(-start // self.up), (start + self.span - 1) // self.up

    def reads(self, t: range) -> tuple[Read, ...]:
        """Taps that lie far apart are read one by one, so that a step does not move all that lies between."""
        (whole,), frames = super().reads(t), (len(t) - 1) * self.stride + 1
        if self.up > 1 or self.dilation <= frames:
            return (whole,)
        return tuple(
            whole._replace(start=whole.start + i * self.dilation, frames=frames) for i in range(self.size)
        )


@dataclasses.dataclass(frozen=True)
class Resample(Sliding):
    """Keeps every `stride`th frame, or spreads frames `up` apart with `value` between them."""

    value: Contents | None = None
    label = "resample"

    def fill(self) -> Any:
        return self.value.array if self.value else None


@dataclasses.dataclass(frozen=True)
class Pool(Sliding):
    """A `reduce_window`, with no padding along time. `neutral` stands for frames outside the signal."""

    reduce: Any = None
    neutral: Any = None
    label = "pool"

    def fill(self) -> Any:
        return self.neutral.array


@dataclasses.dataclass(frozen=True)
class Convolution(Sliding):
    """Any `conv_general_dilated`. `params` are its own, and time is spatial axis `spatial`."""

    params: Any = dataclasses.field(default=None, repr=False)
    spatial: int = 0
    label = "convolution"


@dataclasses.dataclass(frozen=True)
class Convolution1D(Sliding):
    """A convolution of `[batch, time, channels]`.

    Its kernel is `[steps, in, up, out]`: the taps that meet each input frame, by phase of the output.
    """

    groups: int = 1
    precision: Any = None
    label = "convolution"


@dataclasses.dataclass(frozen=True)
class Indexed(Window):
    """A window given by a table: row `t` reaches the frames `rows[t % period] + t // period * advance`."""

    rows: Contents
    advance: int
    extent: int

    @property
    def period(self) -> int:
        return len(self.rows.array)

    def reach(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and last frame that each of the rows `t` reaches."""
        shift, rows = t // self.period * self.advance, self.rows.array
        return rows.min(1)[t % self.period] + shift, rows.max(1)[t % self.period] + shift + self.extent - 1


@dataclasses.dataclass(frozen=True)
class Frames(Indexed):
    """Output `t` lists the frames that its row reaches: `[time, frame] -> [time, entries, frame]`."""

    outside: Any = 0
    label = "frames"

    def rate(self) -> Fraction:
        return Fraction(self.period, self.advance)

    def grain(self) -> int:
        return self.period

    def fill(self) -> Any:
        return self.outside

    def likely_offset(self) -> int:
        return -int(self.rows.array.max()) - self.extent

    def support(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.reach(t)


@dataclasses.dataclass(frozen=True)
class Indexing:
    """A gather or scatter whose indices along time are made anew for each window.

    Attributes:
        primitive: it.
        indices: those of one frame, with a time axis of size 1 at `axis`.
        component: which entry of an index is time.
    """

    primitive: Primitive
    indices: Contents
    axis: int
    component: int


@dataclasses.dataclass(frozen=True)
class Gather(Frames):
    """A gather along time."""

    gather: Any = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True)
class Scatter(Indexed):
    """A scatter along time into `neutral`, such as an overlap-add. Input `t` lands where its row reaches."""

    scatter: Indexing = dataclasses.field(repr=False)
    neutral: Contents
    label = "overlap-add"

    def rate(self) -> Fraction:
        return Fraction(self.advance, self.period)

    def grain(self) -> int:
        return self.advance

    def fill(self) -> Any:
        return self.neutral.array

    def support(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        phase = np.arange(self.period)
        low, high = self.reach(phase)
        first = -((high - t[:, None]) // self.advance) * self.period + phase
        last = (t[:, None] - low) // self.advance * self.period + phase
        return first.min(1), last.max(1)
