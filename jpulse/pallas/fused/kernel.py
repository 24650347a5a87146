"""The kernel of a fused region. A row lies in a block's registers, as float32, and a bool as 0 or 1.

A block takes a few frames. With a convolution it takes all of a seat's, so that it can shift the history in
place: each thread reads and writes its own columns alone.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Literal

from jpulse._jax_internals import literal
from jpulse.pallas import threads
from jpulse.pallas.fused.region import COMPARISONS, ELEMENTWISE, GUARD, REDUCTIONS, THREADS, WIDEST, Region

_BLOCK_VALUES = 2048  # Of a result. More frames share a block's weights, but take more registers.
_ENOUGH_BLOCKS = 1024
_FILTERED_AT_ONCE = 2


def launch(
    ring: jax.Array, lanes: jax.Array, rows: Any, shared: Any, *, interpret: bool, region: Region, frames: int
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """The ring with its new history, and the results."""
    live = _live(region)
    needed = {atom for eqn in live for atom in _operands(eqn) if not isinstance(atom, Literal)}
    operands = [x.astype(jnp.float32) if x.dtype == bool else x for x in (*rows, *shared)]
    given = {
        i: x
        for i, (var, x) in enumerate(zip(region.jaxpr.invars[region.has_history :], operands))
        if var in needed
    }
    rows, shared = (
        {i: x for i, x in given.items() if (i < region.rows) == is_row} for is_row in (True, False)
    )
    pool = (
        jax.new_ref(ring.reshape(len(ring), *region.jaxpr.in_avals[0].shape)) if region.has_history else None
    )
    own = frames if region.has_history else _frames_in_block(region, len(lanes) * frames)
    rows = rows if region.has_history else {i: x.reshape(-1, own, x.shape[-1]) for i, x in rows.items()}
    blocks = len(lanes) * frames // own

    def body(lanes: Any, rows: Any, shared: Any, *outs: Any) -> None:
        index = lax.axis_index("block")
        rows, outs = {i: ref.at[index] for i, ref in rows.items()}, tuple(ref.at[index] for ref in outs)
        block = _Block(region, live, rows, shared)
        if pool is not None or blocks < _ENOUGH_BLOCKS // 2:
            block.load_weights()
        if pool is None:
            block.emit(range(own), outs)
        else:
            block.convolve(pool, lanes[index], outs)

    ys = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct((blocks, own, y.shape[1]), y.dtype) for y in region.results],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="fused",
        compiler_params=dataclasses.replace(
            threads.COMPILER_PARAMS, approx_math=_may_approximate(region), reduction_scratch_bytes=128
        ),
        interpret=threads.interpreter(interpret),
    )(None if pool is None else lanes, rows, shared)
    ys = [y.reshape(len(lanes), frames, -1) for y in ys]
    return ring if pool is None else jax.freeze(pool).reshape(ring.shape), ys


def _may_approximate(region: Region) -> bool:
    """The fast functions are good to about 22 bits, except for tanh, which has 11."""
    tanhs = [eqn.outvars[0].aval for eqn in region.jaxpr.eqns if eqn.primitive.name == "tanh"]
    return all(y.dtype.itemsize == 2 for y in (*region.results, *tanhs))


def _frames_in_block(region: Region, frames: int) -> int:
    most = min(_BLOCK_VALUES // region.results[0].shape[1], frames // _ENOUGH_BLOCKS, 8)
    return max(n for n in range(1, max(most, 1) + 1) if frames % n == 0)


def _operands(eqn: Any) -> Sequence[Any]:
    """Those that it reads when nothing is differentiated."""
    return eqn.invars[:1] if eqn.primitive.name == GUARD else eqn.invars


def _live(region: Region) -> list[Any]:
    needed, live = set(region.jaxpr.outvars), []
    for eqn in reversed(region.jaxpr.eqns):
        if eqn.outvars[0] in needed:
            live.append(eqn)
            needed.update(atom for atom in _operands(eqn) if not isinstance(atom, Literal))
    return live[::-1]


def _width(atom: Any) -> int:
    return math.prod(atom.aval.shape[1:])


class _Block:
    """Computes columns of the jaxpr's values on demand, so that a slice becomes a narrower load."""

    def __init__(self, region: Region, live: Sequence[Any], rows: Any, shared: Any) -> None:
        self._region, self._approximate = region, _may_approximate(region)
        self._equations = {eqn.outvars[0]: eqn for eqn in live}
        operands = region.jaxpr.invars[region.has_history :]
        self._rows, self._shared = ({operands[i]: ref for i, ref in refs.items()} for refs in (rows, shared))
        self._results = region.jaxpr.outvars[region.has_history :]
        self._known: dict[tuple[Any, int, int, int], jax.Array] = {}

        named = lambda *names: [eqn for eqn in live if eqn.primitive.name in names]
        edges = [_width(x) for eqn in live for x in (*_operands(eqn), *eqn.outvars) if _width(x) > 1]
        edges += [eqn.params["start_indices"][1] for eqn in named("slice")]
        itemsize = max(y.dtype.itemsize for y in region.results)
        vector = math.gcd(threads.WIDEST_LOAD // itemsize, *(edge // THREADS for edge in edges))
        self._layout = threads.layout((THREADS * vector,), (threads.LANES * vector,), vector)
        self._reduced = [eqn.invars[0] for eqn in named(*REDUCTIONS)]
        self._window = next((eqn.outvars[0] for eqn in named("concatenate")), None)
        # What is stored is rounded first, so that this launch and later ones see the same value.
        self._rounded = {*self._results, *(eqn.invars[1] for eqn in named("concatenate"))}
        self._rounded |= {eqn.outvars[0] for eqn in named("convert_element_type")}
        self._differs = set(region.jaxpr.invars[: region.has_history + region.rows])  # From frame to frame.
        for eqn in live:
            if any(not isinstance(atom, Literal) and atom in self._differs for atom in _operands(eqn)):
                self._differs.add(eqn.outvars[0])

    def load_weights(self) -> None:
        """Starts loads that would otherwise wait for a reduction, where registers are to spare."""
        for var in self._shared:
            if _width(var) <= WIDEST:
                self._whole(var, 0)

    def emit(self, frames: range, outs: Sequence[Any]) -> None:
        """Stores some frames of each result."""
        # No load can move above a store or a reduction's barrier, so all frames reach each of them together.
        for var in (*self._reduced, *self._results):
            for frame in frames:
                self._whole(var, frame)
        for frame, (var, out) in itertools.product(frames, zip(self._results, outs)):
            threads.store(out.at[frame], self._whole(var, frame).astype(out.dtype))

    def convolve(self, pool: Any, lane: jax.Array, outs: Sequence[Any]) -> None:
        """Stores every frame of each result, and the lane's new history."""
        history, frames = pool.at[jnp.maximum(lane, 0)], outs[0].shape[0]
        self._rows[self._region.jaxpr.invars[0]], past = history, history.shape[0]
        for start in range(0, frames, _FILTERED_AT_ONCE):
            some = range(start, min(start + _FILTERED_AT_ONCE, frames))
            for at in range(past + min(some.stop + _FILTERED_AT_ONCE, frames)):  # And the next, for later.
                self._whole(self._window, at)
            self.emit(some, outs)
        kept = [self._whole(self._region.jaxpr.outvars[0], at) for at in range(past)]

        @pl.when(lane >= 0)
        def shift() -> None:
            for at, value in enumerate(kept):
                threads.store(history.at[at], value.astype(pool.dtype))

    def _whole(self, var: Any, frame: int) -> jax.Array:
        return self._spread(self._columns(var, frame, 0, _width(var)), _width(var))

    def _spread(self, x: jax.Array, width: int) -> jax.Array:
        return x if x.ndim or width == 1 else plgpu.layout_cast(lax.broadcast(x, (width,)), self._layout)

    def _columns(self, atom: Any, frame: int, start: int, width: int) -> jax.Array:
        """Some columns of a frame, or a scalar if they are all alike."""
        if isinstance(atom, Literal):
            return jnp.float32(float(literal(atom)))
        if _width(atom) == 1:
            start, width = 0, 1
        key = (atom, frame if atom in self._differs else 0, start, width)
        if key not in self._known:
            x = self._compute(atom, frame, start, width)
            self._known[key] = x.astype(atom.aval.dtype).astype(jnp.float32) if atom in self._rounded else x
        return self._known[key]

    def _compute(self, var: Any, frame: int, start: int, width: int) -> jax.Array:
        if var not in self._equations:
            ref = self._rows[var].at[frame] if var in self._rows else self._shared[var]
            x = ref[0] if width == 1 else threads.load(ref.at[pl.ds(start, width)], self._layout)
            return x.astype(jnp.float32)
        eqn = self._equations[var]
        name, first = eqn.primitive.name, eqn.invars[0]
        if name == "slice":
            frames, columns = eqn.params["start_indices"]
            return self._columns(first, frame + frames, start + columns, width)
        if name == "concatenate":
            past = first.aval.shape[0]
            x, frame = (first, frame) if frame < past else (eqn.invars[1], frame - past)
            return self._columns(x, frame, start, width)
        if name in ("broadcast_in_dim", "convert_element_type", GUARD):
            return self._columns(first, frame, start, width)
        if name in REDUCTIONS:
            return REDUCTIONS[name](self._whole(first, frame), (0,))
        operands = [self._columns(atom, frame, start, width) for atom in eqn.invars]
        if name == "select_n" and not operands[0].ndim:
            otherwise, then = self._alike(operands[1:], width)
            return jnp.where(operands[0] != 0, then, otherwise)
        (x, *others), one = self._alike(operands, width), np.float32(1)
        if name == "select_n":
            return jnp.where(x != 0, others[1], others[0])
        if name == "integer_pow":
            return functools.reduce(lax.mul, [x] * eqn.params["y"])
        if name == "logistic" and self._approximate:
            return lax.square(lax.rsqrt(one + lax.exp(-x)))  # Pallas has no fast division.
        y = ELEMENTWISE[name](x, *others)
        return jnp.where(y, one, np.float32(0)) if name in COMPARISONS else y

    def _alike(self, operands: Sequence[jax.Array], width: int) -> Sequence[jax.Array]:
        return [self._spread(x, width) for x in operands] if any(x.ndim for x in operands) else operands
