"""Ring attention as one op: its kernel, its twin, and when each runs."""

from typing import Any

from jpulse.pallas.attention_twin import twin
from jpulse.pallas.primitive import Kernel


def _pallas(*operands: Any, **static: Any) -> Any:
    raise NotImplementedError


RING_ATTENTION = Kernel(
    "ring_attention", twin, _pallas, lambda *a, **k: "the kernel is not written", lambda *a, **k: None
)


def ring_rows(slots: int, dim: int, value_dim: int) -> int:
    """Rows to allocate for `slots` frames. The kernel moves rows in eights."""
    return -(-slots // 8) * 8 if dim % 16 == value_dim % 16 == 0 and value_dim >= 64 else slots
