"""Runs a stream over a whole signal, in steps so wide that it costs what the whole-signal function does."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse import _tuning
from jpulse._frames import counting, keep, padded, window
from jpulse._stream.arguments import Prepared, Signature
from jpulse._stream.engine import Engine
from jpulse._stream.progress import HORIZON, TOO_SHORT, failure_of, share
from jpulse._stream.state import StreamState
from jpulse._types import Chunk
from jpulse._varying import vary_alike

Inputs = Mapping[int, jax.Array]


def widest_step(signature: Signature, engine: Engine) -> int:
    """The most pulses whose frames can be counted in an int32, with room for a delay."""
    return max(HORIZON // 2 // max(signature.frames, engine.longest_pulse), 1)


def length_of(signature: Signature, inputs: Inputs) -> int:
    """The frames of the first signal. Raises unless the others go with it."""
    given = [inputs[index].shape[slot.pulse.axis] for index, slot in enumerate(signature.slots) if slot.pulse]
    if given != (due := [share(given[0], pulse.frames, signature.frames) for pulse in signature.pulses]):
        raise ValueError(f"The signals must have lengths in proportion to their pulses: {due}, not {given}.")
    return given[0]


class Runner:
    """`Stream.run` for signals of one length."""

    def __init__(
        self,
        signature: Signature,
        engine: Engine,
        init: Callable[[], StreamState],
        advance: Callable[..., tuple[StreamState, list[Chunk]]],
        frames: int,
    ) -> None:
        self._signature, self._engine, self._init, self._advance = signature, engine, init, advance
        self._frames, self._lengths = frames, engine.output_lengths(frames)
        needed = (-(-(y.delay + n) // y.pulse) for y, n in zip(engine.outputs, self._lengths))
        self._steps = max(1, -(-frames // signature.frames), *needed)

    def __call__(self, weights: Prepared, inputs: Inputs, length: Any) -> tuple[list[Any], Any]:
        """The results, and the number of any cause of failure, or None if there can be none."""
        real = np.int32(min(self._frames, HORIZON)) if length is None else jnp.clip(length, 0, self._frames)
        chunks, ending = self._in_any_width(weights, inputs, real, length is not None)
        cause = failure_of(ending) if self._engine.assumptions else None
        if length is not None:
            cause = jnp.where(real < self._engine.min_length, TOO_SHORT, -1 if cause is None else cause)
        if cause is not None:
            chunks = [
                Chunk(keep(cause < 0, y, _missing(y.dtype), None), valid & (cause < 0)) for y, valid in chunks
            ]
        return chunks if length is not None else [chunk.data for chunk in chunks], cause

    def _in_any_width(self, weights: Prepared, inputs: Inputs, length: Any, ragged: bool) -> Any:
        widest = widest_step(self._signature, self._engine)
        blocks = -(-self._steps // min(_tuning.pulses_in_block(self._engine.bytes_per_pulse), widest))
        if blocks == 1:
            return self._at_once(weights, inputs, length)
        in_blocks = lambda weights, inputs, length: self._in_blocks(weights, inputs, length, blocks, ragged)
        if self._steps > widest:
            return in_blocks(weights, inputs, length)
        # A backward pass keeps every activation anyway, and is fastest with no loop.
        either = jax.custom_jvp(in_blocks)

        def rule(primals: Any, tangents: Any) -> Any:
            (leaves, tree), directions = jax.tree.flatten(primals), jax.tree.leaves(tangents)
            moving = {i: x for i, x in enumerate(directions) if not _is_zero(x)}
            operands = lambda moved: jax.tree.unflatten(tree, [moved.get(i, x) for i, x in enumerate(leaves)])
            at = lambda moved: self._at_once(*operands(moved))
            return jax.jvp(at, ({i: leaves[i] for i in moving},), (moving,))

        either.defjvp(rule, symbolic_zeros=True)
        return either(weights, inputs, length)

    def _signals(self, inputs: Inputs, change: Callable[[jax.Array, int, int], jax.Array]) -> Inputs:
        pulses = {index: self._signature.slots[index].pulse for index in inputs}
        return {
            i: change(x, pulse.axis, pulse.frames) if (pulse := pulses[i]) else x for i, x in inputs.items()
        }

    def _at_once(self, weights: Prepared, inputs: Inputs, length: Any) -> Any:
        filled = lambda x, axis, pulse: padded(x, axis, 0, self._steps * pulse - x.shape[axis])
        state, chunks = self._advance(None, weights, self._signals(inputs, filled), length, None)
        return [
            Chunk(window(data, y.delay, frames, y.axis), window(valid, y.delay, frames, 0))
            for (data, valid), y, frames in zip(chunks, self._engine.outputs, self._lengths)
        ], state.ending

    def _in_blocks(self, weights: Prepared, inputs: Inputs, length: Any, blocks: int, ragged: bool) -> Any:
        """Reads the signals and writes the results where they lie, so that nothing grows with the length."""
        width, outputs = -(-self._steps // blocks), self._engine.outputs
        like = jax.tree.leaves([weights, inputs, length])
        varying = lambda tree: jax.tree.map(lambda x: vary_alike([x], like)[0], tree)

        def one(block: jax.Array, carry: Any) -> Any:
            state, results, counts = carry
            chunks = self._signals(inputs, lambda x, axis, n: _taken(x, block * (width * n), width * n, axis))
            remaining = (length if ragged else self._frames) - block * (width * self._signature.frames)
            state, out = self._advance(state, weights, chunks, remaining.astype(np.int32), None)
            results = [
                _placed(result, chunk.data, block * (width * y.pulse) - y.delay, y.axis)
                for result, chunk, y in zip(results, out, outputs)
            ]
            return varying(
                (state, results, [n + chunk.valid.sum(dtype=np.int32) for n, chunk in zip(counts, out)])
            )

        shapes = [(*y.shape[: y.axis], n, *y.shape[y.axis + 1 :]) for y, n in zip(outputs, self._lengths)]
        empty = [jnp.zeros(shape, y.dtype) for shape, y in zip(shapes, outputs)]
        first = varying((self._init(), empty, [jnp.int32(0)] * len(outputs)))
        state, results, counts = lax.fori_loop(0, blocks, one, first)
        valid = [jnp.asarray(counting(0, frames) < count) for frames, count in zip(self._lengths, counts)]
        return list(map(Chunk, results, valid)), state.ending


def _taken(x: jax.Array, start: jax.Array, frames: int, axis: int) -> jax.Array:
    """`frames` frames from `start` on. Those past the end hold anything."""
    x = padded(x, axis, 0, max(frames - x.shape[axis], 0))
    inside = jnp.minimum(start, x.shape[axis] - frames)
    return window(padded(window(x, inside, frames, axis), axis, 0, frames), start - inside, frames, axis)


def _placed(result: jax.Array, chunk: jax.Array, start: jax.Array, axis: int) -> jax.Array:
    """`result` with the chunk at `start`, as far as it lies inside. Later frames are for later chunks."""
    frames, size = min(chunk.shape[axis], result.shape[axis]), chunk.shape[axis]
    inside = jnp.clip(start, 0, result.shape[axis] - frames)
    shift = jnp.clip(inside - start, -frames, size)
    moved = window(padded(chunk, axis, frames, frames), frames + shift, frames, axis)
    moved = keep(counting(0, frames) >= -shift, moved, window(result, inside, frames, axis), axis)
    return lax.dynamic_update_slice_in_dim(result, moved, inside, axis, allow_negative_indices=False)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _missing(dtype: Any) -> np.ndarray:
    """NaN, or in a dtype that has none, what `jnp.take` fills in."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        return np.asarray(limits.min or limits.max, dtype)
    return np.asarray(np.nan, dtype)
