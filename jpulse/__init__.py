"""Exact streams from JAX functions of a whole signal.

`jpulse.testing` and `jpulse.models` need extras, and are imported by name.
"""

from jpulse import _serialization, pointwise, tensor  # noqa: F401 (the first registers types)
from jpulse._convert.pulsify import pulsify
from jpulse._lanes.lanes import Lanes
from jpulse._ops.delay import Delay
from jpulse._ops.gather import gather
from jpulse._ops.pad import PulsePad
from jpulse._ops.ring_attention import RingAttention
from jpulse._ops.ring_gemm import RingGemm
from jpulse._ops.trim import AffineChunkTrim
from jpulse._pool.errors import BufferFull, PoolBroken, PoolFull
from jpulse._pool.handle import Handle
from jpulse._pool.pinned import pinned_zeros
from jpulse._pool.pool import Pool
from jpulse._pool.snapshot import Snapshot
from jpulse._signal.attention import attention, relative_positions
from jpulse._signal.custom import custom_stream
from jpulse._signal.recurrence import linear_recurrence
from jpulse._signal.rotary import rotary
from jpulse._stream.by_hand import from_step
from jpulse._stream.description import Description
from jpulse._stream.state import StreamState
from jpulse._stream.stream import Stream
from jpulse._types import Chunk, NotStreamable, Output, PerLane, Pulse, StreamFailed

__all__ = [
    "AffineChunkTrim",
    "BufferFull",
    "Chunk",
    "Delay",
    "Description",
    "Handle",
    "Lanes",
    "NotStreamable",
    "Output",
    "PerLane",
    "Pool",
    "PoolBroken",
    "PoolFull",
    "Pulse",
    "PulsePad",
    "RingAttention",
    "RingGemm",
    "Snapshot",
    "Stream",
    "StreamFailed",
    "StreamState",
    "attention",
    "custom_stream",
    "from_step",
    "gather",
    "linear_recurrence",
    "pinned_zeros",
    "pointwise",
    "pulsify",
    "relative_positions",
    "rotary",
    "tensor",
]
