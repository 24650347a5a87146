"""The ring attention kernel's sizes and limits. Apart from it, so that asking does not import Pallas."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from jpulse.pallas.attention.operands import Rows, Tables, Window
from jpulse.pallas.matrix_sizes import SHARED_MEMORY_BYTES, STRIP_BYTES, TERMS, TILE, Terms, round_up

_LARGEST_COPY = 256  # Rows that the copy engine takes at once.
_MOST_QUERIES = 64
_WIDEST = 256
_PANEL_BYTES = 36 * 1024  # Of keys. With as many values, two or three blocks share a multiprocessor.
_PANEL_SCORES = 4096  # They stay in registers.


@dataclasses.dataclass(frozen=True)
class Tiling(Terms):
    """The work of one key head, which `group` query heads share."""

    window: Window
    kv_heads: int
    group: int
    dim: int
    dtype: Any
    has_position_keys: bool
    has_position_queries: bool
    scale: float
    precision: str | None

    @classmethod
    def of(
        cls, rows: Rows, tables: Tables, *, window: Window, scale: float, precision: str | None
    ) -> "Tiling":
        """The tiling for a kernel's operands."""
        *_, kv_heads, dim = rows.k.shape
        given = tables.position_keys is not None, rows.position_queries is not None
        group = rows.q.shape[2] // kv_heads
        return cls(window, kv_heads, group, dim, rows.k.dtype, *given, scale, precision)

    @property
    def queries(self) -> int:
        """Columns of a score matrix: each query head's pulse in turn, padded for the matrix unit."""
        return round_up(self.group * self.window.pulse, 8)

    @property
    def panels(self) -> int:
        """Copies that the ring is read in."""
        most = _PANEL_BYTES // (round_up(self.dim, TILE) * self.dtype.itemsize)
        most = min(most, _PANEL_SCORES // self.queries, _LARGEST_COPY)
        # A long pulse gets a second tile, so that the ring still has half of the rows.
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
    def strip(self) -> int:
        """Columns in one copy."""
        return STRIP_BYTES // self.dtype.itemsize

    @property
    def strips(self) -> int:
        """Copies that cover the width."""
        return -(-self.dim // self.strip)

    @property
    def table_copies(self) -> list[tuple[int, int]]:
        """The start and size of each run of position keys that is copied at once."""
        count = self.window.table_rows
        return [(start, min(count - start, _LARGEST_COPY)) for start in range(0, count, _LARGEST_COPY)]

    @property
    def borrows_values(self) -> bool:
        """Whether the position keys pass through the values' buffer first, to make room for another block.

        With more queries, registers are what limits the blocks.
        """
        return self.has_position_keys and self.group == 1 and self.queries == 8

    def panel_shapes(self) -> dict[str, tuple[int, ...]]:
        """The buffers that the copy engine fills."""
        value_rows = max(self.rows, self._table_rows() * self.borrows_values)
        shapes: dict[str, tuple[int, ...]] = {
            "keys": (self.strips, self.rows, self.strip),
            "values": (round_up(self.dim, TILE) // self.strip, value_rows, self.strip),
        }
        if self.has_position_keys and not self.borrows_values:
            shapes["position_keys"] = self.group, self.strips, self._table_rows(), self.strip
        return shapes

    def buffers(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        """The shape and dtype of the rest of shared memory. Rows are padded to fall in different banks."""
        queries = 1 + self.has_position_queries, self.terms, self.queries
        buffers = {
            "q": ((*queries, round_up(self.dim, self.strip) + 8), self.term_dtype),
            "weights": ((self.terms, self.queries, self.rows + 8), self.term_dtype),
            "y": ((self.queries, round_up(self.dim, TILE) + 16 // self.dtype.itemsize), self.dtype),
        }
        if self.has_position_keys:
            columns = self.queries + 2 * (self.queries > 8)
            buffers["position_scores"] = (self._table_rows(), columns), jnp.dtype(jnp.float32)
        return buffers

    @property
    def reduction_bytes(self) -> int:
        """Shared memory for sums and maxima across the four warps."""
        return 1024 * min(self.queries // 8, 2)

    def unsupported(self) -> str | None:
        """Why the kernel cannot serve this tiling, or None if it can."""
        if self.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"the kernel takes float32, bfloat16 and float16, not {self.dtype}"
        if self.dtype == jnp.float32 and self.precision not in TERMS:
            return f"the kernel does not have the precision {self.precision}"
        if self.dim > _WIDEST or self.dim % 8:
            return f"the kernel takes heads up to {_WIDEST} wide that are multiples of 8, not {self.dim}"
        if self.queries > _MOST_QUERIES:
            count = self.group * self.window.pulse
            return f"the kernel takes up to {_MOST_QUERIES} queries for each key head, not {count}"
        if self._bytes() > SHARED_MEMORY_BYTES:
            return f"a head needs {self._bytes() // 1024} KB of shared memory, with its position keys if any"
        return None

    def _table_rows(self) -> int:
        return max(round_up(self.window.table_rows, 8), TILE)

    def _bytes(self) -> int:
        """A block's shared memory, with the kilobyte that the driver keeps and a few bytes for barriers."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self.buffers().values()]
        sizes += [math.prod(shape) * self.dtype.itemsize for shape in self.panel_shapes().values()]
        return sum(round_up(size, 1024) for size in sizes) + self.reduction_bytes + 1024 + 128
