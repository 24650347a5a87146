"""Which devices get the kernels."""

import jax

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
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:  # Lowering for CUDA on a machine with no GPU: there is no card to rule out.
        return None
    others = [device.device_kind for device in devices if device.compute_capability != _HOPPER]
    return f"the kernels need a Hopper GPU, and the device is {others[0]}" if others else None
