"""Rows of a matrix in shared memory, and the element-wise accesses that Pallas has no spelling for.

The copy engine is fastest with rows of exactly 128 bytes, swizzled so that they spread over the banks.
Pallas reaches such memory only in whole groups of eight rows, on both sides of a copy, while a ring has any
number of slots and a pulse any number of frames. So these accesses are written in Mosaic GPU itself.
"""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref

from jpulse.pallas.matrix_sizes import STRIP_BYTES, TILE, round_up
from jpulse.pallas.matrix_unit import LEFT, SUM

SWIZZLED = (plgpu.SwizzleTransform(STRIP_BYTES),)  # type: ignore[abstract]
# From jax 0.12, inline code may take an input of the kernel only if it promises not to write to it.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


@dataclasses.dataclass(frozen=True)
class Panel:
    """A matrix, held as strips of columns. Whatever lies past its last column is undefined.

    Attributes:
        ref: `[strips, rows, columns of a strip]`, with the transforms `SWIZZLED`.
        interpret: whether the interpreter is running, which sees no swizzle.
    """

    ref: Any
    interpret: bool

    @property
    def strip(self) -> int:
        """Columns of a strip."""
        return self.ref.shape[-1]

    def fetch(self, source: Any, start: jax.Array, rows: Any, arrived: Any) -> None:
        """Starts to fill `rows` from row `start` of `source`. Each strip arrives on the barrier."""
        zero = start * 0  # Pallas refuses a slice that it can see to be out of bounds.
        for i, column in enumerate(range(0, source.shape[1], self.strip)):
            part = source.at[pl.ds(start, rows.size), pl.ds(zero + column, self.strip)]
            plgpu.copy_gmem_to_smem(part, self.ref.at[i, rows], arrived)

    def rows(self, row: int, strip: int) -> jax.Array:
        """A tile of rows of one strip, as a left operand."""
        if self.interpret:
            return self.ref[strip, pl.ds(row, TILE)]
        return self._operand(self.strip, lambda ref: _load(_tiled(ref, strip, row, TILE)))

    def columns(self, rows: Any, column: int) -> jax.Array:
        """A tile of columns of some rows, transposed, as a left operand."""
        strips = range(column // self.strip, (column + TILE) // self.strip)
        if self.interpret:
            return jnp.concatenate([self.ref[strip, rows] for strip in strips], axis=1).T

        def transposed(ref: Any) -> Any:
            return _load(mgpu.memref_transpose(_tiled(ref, strips[0], rows.start, rows.size), (1, 0, 3, 2)))

        def one_by_one(ref: Any) -> Any:
            blank = mgpu.FragmentedArray.splat(mgpu.c(0, ir.F32Type.get()), (TILE, rows.size), LEFT.to_mgpu())
            element = lambda _, at: memref.load(ref, self._place(rows.start, column, at[::-1]))
            return blank.foreach(element, create_array=True)

        # Only 16-bit values can be transposed by the load itself.
        return self._operand(rows.size, transposed if self.ref.dtype.itemsize == 2 else one_by_one)

    def write(self, row: int, column: int, value: jax.Array, layout: Any) -> None:
        """Stores a matrix with its corner at any row and column."""
        if self.interpret:
            end = column + value.shape[1]
            edges = sorted({column, *range(round_up(column, self.strip), end, self.strip), end})
            for first, stop in itertools.pairwise(edges):
                at = first // self.strip, pl.ds(row, len(value)), pl.ds(first % self.strip, stop - first)
                self.ref[at] = value[:, first - column : stop - column]
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), layout))
        def scatter(_: Any, ref: Any, value: Any) -> None:
            value.foreach(lambda x, at: memref.store(x, ref, self._place(row, column, at)))

        scatter(self.ref, value)

    def _operand(self, columns: int, load: Any) -> jax.Array:
        result = plgpu.ShapeDtypeStruct((TILE, columns), self.ref.dtype, layout=LEFT)
        inline = plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED),), return_type=result)
        return inline(lambda _, ref: load(ref))(self.ref)

    def _place(self, row: int, column: int, offsets: tuple[Any, Any]) -> list[Any]:
        """Where an element lies: the low three bits of its row flip the 16-byte chunks of its strip."""
        row, column = (arith.addi(_index(base), offset) for base, offset in zip((row, column), offsets))
        flip = arith.muli(arith.remui(row, _index(8)), _index(self.strip // 8))
        strip, within = (divide(column, _index(self.strip)) for divide in (arith.divui, arith.remui))
        return [strip, row, arith.xori(within, flip)]


def gather(ref: Any, rows: jax.Array, columns: jax.Array, interpret: bool) -> jax.Array:
    """`ref[rows, columns]`, for indices in the layout of a product."""
    if interpret:
        return ref[...][rows, columns]
    result = plgpu.ShapeDtypeStruct(rows.shape, ref.dtype, layout=SUM)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**_READ_ONLY), SUM), return_type=result)
    def load(_: Any, flat: Any, indices: Any) -> Any:
        element = lambda i, _: memref.load(flat, [arith.index_cast(ir.IndexType.get(), i)])
        return indices.foreach(element, create_array=True)

    return load(ref.reshape(ref.shape[0] * ref.shape[1]), rows * ref.shape[1] + columns)


def _index(n: int) -> Any:
    return mgpu.c(n, ir.IndexType.get())


def _tiled(ref: Any, strip: int, row: int, count: int) -> Any:
    """Rows of one strip, as a column of tiles of eight rows."""
    rows = mgpu.memref_slice(ref, (strip, mgpu.ds(row, count)))
    return mgpu.memref_reshape(rows, (count // 8, 1, 8, rows.type.shape[-1]))


def _load(tiled: Any) -> Any:
    return mgpu.FragmentedArray.load_tiled(tiled, STRIP_BYTES, layout=LEFT.to_mgpu(), optimized=False)
