"""Which devices get the kernels."""

import os
from typing import Any

import jax

from jpulse import _tuning

_HOPPER = "9.0"


def device_unsupported() -> str | None:
    """Why this process's default device cannot run the kernels, or None if it can."""
    device = jax.local_devices()[0]
    if getattr(device, "compute_capability", None) == _HOPPER:
        return None
    return f"the kernels need a Hopper GPU, and the device is {device.device_kind}"


def lowering_unsupported(cuda: bool) -> str | None:
    """Why a program that is being lowered cannot hold the kernels, or None if it can."""
    if not cuda:
        return "the kernels need a Hopper GPU, and the program is being lowered for another platform"
    others = [device.device_kind for device in _cuda_devices() if device.compute_capability != _HOPPER]
    return f"the kernels need a Hopper GPU, and the device is {others[0]}" if others else None


def resident_blocks() -> int:
    """How many blocks are sure to run at once, each on a multiprocessor of its own.

    Processes take turns on the whole card, except under NVIDIA's Multi-Process Service, where none is sure.
    """
    if os.path.exists(os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control")):
        return 0
    return min((device.core_count for device in _cuda_devices()), default=_tuning.MULTIPROCESSORS)


def _cuda_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:  # Lowering for CUDA on a machine with no GPU: there is no card to rule out.
        return []
