"""The records that describe a stream's arguments and results."""

import dataclasses
import operator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike


class NotStreamable(ValueError):
    """`pulsify` cannot make a stream that equals the function. The message says where, why and what to do."""


class StreamFailed(ValueError):
    """A stream has stopped rather than give a wrong frame. The message says where, why and what to do."""


@dataclasses.dataclass(frozen=True)
class Pulse:
    """Marks a streamed argument of `pulsify`.

    Attributes:
        shape: the shape of one chunk.
        dtype: its dtype.
        axis: its time axis.
        multiple: the signal is zero-padded to a multiple of this many frames.
    """

    shape: tuple[int, ...]
    dtype: DTypeLike = np.float32
    axis: int = 0
    multiple: int = 1

    def __post_init__(self) -> None:
        shape = tuple(operator.index(n) for n in np.atleast_1d(self.shape))
        if not -len(shape) <= self.axis < len(shape):
            raise ValueError(f"Pulse: axis {self.axis} is out of range for a chunk of shape {shape}.")
        if min(shape) < 1:
            raise ValueError(f"Pulse: a chunk of shape {shape} is empty.")
        if operator.index(self.multiple) < 1:
            raise ValueError(f"Pulse: multiple must be at least 1, not {self.multiple}.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", np.dtype(jax.dtypes.canonicalize_dtype(self.dtype)))
        object.__setattr__(self, "axis", self.axis % len(shape))

    @property
    def frames(self) -> int:
        """Frames in one chunk."""
        return self.shape[self.axis]

    def __repr__(self) -> str:
        return f"Pulse({array_type(self)}, axis={self.axis}, multiple={self.multiple})"


@dataclasses.dataclass(frozen=True)
class PerLane:
    """Marks an argument of `pulsify` that differs between streams, such as a speaker embedding."""

    example: Any


STREAMED, PER_LANE, SHARED = "streamed", "per lane", "shared"


def role(argument: Any) -> str:
    """Whether an argument of `pulsify` is streamed, per lane or shared."""
    if isinstance(argument, PerLane):
        return PER_LANE
    return STREAMED if any(isinstance(leaf, Pulse) for leaf in jax.tree.leaves(argument)) else SHARED


class Chunk(NamedTuple):
    """One step's share of an output.

    Attributes:
        data: a pulse of frames. Those that are not valid are zero.
        valid: one bool per frame.
    """

    data: jax.Array
    valid: jax.Array

    def __repr__(self) -> str:
        if not all(hasattr(x, "shape") for x in self):
            return f"Chunk(data={self.data!r}, valid={self.valid!r})"
        if isinstance(self.valid, jax.core.Tracer | jax.ShapeDtypeStruct):
            return f"Chunk({array_type(self.data)}, valid={array_type(self.valid)})"
        return f"Chunk({array_type(self.data)}, {np.sum(self.valid)} of {self.valid.size} frames valid)"


@dataclasses.dataclass(frozen=True)
class Output:
    """Describes one output of a stream.

    Attributes:
        shape: the shape of one chunk's data.
        dtype: its dtype.
        axis: its time axis.
        delay: frame `i` of the result is at position `i + delay` of the joined steps.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    axis: int
    delay: int

    @property
    def pulse(self) -> int:
        """Frames in one chunk."""
        return self.shape[self.axis]

    def __repr__(self) -> str:
        return f"Output({array_type(self)}, axis={self.axis}, pulse={self.pulse}, delay={self.delay})"


def array_type(x: Any) -> str:
    """Spells anything with a shape and a dtype as `float32[4, 3]`."""
    return f"{x.dtype}[{', '.join(map(str, x.shape))}]"


def at_least_float32(*dtypes: DTypeLike) -> np.dtype:
    """The dtype in which to sum values of these, whatever rules of promotion the caller has set."""
    with jax.numpy_dtype_promotion("standard"):
        return jax.numpy.result_type(np.float32, *dtypes)


def is_key(x: Any) -> bool:
    """Whether `x` is a typed PRNG key, which NumPy cannot hold."""
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def raw_bits(x: Any) -> Any:
    """The data of a PRNG key, and any other array as it is."""
    return jax.random.key_data(x) if is_key(x) else x


def from_raw_bits(x: Any, like: Any) -> Any:
    """The inverse of `raw_bits`."""
    return jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like) else x
