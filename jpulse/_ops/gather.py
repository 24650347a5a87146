"""Looks rows up in a table."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jpulse import _marks
from jpulse._ops import checks
from jpulse._types import array_type
from jpulse.pallas.gather import GATHER
from jpulse.pallas.primitive import Implementation, check_implementation

_LONGEST_AXIS = 2**31 - 1


def gather(
    data: ArrayLike, indices: ArrayLike, axis: int = 0, *, implementation: Implementation = None
) -> jax.Array:
    """`out[p, i, s] = data[p, indices[i], s]`, bit for bit.

    Args:
        data: a table of any rank and dtype.
        indices: integers of any rank, whose axes take the place of `axis`. Negative ones count from the end.
        axis: the axis of `data` that is indexed.
        implementation: None for the faster one, or "xla", "pallas" or "interpret".

    Raises:
        IndexError: a concrete index is out of range. A traced one gives what `jnp.take` fills in: NaN for
            floats.

    >>> gather(jnp.array([[1, 2], [3, 4], [5, 6]]), jnp.array([-1, 0])).tolist()
    [[5, 6], [1, 2]]
    """
    check_implementation(implementation)
    data = jnp.asarray(data)
    axis = checks.axis_of("gather", checks.integer("gather", "axis", axis), data)
    size = data.shape[axis]
    if size > _LONGEST_AXIS:
        raise ValueError(f"gather: the indexed axis has at most {_LONGEST_AXIS} entries, not {size}.")
    indices = _as_int32(indices, size)
    if not size or not data.size or not indices.size:
        filler = jnp.zeros((*data.shape[:axis], 1, *data.shape[axis + 1 :]), data.dtype)
        return jnp.take(filler, jnp.ones_like(indices), axis)
    if implementation is None and _marks.converting.value is not None:
        implementation = _marks.converting.value.implementation
    return _marks.call(Lookup(axis, implementation), data, indices)


@dataclasses.dataclass(frozen=True)
class Lookup(_marks.Marked):
    """`gather` on checked arguments."""

    axis: int
    implementation: Implementation

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return GATHER(arrays[0], arrays[1:], implementation=self.implementation, axis=self.axis)[1]

    def leaves_alone(self, operands: Sequence[tuple[int, ...]], axis: int, rank: int) -> bool:
        return not operands[0]


def _as_int32(indices: Any, size: int) -> jax.Array:
    """Checks what can be checked, and narrows so that an index out of range stays out of range."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(indices))
    indices = jnp.asarray(indices) if traced else np.asarray(indices)
    if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"gather: indices must be integers, not {array_type(indices)}.")
    if not traced:
        for index in (int(indices.min()), int(indices.max())) if indices.size else ():
            if not -size <= index < size:
                raise IndexError(f"gather: index {index} is out of range for an axis of size {size}.")
    elif indices.size and (info := jnp.iinfo(indices.dtype)).max > _LONGEST_AXIS:
        indices = jnp.clip(indices, max(info.min, -_LONGEST_AXIS - 1), _LONGEST_AXIS)
    return jnp.asarray(indices.astype(np.int32))
