"""The kernel of a fused program. A row lies in a block's registers, as float32, and a bool as 0 or 1.

A block takes one frame. With a convolution it takes all the frames of a seat, so it can shift the history in
place: each thread reads and writes its own columns alone.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jpulse.pallas import threads
from jpulse.pallas.fused import COMPARISONS, ELEMENTWISE, REDUCTIONS, THREADS, Instruction, Program

_FRAMES_AHEAD = 2  # The compiler cannot move a load above a store, so loads are issued this early.


def launch(
    ring: jax.Array,
    lanes: jax.Array,
    rows: Any,
    shared: Any,
    *,
    interpret: bool,
    program: Program,
    frames: int,
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """The ring with its new history, and the results."""
    results = [program.instructions[place] for place in program.results]
    operands = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == bool else x, (rows, shared))
    needed = {(x.name, x.setting) for x in _live(program)}
    rows, shared = (
        {i: x for i, x in enumerate(group) if (name, i) in needed}
        for name, group in zip(("row", "shared"), operands)
    )
    convolution = next((x for x in program.instructions if x.name == "depthwise"), None)
    pool = convolution and jax.new_ref(ring.reshape(len(ring), -1, convolution.width))
    blocks = frames if pool is None else 1  # For each seat.
    # The fast functions are good to about 22 bits, except for tanh, which has 11.
    approximate = all(x.dtype.itemsize == 2 for x in program.instructions if x in results or x.name == "tanh")

    def body(lanes: Any, rows: Any, shared: Any, *outs: Any) -> None:
        seat, frame = threads.divide(lax.axis_index("block"), blocks)
        own = lambda ref: ref.at[seat] if pool is not None else ref.at[seat, pl.ds(frame, 1)]
        block = _Block(program, approximate, {i: own(ref) for i, ref in rows.items()}, shared)
        if pool is None:
            block.emit(0, list(map(own, outs)))
        else:
            block.convolve(pool, lanes[seat], list(map(own, outs)))

    ys = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct((len(lanes), frames, x.width), x.dtype) for x in results],
        grid=(len(lanes) * blocks,),
        grid_names=("block",),
        kernel_name="fused",
        compiler_params=dataclasses.replace(
            threads.COMPILER_PARAMS, approx_math=approximate, reduction_scratch_bytes=128
        ),
        interpret=threads.interpreter(interpret),
    )(None if pool is None else lanes, rows, shared)
    return ring if pool is None else jax.freeze(pool).reshape(ring.shape), ys


def _live(program: Program) -> list[Instruction]:
    """The instructions that the results need, when nothing is differentiated."""
    needed = set(program.results)
    for place, x in reversed(list(enumerate(program.instructions))):
        if place in needed:
            needed.update(x.operands[:1] if x.name == "guard" else x.operands)
    return [program.instructions[place] for place in sorted(needed)]


class _Block:
    """Computes columns of instructions as they are asked for, so that a slice becomes a narrower load."""

    def __init__(self, program: Program, approximate: bool, rows: Any, shared: Any) -> None:
        self._program, self._approximate, self._rows, self._shared = program, approximate, rows, shared
        self._known: dict[tuple[int | str, int, int, int], jax.Array] = {}
        self._history: Any = None
        live = _live(program)
        edges = [x.width for x in live if x.width > 1] + [x.setting for x in live if x.name == "slice"]
        itemsize = max(program.instructions[place].dtype.itemsize for place in program.results)
        vector = math.gcd(threads.WIDEST_LOAD // itemsize, *(edge // THREADS for edge in edges))
        self._layout = threads.layout((THREADS * vector,), (threads.LANES * vector,), vector)
        # What is stored is rounded first, so that this launch and later ones see the same value.
        self._rounded = {*program.results, *(x.operands[0] for x in live if x.name == "depthwise")}

    def emit(self, frame: int, outs: Sequence[Any]) -> None:
        """Stores one frame of each result."""
        values = [self._whole(place, frame) for place in self._program.results]
        for out, value in zip(outs, values):
            threads.store(out.at[frame], value.astype(out.dtype))

    def convolve(self, pool: Any, lane: jax.Array, outs: Sequence[Any]) -> None:
        """Stores every frame of each result, and the lane's new history."""
        ((source, _, counts),) = (x.operands for x in self._program.instructions if x.name == "depthwise")
        self._history, frames = pool.at[jnp.maximum(lane, 0)], outs[0].shape[0]
        past, width = self._history.shape
        for frame in range(frames):
            for at in range(past + min(frame + _FRAMES_AHEAD + 1, frames)):
                self._window(source, at, 0, width)
            self.emit(frame, outs)
        kept = [self._masked(source, counts, frames + i, 0, width) for i in range(past)]

        @pl.when(lane >= 0)
        def shift() -> None:
            for i, value in enumerate(kept):
                threads.store(self._history.at[i], value.astype(pool.dtype))

    def _window(self, source: int, at: int, start: int, width: int) -> jax.Array:
        """Some columns of a frame of the history, which the chunk follows."""
        if at >= (past := self._history.shape[0]):
            return self._spread(self._columns(source, at - past, start, width), width)
        if (key := ("history", at, start, width)) not in self._known:
            columns = self._history.at[at, pl.ds(start, width)]
            self._known[key] = threads.load(columns, self._layout).astype(jnp.float32)
        return self._known[key]

    def _masked(self, source: int, counts: int, at: int, start: int, width: int) -> jax.Array:
        """The same, or zeros if the frame does not count."""
        if (key := ("masked", at, start, width)) not in self._known:
            x = self._window(source, at, start, width)
            self._known[key] = jnp.where(self._whole(counts, at) != 0, x, np.float32(0))
        return self._known[key]

    def _whole(self, place: int, frame: int) -> jax.Array:
        width = self._program.instructions[place].width
        return self._spread(self._columns(place, frame, 0, width), width)

    def _spread(self, x: jax.Array, width: int) -> jax.Array:
        return x if x.ndim or width == 1 else plgpu.layout_cast(lax.broadcast(x, (width,)), self._layout)

    def _columns(self, place: int, frame: int, start: int, width: int) -> jax.Array:
        """Some columns of a frame, or a scalar if they are all alike."""
        instruction = self._program.instructions[place]
        if instruction.width == 1:
            start, width = 0, 1
        key = (place, 0 if instruction.name == "shared" else frame, start, width)
        if key not in self._known:
            x = self._compute(instruction, frame, start, width)
            rounds = place in self._rounded or instruction.name == "convert"
            self._known[key] = x.astype(instruction.dtype).astype(jnp.float32) if rounds else x
        return self._known[key]

    def _compute(self, instruction: Instruction, frame: int, start: int, width: int) -> jax.Array:
        name, places, _, _, setting = instruction
        if name in ("row", "shared"):
            ref = self._rows[setting].at[frame] if name == "row" else self._shared[setting]
            x = ref[0] if width == 1 else threads.load(ref.at[pl.ds(start, width)], self._layout)
            return x.astype(jnp.float32)
        if name == "literal":
            return jnp.float32(float.fromhex(setting))
        if name in ("slice", "guard", "convert"):
            return self._columns(places[0], frame, start + setting if name == "slice" else start, width)
        if name in REDUCTIONS:
            return REDUCTIONS[name](self._whole(places[0], frame), (0,))
        if name == "depthwise":
            return self._filtered(instruction, frame, start, width)
        operands = [self._columns(place, frame, start, width) for place in places]
        if any(x.ndim for x in operands):
            operands = [self._spread(x, width) for x in operands]
        x, one = operands[0], np.float32(1)
        if name == "select_n":
            return jnp.where(x != 0, operands[2], operands[1])
        if name == "integer_pow":
            return functools.reduce(lax.mul, [x] * setting)
        if name == "logistic" and self._approximate:
            return lax.square(lax.rsqrt(one + lax.exp(-x)))  # Pallas has no fast division.
        y = ELEMENTWISE[name](*operands)
        return jnp.where(y, one, np.float32(0)) if name in COMPARISONS else y

    def _filtered(self, instruction: Instruction, frame: int, start: int, width: int) -> jax.Array:
        (source, taps, counts), terms = instruction.operands, []
        for tap, at in enumerate(range(frame, frame + self._history.shape[0] + 1, instruction.setting)):
            x = self._masked(source, counts, at, start, width)
            terms.append(x * self._columns(taps, 0, tap * instruction.width + start, width))
        return sum(terms[1:], terms[0])
