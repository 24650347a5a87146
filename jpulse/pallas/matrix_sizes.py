"""The matrix unit's sizes. Apart from `matrix_unit.py`, so that asking does not import Pallas."""

from typing import Any

import jax.numpy as jnp

TILE = 64  # Rows of the matrix unit's wide side: 16 for each warp.
STRIP_BYTES = 128  # The copy engine is fastest with rows of this length.
SHARED_MEMORY_BYTES = 228 * 1024  # Of a multiprocessor.
# How many bfloat16 terms stand for a float32. Two keep 16 bits, where XLA's default, TF32, keeps 11.
TERMS = {None: 2, "default": 2, "bfloat16": 2, "high": 2, "tensorfloat32": 2, "highest": 3, "float32": 3}


def round_up(n: int, multiple: int) -> int:
    """The least multiple that is at least `n`."""
    return -(-n // multiple) * multiple


class Terms:
    """How a tiling's elements reach the matrix unit."""

    dtype: Any
    precision: str | None

    @property
    def terms(self) -> int:
        """16-bit values that each element is split into for the matrix unit."""
        return TERMS[self.precision] if self.dtype == jnp.float32 else 1

    @property
    def term_dtype(self) -> Any:
        """Their type."""
        return jnp.dtype(jnp.bfloat16) if self.dtype == jnp.float32 else self.dtype
