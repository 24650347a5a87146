"""Drops the constant excess of a chunk ahead of a split into blocks."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jpulse._ops import checks


class AffineChunkTrimState(NamedTuple):
    """Empty: the op remembers nothing."""


@dataclasses.dataclass(frozen=True)
class AffineChunkTrim:
    """Cuts a chunk of `target + trim` frames to its first `target`, and passes one of up to `target`.

    Any other size is refused.

    >>> op, x = AffineChunkTrim(trim=1, target=3), jnp.arange(4)
    >>> op.step(op.init(x), x)[1].tolist()
    [0, 1, 2]
    """

    trim: int
    target: int
    axis: int = 0

    def __post_init__(self) -> None:
        checks.integer_fields(self, trim=0, target=0, axis=None)

    def init(self, x: Any) -> AffineChunkTrimState:
        """The state for chunks like `x`."""
        self._kept(checks.shape_of(x))
        return AffineChunkTrimState()

    def step(self, state: AffineChunkTrimState, x: ArrayLike) -> tuple[AffineChunkTrimState, jax.Array]:
        """The state, and `x` without its excess."""
        x = jnp.asarray(x)
        return state, lax.slice_in_dim(x, 0, self._kept(x), axis=self.axis)

    def _kept(self, x: Any) -> int:
        frames = x.shape[checks.axis_of("AffineChunkTrim", self.axis, x)]
        if frames > self.target and frames != self.target + self.trim:
            raise ValueError(
                f"{self}: a chunk has at most {self.target} frames or exactly "
                f"{self.target + self.trim}, not {frames}."
            )
        return min(frames, self.target)
