"""What the copy kernel can serve. Apart from it, so that asking does not import Pallas."""

from typing import Any

import jax.numpy as jnp

_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32)
_MOST_ELEMENTS = 2**31 - 2**10  # Tiles are counted in an int32, and a tile may be one element.


def why_not_copied(dtype: Any, elements: int) -> str | None:
    """Why one launch cannot copy this many elements, or None if it can."""
    if dtype not in _DTYPES:
        return f"the kernel takes float32, bfloat16, float16 and int32, not {dtype}"
    if not 0 < elements <= _MOST_ELEMENTS:
        return f"the kernel copies from 1 to {_MOST_ELEMENTS} elements, not {elements}"
    return None
