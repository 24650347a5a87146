"""Emits a region for one block of threads. A row lies in its registers, as float32, and a bool as 0 or 1."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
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

Source = Callable[[int, int, int], jax.Array]  # Gives `width` columns of a frame, from `start` on.

_FILTERED_AT_ONCE = 2
# The Chebyshev fit of Numerical Recipes, section 6.2, from the highest power down.
_ERFC_FIT = np.array(
    [
        0.17087277,
        -0.82215223,
        1.48851587,
        -1.13520398,
        0.27886807,
        -0.18628806,
        0.09678418,
        0.37409196,
        1.00002368,
        -1.26551223,
    ],
    np.float32,
)


def may_approximate(region: Region) -> bool:
    """The fast functions are good to about 22 bits, except for tanh, which has 11."""
    tanhs = [eqn.outvars[0].aval for eqn in region.jaxpr.eqns if eqn.primitive.name == "tanh"]
    return all(y.dtype.itemsize == 2 for y in (*region.results, *tanhs))


def compiler_params(approximate: bool) -> Any:
    return dataclasses.replace(threads.COMPILER_PARAMS, approx_math=approximate, reduction_scratch_bytes=128)


def widest_vector(region: Region) -> int:
    """The most neighbouring columns that a thread can hold of each of the region's values."""
    live = _live(region)
    edges = [_width(x) for eqn in live for x in (*_operands(eqn), *eqn.outvars) if _width(x) > 1]
    edges += [eqn.params["start_indices"][1] for eqn in live if eqn.primitive.name == "slice"]
    itemsize = max(y.dtype.itemsize for y in region.results)
    return math.gcd(threads.WIDEST_LOAD // itemsize, *(edge // THREADS for edge in edges))


def row_layout(vector: int) -> Any:
    return threads.layout((THREADS * vector,), (threads.LANES * vector,), vector)


def needed_operands(region: Region) -> list[int]:
    """The places, after any history, of those that are read when nothing is differentiated."""
    needed = {atom for eqn in _live(region) for atom in _operands(eqn) if not isinstance(atom, Literal)}
    return [i for i, var in enumerate(region.jaxpr.invars[region.has_history :]) if var in needed]


def in_memory(ref: Any, layout: Any, first: Any = 0) -> Source:
    """`ref` is `[frames, width]`, or flat with its one row from `first` on."""

    def read(frame: int, start: int, width: int) -> jax.Array:
        row, start = ref.at[frame] if len(ref.shape) > 1 else ref, first + start
        x = row[start] if width == 1 else threads.load(row.at[pl.ds(start, width)], layout)
        return x.astype(jnp.float32)

    return read


def in_registers(rows: Sequence[jax.Array]) -> Source:
    def read(frame: int, start: int, width: int) -> jax.Array:
        row = rows[frame]
        return row if width == row.size else lax.slice(row, (start,), (start + width,))

    return read


def _erfc(x: jax.Array) -> jax.Array:
    """Pallas has none, and `1 - erf(x)` would lose the tail. The fit's relative error is under 1.2e-7."""
    one = np.float32(1)
    t = one / (one + np.float32(0.5) * lax.abs(x))
    fit = t * _ERFC_FIT[0]
    for term in _ERFC_FIT[1:-1]:
        fit = t * (fit + term)
    tail = t * lax.exp(fit + _ERFC_FIT[-1] - x * x)
    return jnp.where(x < 0, np.float32(2) - tail, tail)


def _operands(eqn: Any) -> Sequence[Any]:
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


class Block:
    """Computes columns of the jaxpr's values on demand, so that a slice becomes a narrower load.

    `operands` has a source for each of `needed_operands`, and `history` is one too.
    """

    def __init__(
        self, region: Region, operands: Mapping[int, Source], history: Source | None, layout: Any
    ) -> None:
        self._region, self._layout, self._approximate = region, layout, may_approximate(region)
        live, variables = _live(region), region.jaxpr.invars
        self._equations = {eqn.outvars[0]: eqn for eqn in live}
        self._sources = {variables[region.has_history + i]: source for i, source in operands.items()}
        self._sources |= {variables[0]: history} if history else {}
        self._results = region.jaxpr.outvars[region.has_history :]
        self._known: dict[tuple[Any, int, int, int], jax.Array] = {}

        named = lambda *names: [eqn for eqn in live if eqn.primitive.name in names]
        self._reduced = [eqn.invars[0] for eqn in named(*REDUCTIONS)]
        self._window = next((eqn.outvars[0] for eqn in named("concatenate")), None)
        # What is stored is rounded first, so that this launch and later ones see the same value.
        self._rounded = {*self._results, *(eqn.invars[1] for eqn in named("concatenate"))}
        self._rounded |= {eqn.outvars[0] for eqn in named("convert_element_type")}
        self._differs = set(variables[: region.has_history + region.rows])  # From frame to frame.
        for eqn in live:
            if any(not isinstance(atom, Literal) and atom in self._differs for atom in _operands(eqn)):
                self._differs.add(eqn.outvars[0])

    def load_weights(self) -> None:
        """Starts loads that would otherwise wait for a reduction, where registers are to spare."""
        for var in self._sources:
            if var not in self._differs and _width(var) <= WIDEST:
                self._whole(var, 0)

    def results(self, frames: range) -> list[list[jax.Array]]:
        """Some frames of each result."""
        # No load can move above a store or a reduction's barrier, so all frames reach each of them together.
        for var, frame in itertools.product(self._reduced, frames):
            self._whole(var, frame)
        return [[self._whole(var, frame) for frame in frames] for var in self._results]

    def emit(self, frames: range, outs: Sequence[Any]) -> None:
        """Stores them."""
        for out, rows in zip(outs, self.results(frames)):
            for frame, row in zip(frames, rows):
                threads.store(out.at[frame], row.astype(out.dtype))

    def convolve(self, outs: Sequence[Any]) -> None:
        """Stores every frame of each result, with few frames of the window in registers at a time."""
        frames, past = outs[0].shape[0], self._region.jaxpr.in_avals[0].shape[0]
        for start in range(0, frames, _FILTERED_AT_ONCE):
            some = range(start, min(start + _FILTERED_AT_ONCE, frames))
            for at in range(past + min(some.stop + _FILTERED_AT_ONCE, frames)):  # And the next, for later.
                self._whole(self._window, at)
            self.emit(some, outs)

    def shift(self, history: Any, is_seated: jax.Array) -> None:
        """Stores the next history. Each thread reads and writes its own columns alone."""
        kept = [self._whole(self._region.jaxpr.outvars[0], at) for at in range(history.shape[0])]

        @pl.when(is_seated)
        def store() -> None:
            for at, value in enumerate(kept):
                threads.store(history.at[at], value.astype(history.dtype))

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
            return self._sources[var](frame, start, width)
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
        y = _erfc(x) if name == "erfc" else ELEMENTWISE[name](x, *others)
        return jnp.where(y, one, np.float32(0)) if name in COMPARISONS else y

    def _alike(self, operands: Sequence[jax.Array], width: int) -> Sequence[jax.Array]:
        return [self._spread(x, width) for x in operands] if any(x.ndim for x in operands) else operands
