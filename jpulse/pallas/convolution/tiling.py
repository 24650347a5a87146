"""How the blocks of the convolution kernel share its work, and whether they can."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jpulse import _tuning
from jpulse.pallas.convolution.products import Taps
from jpulse.pallas.matrix_sizes import SHARED_MEMORY_BYTES, TILE

PADDING = 8  # After each row in shared memory, so that rows start in different banks.
_WIDEST = 128  # Of a block's outputs.
_STAGE_VALUES = 8192
_STAGES = 3


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A convolution of stride 1, in which a row may be several frames.

    Attributes:
        seats: how many.
        rows: of a chunk, and of its result.
        taps, dilation: in rows.
        inputs, outputs: the values in a row of each.
        dtype: of all operands.
        up: the frames in a row of the result.
    """

    seats: int
    rows: int
    taps: int
    dilation: int
    inputs: int
    outputs: int
    dtype: Any
    up: int

    @classmethod
    def of(cls, seats: int, frames: int, kernel: Sequence[int], taps: Taps, dtype: Any) -> "Tiling":
        """For chunks of so many frames, and a kernel of the shape `[steps, in, up, out]`."""
        (steps, inputs, up, outputs), stride = kernel, taps.stride
        return cls(
            seats, frames // stride, steps // stride, taps.dilation, stride * inputs, up * outputs, dtype, up
        )

    @property
    def past(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def height(self) -> int:
        """The rows that a block computes. More of them share the weights that it reads."""
        fits = self._covers(2 * TILE) and (2 * TILE + self.past) * self.inputs <= 2**15
        is_busy = (
            self.seats * self.rows * max(self.outputs // _WIDEST, 1) >= 4 * TILE * _tuning.MULTIPROCESSORS
        )
        return 2 * TILE if fits and is_busy and -self.rows % (2 * TILE) <= self.rows // 8 else TILE

    @property
    def width(self) -> int:
        """The outputs that a block computes. Few blocks would each take long to read all the weights."""
        width = min(self.outputs & -self.outputs, _WIDEST)
        while width > 32 and self.seats * self.bands * self.outputs // width < _tuning.MULTIPROCESSORS // 2:
            width //= 2
        return width

    @property
    def bands(self) -> int:
        """Of rows. The last one may overlap the one before it."""
        return -(-self.rows // self.height)

    @property
    def blocks(self) -> int:
        return self.seats * self.bands * self.outputs // self.width

    @property
    def depth(self) -> int:
        """The inputs in a tile of weights."""
        return min(self.inputs & -self.inputs, _STAGE_VALUES // self.width, 128)

    @property
    def tiles(self) -> int:
        return self.taps * self.inputs // self.depth

    @property
    def stages(self) -> int:
        """How many tiles shared memory holds."""
        return min(_STAGES * _STAGE_VALUES // (self.depth * self.width), self.tiles, 8)

    def unsupported(self) -> str | None:
        """Why the kernel cannot serve this."""
        if self.dtype not in ("bfloat16", "float16"):
            return f"the kernel takes bfloat16 or float16, not {self.dtype}"
        if self.inputs % 16 or self.outputs % (16 * self.up):
            return "the kernel takes channels in multiples of 16"
        if not self._covers(TILE):
            return f"the kernel takes chunks of {TILE} rows, or of that many more than the history"
        window, result = (
            (self.height + self.past) * (self.inputs + PADDING),
            self.height * (self.width + PADDING),
        )
        if 2 * (window + result + self.stages * self.depth * self.width) > SHARED_MEMORY_BYTES - 4096:
            return "a block's window does not fit in shared memory"
        if self.seats * self.rows * max(self.inputs, self.outputs) >= 2**31:
            return "the kernel takes under 2**31 elements"
        return None

    def _covers(self, height: int) -> bool:
        """Whether the rows before each band lie all in the history, or all in the chunk."""
        return self.rows == height or self.past <= min(height, self.rows - height)
