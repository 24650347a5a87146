"""How the blocks of a chain's kernel share its products, and whether they can."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jpulse.pallas.chain.links import Chain, Linear
from jpulse.pallas.fused.region import THREADS
from jpulse.pallas.matrix_sizes import SHARED_MEMORY_BYTES, STRIP_BYTES, TERMS, TILE, Terms, round_up

STRIPS = 2  # In a tile of weights.
PADDING = 8  # After each row of the input in shared memory, so that rows start in different banks.
MOST_ROWS = 4
_MOST_BLOCKS = 128  # Widths are multiples of this, so more blocks would only stand idle.
_MOST_TILES = 256  # Of one block. They are unrolled.
_LEAST_STAGES = 4


@dataclasses.dataclass(frozen=True)
class Product(Terms):
    """One product's tiles.

    The matrix unit takes 64 rows of weights, so a narrow product would keep few blocks busy. Each row is cut
    into `splits` pieces that count as rows, and so is each row of the input. A piece's product with its
    counterpart lies on a diagonal of the result. So one block has all of an output's sum, in a fixed order.
    """

    linear: Linear
    dtype: Any
    precision: str | None
    rows: int
    splits: int

    @property
    def depth(self) -> int:
        """The length of a piece."""
        return self.linear.inputs // self.splits

    @property
    def unit(self) -> int:
        """The outputs that a block computes at once, and `units` how many such runs there are."""
        return TILE // self.splits

    @property
    def units(self) -> int:
        return self.linear.outputs // self.unit

    @property
    def strip(self) -> int:
        return STRIP_BYTES // self.dtype.itemsize

    @property
    def pieces(self) -> int:
        """Of all rows of the input, in whole groups for the matrix unit."""
        return round_up(self.rows * self.splits, 8)

    @property
    def scratch_bytes(self) -> int:
        return self.pieces * (2 * self.terms * (self.depth + PADDING) + 4 * TILE)

    def rounds(self, blocks: int) -> int:
        return -(-self.units // blocks)

    def tiles(self, blocks: int) -> int:
        return self.rounds(blocks) * self.depth // (STRIPS * self.strip)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A chain on so many rows.

    Attributes:
        dtypes: of each shared operand.
        precision: for products that name none.
        resident: how many blocks are sure to run at once.
    """

    chain: Chain
    rows: int
    dtypes: Sequence[Any]
    precision: str | None
    resident: int

    @functools.cached_property
    def products(self) -> dict[int, Product]:
        """By the number of the link."""
        links = enumerate(self.chain.links)
        return {
            i: self._split(x.work, jnp.dtype(self.dtypes[x.shared[0]]))
            for i, x in links
            if isinstance(x.work, Linear)
        }

    @property
    def blocks(self) -> int:
        return min(self.resident, _MOST_BLOCKS, max(x.units for x in self.products.values()))

    @property
    def tiles(self) -> int:
        return sum(x.tiles(self.blocks) for x in self.products.values())

    @property
    def stages(self) -> int:
        """How many tiles shared memory holds."""
        spare = SHARED_MEMORY_BYTES - 4096 - max(x.scratch_bytes for x in self.products.values())
        return min(spare // (STRIPS * TILE * STRIP_BYTES), max(self.tiles, _LEAST_STAGES))

    def unsupported(self) -> str | None:
        """Why the kernel cannot serve this."""
        if self.rows > MOST_ROWS:
            return f"the kernel takes up to {MOST_ROWS} frames of all seats together"
        if not self.resident:
            return "other processes may hold multiprocessors that the kernel would wait for"
        precisions = [
            x.work.precision or self.precision for x in self.chain.links if isinstance(x.work, Linear)
        ]
        if not precisions or not TERMS.keys() >= set(precisions):
            return "the kernel needs a product, and takes no named dot algorithm"
        if len({x.dtype for x in self.products.values()}) > 1:
            return "the kernel takes weights of one dtype"
        if self.stages < _LEAST_STAGES or self.tiles > _MOST_TILES:
            return "the products are too large for the kernel"
        return None

    def _split(self, linear: Linear, dtype: Any) -> Product:
        # Shorter pieces would narrow every load of the chain.
        counts = [n for n in (1, 2, 4, 8) if n == 1 or linear.inputs % (2 * THREADS * n) == 0]
        options = [Product(linear, dtype, linear.precision or self.precision, self.rows, n) for n in counts]
        return min(options, key=lambda x: (x.tiles(min(self.resident, _MOST_BLOCKS)), x.scratch_bytes))
