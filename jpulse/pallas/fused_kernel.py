"""The kernel of a fused program. A row lies in a block's registers, as float32, and a bool as 0 or 1.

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

from jpulse.pallas import threads
from jpulse.pallas.fused import COMPARISONS, ELEMENTWISE, REDUCTIONS, THREADS, WIDEST, Instruction, Program

_BLOCK_VALUES = 2048  # Of a result. More frames share a block's weights, but take more registers.
_ENOUGH_BLOCKS = 1024
_FILTERED_AT_ONCE = 2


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
    own = frames if convolution else _frames_in_block(program, len(lanes) * frames)
    rows = rows if convolution else {i: x.reshape(-1, own, x.shape[-1]) for i, x in rows.items()}
    blocks = len(lanes) * frames // own
    # The fast functions are good to about 22 bits, except for tanh, which has 11.
    approximate = all(x.dtype.itemsize == 2 for x in program.instructions if x in results or x.name == "tanh")

    def body(lanes: Any, rows: Any, shared: Any, *outs: Any) -> None:
        index = lax.axis_index("block")
        rows, outs = {i: ref.at[index] for i, ref in rows.items()}, tuple(ref.at[index] for ref in outs)
        block = _Block(program, approximate, rows, shared)
        if pool is not None or blocks < _ENOUGH_BLOCKS // 2:
            block.load_weights()
        if pool is None:
            block.emit(range(own), outs)
        else:
            block.convolve(pool, lanes[index], outs)

    ys = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct((blocks, own, x.width), x.dtype) for x in results],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="fused",
        compiler_params=dataclasses.replace(
            threads.COMPILER_PARAMS, approx_math=approximate, reduction_scratch_bytes=128
        ),
        interpret=threads.interpreter(interpret),
    )(None if pool is None else lanes, rows, shared)
    ys = [y.reshape(len(lanes), frames, -1) for y in ys]
    return ring if pool is None else jax.freeze(pool).reshape(ring.shape), ys


def _frames_in_block(program: Program, frames: int) -> int:
    most = min(_BLOCK_VALUES // program.instructions[program.results[0]].width, frames // _ENOUGH_BLOCKS, 8)
    return max(n for n in range(1, max(most, 1) + 1) if frames % n == 0)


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
        self._reduced = [x.operands[0] for x in live if x.name in REDUCTIONS]
        # What is stored is rounded first, so that this launch and later ones see the same value.
        self._rounded = {*program.results, *(x.operands[0] for x in live if x.name == "depthwise")}

    def load_weights(self) -> None:
        """Starts loads that would otherwise wait for a reduction, where registers are to spare."""
        for place, x in enumerate(self._program.instructions):
            if x.name == "shared" and x.setting in self._shared and x.width <= WIDEST:
                self._whole(place, 0)

    def emit(self, frames: range, outs: Sequence[Any]) -> None:
        """Stores some frames of each result."""
        # No load can move above a store or a reduction's barrier, so all frames reach each of them together.
        for place in (*self._reduced, *self._program.results):
            for frame in frames:
                self._whole(place, frame)
        for frame, (place, out) in itertools.product(frames, zip(self._program.results, outs)):
            threads.store(out.at[frame], self._whole(place, frame).astype(out.dtype))

    def convolve(self, pool: Any, lane: jax.Array, outs: Sequence[Any]) -> None:
        """Stores every frame of each result, and the lane's new history."""
        ((source, _, counts),) = (x.operands for x in self._program.instructions if x.name == "depthwise")
        self._history, frames = pool.at[jnp.maximum(lane, 0)], outs[0].shape[0]
        past, width = self._history.shape
        for start in range(0, frames, _FILTERED_AT_ONCE):
            some = range(start, min(start + _FILTERED_AT_ONCE, frames))
            for at in range(past + min(some.stop + _FILTERED_AT_ONCE, frames)):  # And the next, for later.
                self._window(source, at, 0, width)
            self.emit(some, outs)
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
