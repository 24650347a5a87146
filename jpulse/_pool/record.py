"""Arrays of any dtype laid end to end in 32-bit words, so that a turn is one transfer each way."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Record:
    """A row of words that holds one array for each field. The same layout is read on host and device."""

    def __init__(self, fields: Sequence[Any]) -> None:
        self.fields = tuple(jax.ShapeDtypeStruct(field.shape, field.dtype) for field in fields)
        sizes = (-(-field.size * field.dtype.itemsize // 4) for field in self.fields)
        bounds = list(itertools.accumulate(sizes, initial=0))
        self.words = bounds[-1]
        self._spans = [slice(*pair) for pair in itertools.pairwise(bounds)]

    def unpack(self, rows: Any) -> list[Any]:
        """The fields of `uint32[n, words]`, each with `n` in front. Those of a NumPy array are views."""
        return [
            rows[:, span].view(field.dtype)[:, : field.size].reshape(len(rows), *field.shape)
            for field, span in zip(self.fields, self._spans)
        ]

    def pack(self, arrays: Sequence[jax.Array]) -> jax.Array:
        """The inverse of `unpack`, on the device."""
        parts = []
        for x, field in zip(arrays, self.fields):
            spare = -field.size % max(4 // field.dtype.itemsize, 1)
            parts.append(jnp.pad(x.reshape(len(x), field.size), ((0, 0), (0, spare))).view(jnp.uint32))
        return jnp.concatenate(parts, axis=1)

    def rows(self, count: int, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The same on the host, for `count` rows."""
        rows = np.zeros((count, self.words), np.uint32)
        for field, x in zip(self.unpack(rows), arrays, strict=True):
            field[...] = x
        return rows
