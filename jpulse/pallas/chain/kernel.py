"""The persistent kernel of a chain.

The blocks share each product's outputs, and meet at a semaphore once all are in device memory. Every block
then computes the regions that follow for itself, in its registers, which is quicker than meeting again. A
value's level is the number of meetings that it needs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse.pallas import threads
from jpulse.pallas.chain import products
from jpulse.pallas.chain.links import Chain, Linear, Link
from jpulse.pallas.chain.tiling import Tiling
from jpulse.pallas.fused import block as blocks
from jpulse.pallas.fused.block import Source
from jpulse.pallas.fused.region import THREADS, Region


# Layers that differ only in `starts` share one kernel.
@functools.partial(jax.jit, static_argnames=("tiling", "buffers", "interpret"))
def launch(
    ring: jax.Array,
    lanes: jax.Array,
    rows: Any,
    shared: Any,
    starts: Any,
    *,
    tiling: Tiling,
    buffers: Sequence[int],
    interpret: bool,
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """The ring with its new history, and the results. `buffers` says which array has each shared operand."""
    chain, regions = tiling.chain, _regions(tiling.chain)
    read = {
        link.rows[i] for link, region in regions for i in blocks.needed_operands(region) if i < region.rows
    }
    read |= {chain.links[link].rows[0] for link in tiling.products}
    flat = lambda x: x.astype(jnp.float32 if x.dtype == bool else x.dtype).reshape(-1, x.shape[-1])
    rows = {i: flat(x) for i, x in enumerate(rows) if i in read}
    depths = {chain.links[link].shared[0]: product.depth for link, product in tiling.products.items()}
    views = [(buffer, depths.get(i, 0)) for i, buffer in enumerate(buffers)]
    arrays = {(i, depth): shared[i].reshape((-1, depth) if depth else -1) for i, depth in views}
    past = [region.jaxpr.in_avals[0].shape for _, region in regions if region.has_history]
    pool = jax.new_ref(ring.reshape(len(ring), *past[0])) if past else None
    stored = {
        value: jax.ShapeDtypeStruct((tiling.rows, y.size), y.dtype)
        for link, values in chain.numbered()
        for value, y in zip(values, link.results)
        if isinstance(link.work, Linear) or value in chain.results
    }

    def body(lanes: Any, rows: Any, arrays: Any, starts: Any, *outs: Any, **scratch: Any) -> None:
        shared = [(arrays[view], starts[i]) for i, view in enumerate(views)]
        seats = [lanes[i] for i in range(lanes.shape[0])]
        _Block(tiling, interpret, pool, seats, rows | dict(zip(stored, outs)), shared).run(**scratch)

    ys = plgpu.kernel(
        body,
        out_type=list(stored.values()),
        scratch_types=products.scratch(tiling),
        grid=(tiling.blocks,),
        grid_names=("block",),
        kernel_name="chain",
        compiler_params=blocks.compiler_params(all(blocks.may_approximate(region) for _, region in regions)),
        interpret=threads.interpreter(interpret),
    )(lanes, rows, arrays, starts)
    results = [dict(zip(stored, ys))[i].reshape(len(lanes), -1, stored[i].shape[1]) for i in chain.results]
    return ring if pool is None else jax.freeze(pool).reshape(ring.shape), results


def _regions(chain: Chain) -> list[tuple[Link, Region]]:
    return [(link, link.work) for link in chain.links if isinstance(link.work, Region)]


class _Block:
    """One block's work.

    Args:
        tiling: the sizes.
        interpret: whether the interpreter is running it.
        pool: the histories, if a link has one.
        lanes: of each seat.
        memory: the values that lie in device memory, or are to, with all seats' frames end to end.
        shared: each operand's buffer, and where it starts.
    """

    def __init__(
        self, tiling: Tiling, interpret: bool, pool: Any, lanes: Sequence[jax.Array], memory: Any, shared: Any
    ) -> None:
        self._tiling, self._interpret, self._pool, self._lanes = tiling, interpret, pool, lanes
        self._memory, self._shared, self._frames = memory, shared, tiling.rows // len(lanes)
        self._index, self._links = lax.axis_index("block"), tiling.chain.numbered()
        self._met = pl.get_global(plgpu.SemaphoreType.REGULAR) if tiling.blocks > 1 else None
        vectors = [blocks.widest_vector(region) for _, region in _regions(tiling.chain)]
        vectors += [
            math.gcd(x.depth // THREADS, threads.WIDEST_LOAD // x.dtype.itemsize)
            for x in tiling.products.values()
        ]
        self._layout = blocks.row_layout(math.gcd(*vectors))
        self._registers: dict[int, list[jax.Array]] = {}

        levels, self._levels = dict.fromkeys(range(tiling.chain.rows), 0), []
        for link, values in self._links:
            self._levels.append(level := max(levels[i] for i in link.rows))
            levels |= dict.fromkeys(values, level + isinstance(link.work, Linear))

    def run(self, tiles: Any, arrived: Any) -> None:
        order = sorted(self._tiling.products, key=self._levels.__getitem__)
        weights = {i: self._shared[self._links[i][0].shared[0]] for i in order}
        queue, last = (
            products.Products(self._tiling, weights, tiles, arrived, self._interpret),
            self._levels[order[-1]] + 1,
        )
        for level in range(last):
            self._advance(level, queue.refill)
            for number in (i for i in order if self._levels[i] == level):
                link, (value,) = self._links[number]
                queue.multiply(number, self._rows(link.rows[0]), self._memory[value])
            if self._met is not None:
                plgpu.semaphore_signal(self._met, memory_scope="gpu")
        if last in self._levels:
            pl.when(self._index == 0)(lambda: self._advance(last, None))
        for (link, _), level in zip(self._links, self._levels):
            # The others have read the old history only once they have met again.
            if link.has_history and level < last:
                pl.when(self._index == self._tiling.blocks - 1)(functools.partial(self._shift, link, last))

    def _advance(self, level: int, refill: Callable[[], None] | None) -> None:
        """Waits for a level, and computes its regions. With no products to `refill`, one block is alone."""
        is_alone = refill is None
        due = [x for x, at in zip(self._links, self._levels) if at == level and isinstance(x[0].work, Region)]
        fetched = [self._fetch(link) for link, _ in due]
        if refill:  # Only now, or those few loads would queue behind megabytes.
            refill()
        self._wait(level)
        for (link, values), (weights, histories) in zip(due, fetched):
            seats = [self._seat(link, seat, weights, past) for seat, past in enumerate(histories)]
            for value, *each in zip(values, *(block.results(range(self._frames)) for block in seats)):
                self._registers[value] = [row for rows in each for row in rows]
                if value in self._memory:
                    is_mine = is_alone or self._index == value % self._tiling.blocks
                    pl.when(is_mine)(functools.partial(self._store, value))
            if is_alone and link.has_history:
                self._store_histories(seats)

    def _fetch(self, link: Link) -> tuple[dict[int, Source], list[Source | None]]:
        """A region's weights and each seat's history, which need not wait for other blocks."""
        region, weights = link.work, {}
        assert isinstance(region, Region)
        for i in blocks.needed_operands(region):
            if i >= region.rows:
                ref, start = self._shared[link.shared[i - region.rows]]
                row = blocks.in_memory(ref, self._layout, start)(0, 0, region.shared_widths[i - region.rows])
                weights[i] = blocks.in_registers([row])
        if not region.has_history:
            return weights, [None] * len(self._lanes)
        pasts = [blocks.in_memory(self._history(lane), self._layout) for lane in self._lanes]
        frames, width = self._pool.shape[1:]
        # There are registers for one seat's.
        return weights, [blocks.in_registers([pasts[0](i, 0, width) for i in range(frames)]), *pasts[1:]]

    def _seat(self, link: Link, seat: int, weights: dict[int, Source], past: Source | None) -> blocks.Block:
        def source(value: int) -> Source:
            if value in self._registers:
                return blocks.in_registers(self._registers[value][seat * self._frames :])
            frames = self._memory[value].shape[0] // len(self._lanes)
            return blocks.in_memory(self._memory[value].at[pl.ds(seat * frames, frames)], self._layout)

        assert isinstance(link.work, Region)
        rows = {i: source(link.rows[i]) for i in blocks.needed_operands(link.work) if i < link.work.rows}
        return blocks.Block(link.work, rows | weights, past, self._layout)

    def _rows(self, value: int) -> list[jax.Array]:
        if value in self._registers:
            return self._registers[value]
        read = blocks.in_memory(self._memory[value], self._layout)
        return [read(row, 0, self._memory[value].shape[1]) for row in range(self._tiling.rows)]

    def _store(self, value: int) -> None:
        for number, row in enumerate(self._registers[value]):
            threads.store(self._memory[value].at[number], row.astype(self._memory[value].dtype))

    def _shift(self, link: Link, level: int) -> None:
        weights, histories = self._fetch(link)
        self._wait(level)
        self._store_histories([self._seat(link, seat, weights, past) for seat, past in enumerate(histories)])

    def _store_histories(self, seats: Sequence[blocks.Block]) -> None:
        for block, lane in zip(seats, self._lanes):
            block.shift(self._history(lane), lane >= 0)

    def _history(self, lane: jax.Array) -> Any:
        return self._pool.at[jnp.maximum(lane, 0)]

    def _wait(self, level: int) -> None:
        if level and self._met is not None:
            plgpu.semaphore_wait(self._met, level * self._tiling.blocks, decrement=False, memory_scope="gpu")
