"""How `prepare` lays weights out for a device: many in one buffer, since each array adds to a call's cost."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Place(NamedTuple):
    """Where one weight lies.

    Attributes:
        buffer: its number.
        stored: the buffer's dtype.
        shape, dtype: the weight's own.
        order: of its axes in the buffer.
        row, columns: it fills rows of `[rows, columns]` from `row` on. With no columns, it is the buffer.
    """

    buffer: int
    stored: str
    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...] = ()
    row: int = 0
    columns: int = 0

    @property
    def rows(self) -> int:
        return -(-math.prod(self.shape) // self.columns)


Packing = tuple[Place, ...]


def pack(packing: Packing, weights: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """The buffers."""
    pieces = collections.defaultdict(list)
    for place, x in sorted(zip(packing, weights), key=lambda pair: (pair[0].buffer, pair[0].row)):
        if place.columns:
            x = _as_rows(x, place._replace(buffer=0, row=0))
        pieces[place.buffer].append(x if place.stored == place.dtype else x.astype(place.stored))
    return tuple(listed[0] if len(listed) == 1 else lax.concatenate(listed, 0) for listed in pieces.values())


def unpack(packing: Packing, buffers: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """The inverse of `pack`."""

    def weight(place: Place) -> jax.Array:
        x = buffers[place.buffer]
        if place.columns:
            x = part(x, place.row, [place.shape[axis] for axis in place.order]).transpose(
                np.argsort(place.order)
            )
        return x if place.stored == place.dtype else x.astype(place.dtype)

    return tuple(map(weight, packing))


def part(buffer: jax.Array, row: int, shape: Sequence[int]) -> jax.Array:
    """The array that begins at a row of a buffer."""
    size = math.prod(shape)
    rows = lax.slice_in_dim(buffer, row, row + -(-size // buffer.shape[1]))
    return (rows if rows.size == size else rows.reshape(-1)[:size]).reshape(shape)


def from_lists(packing: Any) -> Packing:
    """From its form in JSON."""
    return tuple(Place._make(tuple(x) if isinstance(x, list) else x for x in place) for place in packing)


@functools.partial(jax.jit, static_argnums=1)
def _as_rows(x: jax.Array, place: Place) -> jax.Array:
    flat = x.transpose(place.order).reshape(-1)
    return jnp.pad(flat, (0, -flat.size % place.columns)).reshape(-1, place.columns)
