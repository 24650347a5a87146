"""One block's share of a chain's products, with the weights of later ones already on their way."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse.pallas import matrix_unit, threads
from jpulse.pallas.chain.tiling import PADDING, STRIPS, Product, Tiling
from jpulse.pallas.matrix_sizes import TILE
from jpulse.pallas.panel import SWIZZLED, Panel

_REFILLED_AT_ONCE = 4  # Each refill waits for all of a block's threads.


def scratch(tiling: Tiling) -> dict[str, Any]:
    """The shared memory through which the weights stream."""
    first = next(iter(tiling.products.values()))
    return {
        "tiles": plgpu.SMEM((tiling.stages, STRIPS, TILE, first.strip), first.dtype, transforms=SWIZZLED),
        "arrived": plgpu.Barrier(num_arrivals=STRIPS, num_barriers=tiling.stages),
    }


class Products:
    """They must be taken in the order of `weights`.

    Args:
        tiling: the sizes.
        weights: by link, a buffer as `[pieces, depth]` and the element at which the product's weights start.
        tiles, arrived: from `scratch`.
        interpret: whether the interpreter is running it.
    """

    def __init__(
        self,
        tiling: Tiling,
        weights: Mapping[int, tuple[Any, jax.Array]],
        tiles: Any,
        arrived: Any,
        interpret: bool,
    ) -> None:
        self._tiling, self._tiles, self._arrived, self._interpret = tiling, tiles, arrived, interpret
        self._block, self._fetched, self._used = lax.axis_index("block"), 0, 0
        self._queue = [
            (ref, lax.div(start, np.int32(product.depth)) + unit * TILE, column)
            for link, (ref, start) in weights.items()
            for product in [tiling.products[link]]
            for unit, _ in self._units(product)
            for column in range(0, product.depth, STRIPS * product.strip)
        ]

    def refill(self) -> None:
        """Starts the copies into every free stage. All threads must be done with those."""
        stop = min(self._used + self._tiling.stages, len(self._queue))
        for number in range(self._fetched, stop):
            (ref, row, column), stage = self._queue[number], number % self._tiling.stages
            columns = ref.at[:, pl.ds(column, STRIPS * self._tiles.shape[-1])]
            self._panel(stage).fetch(columns, row, pl.ds(0, TILE), self._arrived.at[stage])
        self._fetched = stop

    def multiply(self, link: int, rows: Sequence[jax.Array], out: Any) -> None:
        """Stores this block's columns of a product. All of its threads have done so on return."""
        product = self._tiling.products[link]
        pieces = plgpu.SMEM((product.terms, product.pieces, product.depth + PADDING), product.term_dtype)
        sums = plgpu.SMEM((product.pieces, TILE), jnp.float32)
        pl.run_scoped(functools.partial(self._multiply, product, rows, out), pieces, sums)

    def _multiply(
        self, product: Product, rows: Sequence[jax.Array], out: Any, pieces: Any, sums: Any
    ) -> None:
        for number, row in enumerate(rows):
            for split, start in enumerate(range(0, product.linear.inputs, product.depth)):
                piece = lax.slice(row, (start,), (start + product.depth,)) if product.splits > 1 else row
                for i, term in enumerate(self._split(product, piece.astype(product.dtype))):
                    threads.store(pieces.at[i, split * product.rows + number, pl.ds(0, product.depth)], term)
        plgpu.commit_smem()
        for unit, is_own in self._units(product):
            matrix_unit.store_transposed(
                sums, matrix_unit.product(self._factors(product, pieces), self._interpret)
            )
            plgpu.commit_smem()
            pl.when(is_own)(functools.partial(self._store, product, sums, out, unit))
            plgpu.commit_smem()

    def _factors(self, product: Product, pieces: Any) -> Iterator[tuple[list[jax.Array], list[jax.Array]]]:
        for column in range(0, product.depth, STRIPS * product.strip):
            if (
                self._used + self._tiling.stages - self._fetched >= _REFILLED_AT_ONCE
                and self._queue[self._fetched :]
            ):
                plgpu.commit_smem()
                self.refill()
            stage = self._used % self._tiling.stages
            plgpu.barrier_wait(self._arrived.at[stage])
            for strip in range(STRIPS):
                columns = pl.ds(column + strip * product.strip, product.strip)
                right = [matrix_unit.load_right(pieces.at[i, :, columns]) for i in range(product.terms)]
                yield self._split(product, self._panel(stage).rows(0, strip)), right
            self._used += 1

    def _store(self, product: Product, sums: Any, out: Any, unit: jax.Array) -> None:
        for rows, columns, layout in threads.cover(product.rows, product.unit):
            read = self._diagonal(product, sums, columns, layout)
            terms = [read(pl.ds(i * product.rows + rows.start, rows.size), i) for i in range(product.splits)]
            place = out.at[rows, pl.ds(unit * product.unit + columns.start, columns.size)]
            threads.store(place, functools.reduce(lax.add, terms).astype(out.dtype))

    def _diagonal(
        self, product: Product, sums: Any, columns: Any, layout: Any
    ) -> Callable[[Any, int], jax.Array]:
        """Reads some pieces' products with one piece of each of the unit's outputs."""
        shape = product.pieces, product.unit, product.splits
        if self._interpret:  # The interpreter cannot reshape a ref.
            return lambda rows, split: sums[rows].reshape(-1, *shape[1:])[:, columns.start :, split][
                :, : columns.size
            ]
        return lambda rows, split: threads.load(sums.reshape(*shape).at[rows, columns, split], layout)

    def _units(self, product: Product) -> list[tuple[jax.Array, jax.Array]]:
        """The block's units, and whether each is its own. One that has too few repeats another's."""
        blocks = self._tiling.blocks
        numbers = [self._block + i * blocks for i in range(product.rounds(blocks))]
        return [(lax.rem(number, np.int32(product.units)), number < product.units) for number in numbers]

    def _split(self, product: Product, x: jax.Array) -> list[jax.Array]:
        return matrix_unit.split(x, product.terms, self._interpret)

    def _panel(self, stage: int) -> Panel:
        return Panel(self._tiles.at[stage], self._interpret)
