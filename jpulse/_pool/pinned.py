"""Host memory that a device reads and writes directly, with no copy on the way."""

import ctypes
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

PINNED = "pinned_host"


def pinned_zeros(shape: int | Sequence[int], dtype: DTypeLike = np.float32, device: Any = None) -> np.ndarray:
    """A writable NumPy array that reaches a GPU sooner than any other, as the argument of a jitted step.

    The step reads it in place, so refill it only once that step's results are ready.

    Args:
        shape: of the array.
        dtype: of the array.
        device: the one that will read it. By default, the default device.

    >>> chunk = pinned_zeros(3)
    >>> chunk[:] = 1, 2, 3
    >>> print(jax.jit(jax.numpy.cumsum)(chunk))
    [1. 3. 6.]
    """
    zeros = np.zeros(shape, dtype)
    if zeros.dtype.hasobject:
        raise TypeError(f"pinned_zeros holds numbers, not {zeros.dtype}.")
    (device,) = [device] if device else jax.numpy.zeros(()).devices()
    place = jax.sharding.make_single_device_sharding(device, memory_kind=PINNED)
    # JAX allocates the memory, as an array that nothing else ever sees.
    owner = jax.device_put(np.zeros(zeros.nbytes + 1, np.uint8), place).block_until_ready()
    memory: Any = (ctypes.c_uint8 * zeros.nbytes).from_address(owner.unsafe_buffer_pointer())
    memory.owner = owner  # Every view holds `memory`, and so keeps the allocation.
    return np.ndarray(zeros.shape, zeros.dtype, memory)
