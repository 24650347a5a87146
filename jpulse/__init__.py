"""Exact streams from JAX functions of a whole signal."""

import importlib
from typing import Any

_HOMES = {
    "_types": "Chunk NotStreamable Output PerLane Pulse",
    "_ops.delay": "Delay",
    "_ops.pad": "PulsePad",
    "_ops.trim": "AffineChunkTrim",
    "_ops.ring_gemm": "RingGemm",
    "_ops.ring_attention": "RingAttention",
    "_ops.gather": "gather",
    "_signal.attention": "attention relative_positions",
    "_signal.rotary": "rotary",
    "_signal.recurrence": "linear_recurrence",
    "_signal.custom": "custom_stream",
    "_lanes.lanes": "Lanes",
    "_convert.stream": "Stream pulsify",
    "_pool.pool": "Pool",
    "_pool.handle": "Handle Snapshot",
    "_pool.by_hand": "from_step",
    "_pool.errors": "BufferFull PoolFull",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"jpulse.{home}"), name)
    if name in ("tensor", "pointwise"):
        return importlib.import_module(f"jpulse.{name}")
    raise AttributeError(name)
