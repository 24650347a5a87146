"""The ring attention kernel's sizes and limits. Apart from it, so that asking does not import Pallas."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from jpulse.pallas.attention_operands import Rows, Tables, Window
from jpulse.pallas.ring_gemm_plan import _TERMS, TILE, round_up

LARGEST_COPY = 256  # Rows, or columns, that the copy engine takes at once.

_MULTIPROCESSORS = 132
_SHARED_MEMORY = 226 * 1024
_MOST_QUERIES = 64
_WIDEST = 240
_PANEL_BYTES = 36 * 1024
_PANEL_SCORES = 4096
_WAVES = 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """The work of one key head, which `group` query heads share."""

    window: Window
    seats: int
    kv_heads: int
    group: int
    dim: int
    dtype: Any
    has_position_keys: bool
    has_position_queries: bool
    scale: float
    precision: str | None

    @classmethod
    def of(cls, rows: Rows, tables: Tables, *, window: Window, scale: float, precision: str | None) -> "Plan":
        """The plan for a kernel's operands."""
        seats, _, kv_heads, dim = rows.k.shape
        given = tables.position_keys is not None, rows.position_queries is not None
        group = rows.q.shape[2] // kv_heads
        return cls(window, seats, kv_heads, group, dim, rows.k.dtype, *given, scale, precision)

    @property
    def terms(self) -> int:
        """16-bit values that each element is split into for the matrix unit."""
        return _TERMS[self.precision] if self.dtype == jnp.float32 else 1

    @property
    def term_dtype(self) -> Any:
        """Their type."""
        return jnp.dtype(jnp.bfloat16) if self.dtype == jnp.float32 else self.dtype

    @property
    def queries(self) -> int:
        """Columns of a score matrix: each query head's pulse in turn, padded for the matrix unit."""
        return round_up(self.group * self.window.pulse, 8)

    @property
    def panels(self) -> int:
        """Copies that the ring is read in."""
        most = _PANEL_BYTES // (max(self.dim, TILE) * self.dtype.itemsize)
        most = min(most, _PANEL_SCORES // self.queries, LARGEST_COPY)
        frames = max(most // TILE, 1 + (self.window.pulse > TILE // 2)) * TILE - self.window.pulse
        return -(-self.window.slots // frames)

    @property
    def panel(self) -> int:
        """Slots in one copy. The last copy overlaps the one before it."""
        return -(-self.window.slots // self.panels)

    @property
    def rows(self) -> int:
        """Rows of a score matrix: a panel, then the new frames, then padding."""
        return max(round_up(self.panel + self.window.pulse, 16), TILE)

    @property
    def padded_dim(self) -> int:
        """The width as a contraction."""
        return round_up(self.dim, 16)

    @property
    def blocks_per_head(self) -> int:
        """Blocks that share a head's seats: as many as the GPU holds at once, with equal shares."""
        resident = _MULTIPROCESSORS * min((_SHARED_MEMORY + 2048) // (self._bytes() + 1024), 4)
        share = -(-self.seats // max(_WAVES * resident // self.kv_heads, 1))
        return -(-self.seats // share)

    def shared_memory(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        """The shape and dtype of each buffer. Rows are padded so that a warp's loads fall in different banks."""
        skewed = lambda columns, dtype: round_up(columns, 16) + 16 // dtype.itemsize
        key_width, value_width = self.padded_dim + 8, skewed(max(self.dim, TILE), self.dtype)
        queries = (self.terms, self.queries, self.padded_dim + 8), self.term_dtype
        buffers = {
            "keys": ((self.rows, key_width), self.dtype),
            "values": ((self.rows, value_width), self.dtype),
            "q": queries,
            "weights": ((self.terms, self.queries, self.rows + 8), self.term_dtype),
            "y": ((self.queries, value_width), self.dtype),
        }
        if self.has_position_keys:
            rows = max(round_up(self.window.table_rows, 8), TILE)
            buffers["position_keys"] = (self.group, rows, key_width), self.dtype
            buffers["position_scores"] = (rows, self.queries + 2), jnp.dtype(jnp.float32)
        if self.has_position_queries:
            buffers["position_queries"] = queries
        return buffers

    @property
    def reduction_bytes(self) -> int:
        """Shared memory for sums and maxima across the four warps."""
        return 1024 * min(self.queries // 8, 2)

    def obstacle(self) -> str | None:
        """Why the kernel cannot serve this plan, or None if it can."""
        if self.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"the kernel takes float32, bfloat16 and float16, not {self.dtype}"
        if self.dtype == jnp.float32 and self.precision not in _TERMS:
            return f"the kernel does not have the precision {self.precision}"
        if self.dim > _WIDEST or self.dim % 8:
            return f"the kernel takes heads up to {_WIDEST} wide that are multiples of 8, not {self.dim}"
        if self.queries > _MOST_QUERIES:
            count = self.group * self.window.pulse
            return f"the kernel takes up to {_MOST_QUERIES} queries for each key head, not {count}"
        if self._bytes() > _SHARED_MEMORY:
            return f"a head needs {self._bytes() // 1024} KB of shared memory, with its position keys if any"
        return None

    def _bytes(self) -> int:
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in self.shared_memory().values())
        return sum(round_up(size, 1024) for size in (*sizes, self.reduction_bytes + 128))
