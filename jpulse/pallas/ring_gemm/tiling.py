"""The ring GEMM kernel's sizes and limits. Apart from it, so that asking does not import Pallas."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from jpulse.pallas.matrix_sizes import TERMS, TILE, Terms, round_up

MARGIN = 32  # The widest piece that crosses the end of the ring: a column for each thread of a warp.

_STAGES = 2  # More panels in flight leave room for fewer blocks, which is slower.
_PANEL_BYTES = 24 * 1024
_LARGE_SHARE = 20  # A slot is large from one part in this many of its window.
_MANY_ROWS = 4
_SHARED_MEMORY = 220 * 1024
_WIDEST = 192  # The copy engine takes 256 columns, padding included.
_MOST_ROWS = 64
_LARGEST_SLOT = 8192  # Elements, all of which pass through registers at once.


@dataclasses.dataclass(frozen=True)
class Tiling(Terms):
    """One channel's product: `a` has `rows` rows, the ring is `[window, width]` and a slot has `frames`."""

    rows: int
    window: int
    width: int
    frames: int
    dtype: Any
    contracted: bool
    precision: str | None

    @classmethod
    def of(cls, ring: Any, rows: Any, *, contracted: bool, precision: str | None) -> "Tiling":
        """The tiling for a kernel's operands."""
        _, a, slot = rows
        window, width = ring.shape[-2:]
        frames = slot.shape[-1 if contracted else -2]
        return cls(a.shape[-2], window, width, frames, ring.dtype, contracted, precision)

    @property
    def panel(self) -> int:
        """Frames of the ring in one copy. Those past its end cost as much as any, so they are kept few."""
        if not self.contracted:
            return round_up(self.window, 8) if self.window <= 2 * TILE else TILE
        most = _PANEL_BYTES // (self.padded_width * self.dtype.itemsize)
        sizes = range(16, min(most, 96) + 1, 16)
        # A panel costs about as much as eight more frames.
        return min(sizes, key=lambda size: -(-self.window // size) * (size + 8))

    @property
    def panels(self) -> int:
        """Panels in the window."""
        return -(-self.window // self.panel)

    @property
    def writes_first(self) -> bool:
        """Whether the slot is worth waiting for, so that the frames it replaces never leave device memory."""
        return self.frames * _LARGE_SHARE >= self.window

    @property
    def packs_result(self) -> bool:
        """Whether the result is stored as one run: 16-bit rows that end inside a sector are slow."""
        ragged = not self.contracted and self.dtype.itemsize == 2 and self.window % 16 > 0
        return ragged and self.rows >= _MANY_ROWS and 128 <= self.rows * self.window <= 4096

    @property
    def padded_width(self) -> int:
        """The width as the matrix unit wants it."""
        return round_up(self.width, TILE if self.contracted else 16)

    @property
    def padded_rows(self) -> int:
        """The rows of `a` as the matrix unit wants them."""
        return round_up(self.rows, 8)

    def shared_memory(self) -> dict[str, tuple[tuple[int, ...], Any]]:
        """The shape and dtype of each buffer.

        Rows are an odd multiple of 16 bytes long, so that eight of them fall in different banks.
        """
        skewed = lambda columns, dtype: round_up(columns, 32 // dtype.itemsize) + 16 // dtype.itemsize
        if self.contracted:
            frames, y_columns = self.panel, self.padded_width
            a_columns = MARGIN + max(self.panels * self.panel, self.window + MARGIN)
        else:
            frames, y_columns = max(self.panel, TILE), max(self.window + MARGIN, TILE)
            a_columns = self.padded_width
        return {
            "panels": (
                (min(self.panels, _STAGES), frames, skewed(self.padded_width, self.dtype)),
                self.dtype,
            ),
            "slot": ((self.frames if self.panels > 1 else 1, self.width), self.dtype),
            "a": ((self.terms, self.padded_rows, skewed(a_columns, self.term_dtype)), self.term_dtype),
            "packed": ((self.rows, self.window) if self.packs_result else (1, 8), self.dtype),
            "y": ((self.padded_rows, skewed(y_columns, self.dtype)), self.dtype),
        }

    def unsupported(self) -> str | None:
        """Why the kernel cannot serve this tiling, or None if it can."""
        if self.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"the kernel takes float32, bfloat16 and float16, not {self.dtype}"
        if self.dtype == jnp.float32 and self.precision not in TERMS:
            return f"the kernel does not have the precision {self.precision}"
        if self.width > _WIDEST or self.width * self.dtype.itemsize % 16:
            return f"the kernel takes widths up to {_WIDEST} that are multiples of 16 bytes, not {self.width}"
        if self.rows > _MOST_ROWS:
            return f"the kernel takes up to {_MOST_ROWS} rows of `a` for each window, not {self.rows}"
        if self.frames * self.width > _LARGEST_SLOT:
            return f"the kernel takes slots of up to {_LARGEST_SLOT} elements, not {self.frames * self.width}"
        needed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.shared_memory().values())
        if needed > _SHARED_MEMORY:
            return f"{self.rows} rows of a window of {self.window} frames do not fit in shared memory"
        return None
