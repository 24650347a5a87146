"""Checks, in one call, that a stream keeps the promises that `pulsify` makes. Needs the `testing` extra."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jpulse._convert.pulsify import pulsify
from jpulse._extras import needs_extra
from jpulse._lanes.structure import shapes_of
from jpulse._stream.arguments import Signature
from jpulse._types import SHARED, Chunk, Output, PerLane, Pulse

with needs_extra("testing"):
    import chex

__all__ = ["assert_streams"]

_LONG_FRAMES, _MOST_BYTES = 40_001, 2**27

Draw = Callable[[np.random.Generator, tuple[int, ...], np.dtype], np.ndarray]


def _draw(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return rng.integers(0, 2, shape)
    real, imaginary = rng.normal(size=(2, *shape))
    return real + 1j * imaginary if dtype.kind == "c" else real


def assert_streams(
    fn: Callable[..., Any],
    *args: Any,
    pulses: Sequence[int] = (1, 3),
    lengths: Sequence[int] | None = None,
    long: int | None = None,
    gradients: bool = True,
    tolerance: float = 1e-4,
    draw: Draw = _draw,
    seed: int = 0,
    convert: Callable[..., Any] = pulsify,
) -> None:
    """Raises an `AssertionError` that begins with the name of the first check that fails.

    | check | what must hold |
    |---|---|
    | state | a step keeps the state's structure, shapes and dtypes |
    | values | the valid frames equal `fn`'s result, though NaN follows the end, and the rest are zero |
    | widths | the same holds if steps of one pulse, of several and of none take turns |
    | long | and on one long signal |
    | traces | all steps of a stream share one trace |
    | gradients | those of a scan of `step` equal `fn`'s, for every inexact argument |
    | lanes | a stream is unharmed by joining late, by pauses, and by NaN beside it or before it |

    Args:
        fn: the whole-signal function.
        *args: as for `pulsify`, with real arrays as examples.
        pulses: values are checked with each `Pulse` this many times longer, and the rest at the first.
        lengths: of the first streamed argument. By default the shortest, a ragged one and a whole number of
            pulses.
        long: the frames of the long signal, or 0 for none. By default about 40,000, or fewer if an array in
            `fn` would then take over 128 MiB.
        gradients: False for a function that has none.
        tolerance: the greatest error, as a share of the greatest expected magnitude or of 1 if that is more.
        draw: `draw(rng, shape, dtype)` gives a signal. By default normal noise, or 0 and 1 for integers.
        seed: of `rng`.
        convert: `convert(fn, *args)` makes the stream. Use it to name an implementation, or to check a stream
            from `from_step` against `fn`.

    >>> assert_streams(lambda x: jnp.cumsum(x[1:]), Pulse((2,)))
    """
    if not pulses:
        raise ValueError("assert_streams: `pulses` must hold at least one factor.")
    rng = np.random.default_rng(seed)
    with jax.default_matmul_precision("highest"):
        for times in pulses:
            scaled = jax.tree.map(lambda x, n=times: _lengthened(x, n) if isinstance(x, Pulse) else x, args)
            subject = _Subject(fn, scaled, convert(fn, *scaled), tolerance, functools.partial(draw, rng))
            least, frames = max(subject.stream.min_length, 1), subject.signature.frames
            ragged = (-(-least // frames) + 4) * frames + (frames + 1) // 2
            subject.check_state()
            for length in lengths or (least, ragged, ragged + -ragged % frames + frames):
                subject.check_values(length)
            if times == pulses[0]:
                subject.check_widths("widths", ragged + 9 * frames, 5)
                if (longest := subject.affordable() if long is None else long) > ragged:
                    subject.check_widths("long", longest, -(-longest // (8 * frames)))
                if gradients:
                    subject.check_gradients(ragged)
                subject.check_lanes(ragged)


def _lengthened(pulse: Pulse, times: int) -> Pulse:
    shape = [size * times if axis == pulse.axis else size for axis, size in enumerate(pulse.shape)]
    return dataclasses.replace(pulse, shape=tuple(shape))


@contextlib.contextmanager
def _check(name: str, detail: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{name}: {detail}. {error}") from None


def _resized(x: Any, axis: int, start: int, frames: int, fill: Any) -> Any:
    """`frames` frames from `start` on, with `fill` past the end."""
    arrays = np if isinstance(x, np.ndarray) else jnp
    piece = x[(slice(None),) * axis + (slice(start, start + frames),)]
    pads = [(0, frames - size if i == axis else 0) for i, size in enumerate(piece.shape)]
    return arrays.pad(piece, pads, constant_values=fill)


def _poison(x: Any) -> Any:
    return np.nan if jnp.issubdtype(x.dtype, jnp.inexact) else 1


class _Subject:
    """One stream under test. Arguments travel as a flat list, with an array for each slot."""

    def __init__(self, fn: Any, args: Sequence[Any], stream: Any, tolerance: float, draw: Any) -> None:
        self.fn, self.stream, self.tolerance, self.draw = fn, stream, tolerance, draw
        self.signature, self.outputs = Signature(args), jax.tree.leaves(stream.outputs)
        examples = [x.example if isinstance(x, PerLane) else x for x in args]
        self.examples = [leaf for pair in enumerate(examples) for leaf in self.signature.arrays(*pair)]
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in self.examples):
            raise TypeError("assert_streams needs real arrays as examples, not ShapeDtypeStructs.")
        self.traces = 0
        self.step = jax.jit(self._counted_step)

    def _counted_step(self, state: Any, arrays: Sequence[Any], length: Any) -> Any:
        self.traces += 1
        return self._step(state, arrays, length)

    def _step(self, state: Any, arrays: Sequence[Any], length: Any, **pulses: int) -> tuple[Any, list[Chunk]]:
        state, out = self.stream.step(state, *self.signature.join(arrays), length=length, **pulses)
        return state, _chunks(out)

    def _map_signals(self, change: Callable[[Any, Pulse], Any], arrays: Sequence[Any]) -> list[Any]:
        return [change(x, slot.pulse) if slot.pulse else x for x, slot in zip(arrays, self.signature.slots)]

    def _type(self, pulse: Pulse, length: int) -> jax.ShapeDtypeStruct:
        frames = -(-length * pulse.frames // self.signature.frames)
        shape = tuple(frames if axis == pulse.axis else size for axis, size in enumerate(pulse.shape))
        return jax.ShapeDtypeStruct(shape, pulse.dtype)

    def signals(self, length: int) -> list[Any]:
        drawn = lambda _, x: np.asarray(self.draw(self._type(x, length).shape, x.dtype)).astype(x.dtype)
        return self._map_signals(drawn, self.examples)

    def turn(
        self, arrays: Sequence[Any], length: int, step: int, width: int = 1
    ) -> tuple[list[Any], np.int32]:
        """The arguments and `length` of a step of `width` pulses, after so many have been taken."""
        cut = lambda x, pulse: _resized(x, pulse.axis, step * pulse.frames, width * pulse.frames, _poison(x))
        frames = self.signature.frames
        return self._map_signals(cut, arrays), np.int32(np.clip(length - step * frames, 0, width * frames))

    def affordable(self) -> int:
        """The frames of the long signal."""
        length = max(_LONG_FRAMES, 64 * self.signature.frames + 1)
        while length > self.stream.min_length + 1:
            arrays = [self._type(x.pulse, length) if x.pulse else x.type for x in self.signature.slots]
            if _largest_array(jax.make_jaxpr(self.whole(length))(arrays)) <= _MOST_BYTES:
                break
            length = length * 2 // 3
        return length if length >= self.stream.min_length else 0

    def whole(self, length: int) -> Callable[[Sequence[Any]], list[jax.Array]]:
        """`fn` on signals of a length, zero-padded to the next that it accepts."""
        flat = lambda arrays: jax.tree.leaves(self.fn(*self.signature.join(arrays)))
        first_error = None
        for padded in range(length, length + 8 * self.signature.frames + 64):
            try:
                jax.eval_shape(flat, self.signature.whole(padded))
            except Exception as error:
                first_error = first_error or error
                continue
            grow = lambda x, pulse, n=padded: _resized(
                x, pulse.axis, 0, self.signature.frames_of(pulse, n), 0
            )
            return lambda arrays: flat(self._map_signals(grow, arrays))
        raise first_error or AssertionError

    def steps(self, length: int, expected: Sequence[Any]) -> int:
        """Enough to end the input and give every frame."""
        counts = [-(-(out.delay + y.shape[out.axis]) // out.pulse) for out, y in zip(self.outputs, expected)]
        return max(length // self.signature.frames + 1, *counts)

    def assert_close(self, actual: Sequence[Any], expected: Sequence[Any]) -> None:
        chex.assert_trees_all_equal_shapes_and_dtypes(list(actual), list(expected))
        for got, want in zip(map(np.asarray, actual), map(np.asarray, expected)):
            if jnp.issubdtype(want.dtype, jnp.inexact):
                got, want = (
                    x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got, want)
                )
                scale = np.abs(want[np.isfinite(want)]).max(initial=1)
                chex.assert_trees_all_close(got, want, rtol=0, atol=self.tolerance * scale)
            else:
                chex.assert_trees_all_equal(got, want)

    def assert_chunks_give(self, turns: Sequence[Sequence[Chunk]], expected: Sequence[Any]) -> None:
        joined = []
        for out, chunks in zip(self.outputs, zip(*turns)):
            data = np.concatenate([chunk.data for chunk in chunks], out.axis)
            valid = np.concatenate([chunk.valid for chunk in chunks])
            assert not np.compress(~valid, data, out.axis).any(), "A frame that is not valid is not zero."
            at = out.delay + np.arange(valid.sum())
            assert np.array_equal(np.flatnonzero(valid), at), f"Valid frames do not run on from {out.delay}."
            joined.append(np.compress(valid, data, out.axis))
        self.assert_close(joined, expected)

    def check_state(self) -> None:
        with _check("state", "a step changes its structure, a shape or a dtype"):
            before = jax.eval_shape(lambda: self.stream.init())
            after = jax.eval_shape(self._step, before, *self.turn(self.signals(1), 1, 0))[0]
            chex.assert_trees_all_equal_structs(before, after)
            chex.assert_trees_all_equal_shapes_and_dtypes(shapes_of(before), shapes_of(after))

    def check_values(self, length: int) -> None:
        arrays, state, turns = self.signals(length), self.stream.init(), []
        expected = jax.jit(self.whole(length))(arrays)
        with _check("values", f"wrong at a pulse of {self.signature.frames} and a length of {length}"):
            for step in range(self.steps(length, expected)):
                assert not self.stream.done(state), f"It is done after {step} steps, which is too soon."
                state, chunks = self.step(state, *self.turn(arrays, length, step))
                turns.append(chunks)
            self.assert_chunks_give(turns, expected)
            assert self.stream.done(state), "It is not done after its last frame."
        with _check("traces", "the state's type changes between steps, as a weak type does"):
            chex.assert_equal(self.traces, 1)

    def check_widths(self, name: str, length: int, width: int) -> None:
        arrays, state, turns, taken = self.signals(length), self.stream.init(), [], 0
        expected = jax.jit(self.whole(length))(arrays)
        with _check(name, f"wrong at a length of {length}, in steps of up to {width} pulses"):
            for count in itertools.cycle((None, width, 0, width // 2)):
                if count is None:
                    state, chunks = self.step(state, *self.turn(arrays, length, taken))
                else:
                    state, wide = self._step(state, *self.turn(arrays, length, taken, width), pulses=count)
                    chunks = [_first_pulses(y, out, count) for y, out in zip(wide, self.outputs)]
                turns.append(chunks)
                if (taken := taken + (1 if count is None else count)) >= self.steps(length, expected):
                    break
            self.assert_chunks_give(turns, expected)
            assert self.stream.done(state), "It is not done after its last frame."

    def check_gradients(self, length: int) -> None:
        arrays, whole = self.signals(length), self.whole(length)
        moving = [i for i, x in enumerate(arrays) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]
        expected = jax.eval_shape(whole, arrays)
        steps, rng = self.steps(length, expected), np.random.default_rng(0)
        directions = {
            i: _draw(rng, y.shape, y.dtype).astype(y.dtype)
            for i, y in enumerate(expected)
            if y.dtype.kind not in "biu"
        }
        if not moving or not directions:
            return

        def scanned(arrays: Sequence[Any]) -> list[jax.Array]:
            chunks, lengths = zip(*(self.turn(arrays, length, step) for step in range(steps)))
            xs = {i: jnp.stack(x) for i, x in enumerate(zip(*chunks)) if self.signature.slots[i].pulse}
            one = lambda state, x: self._step(state, [x[0].get(i, a) for i, a in enumerate(arrays)], x[1])
            turns = jax.lax.scan(one, self.stream.init(), (xs, np.array(lengths)))[1]
            return [
                _resized(
                    jnp.concatenate(list(chunk.data), out.axis), out.axis, out.delay, y.shape[out.axis], 0
                )
                for chunk, out, y in zip(turns, self.outputs, expected)
            ]

        def gradient(function: Any) -> Any:
            def loss(values: dict[int, Any]) -> jax.Array:
                results = function([values.get(i, x) for i, x in enumerate(arrays)])
                return jnp.stack(
                    [jnp.float32(jnp.vdot(d, results[i]).real) for i, d in directions.items()]
                ).sum()

            return jax.jit(jax.grad(loss))({i: jnp.asarray(arrays[i]) for i in moving})

        actual, wanted = gradient(scanned), gradient(whole)
        for i in moving:
            with _check("gradients", f"wrong for {self.signature.slots[i].name}"):
                self.assert_close([actual[i]], [wanted[i]])

    def check_lanes(self, length: int) -> None:
        lanes, signals = self.stream.lanes(3), [self.signals(length), self.signals(length)]
        expected = list(map(jax.jit(self.whole(length)), signals))
        steps, state = self.steps(length, expected[0]), lanes.init()
        poisoned = self._map_signals(
            lambda x, _: np.full_like(x, _poison(x)), self.turn(signals[0], length, 0)[0]
        )
        noise: Any = poisoned, np.int32(self.signature.frames)
        turns: tuple[list[Any], ...] = [], []
        # Lane 0 is fed NaN throughout. So is lane 1, until a reset hands it to a stream that keeps pausing.
        for turn in itertools.takewhile(lambda _: len(turns[1]) < steps, itertools.count()):
            if turn == 2:
                state = lanes.reset(state, np.array([1]))
            late = turn >= 2 and turn % 3 != 0
            own: list[Any] = [self.turn(x, length, len(done)) for x, done in zip(signals, turns)]
            rows, lengths = zip(own[0], own[1] if late else noise, noise)
            slots = self.signature.slots
            batch = [x[0] if slot.role == SHARED else jnp.stack(x) for slot, x in zip(slots, zip(*rows))]
            seats = np.array([2, 1 if late or turn < 2 else -1, 0])
            state, out = lanes.step(state, *self.signature.join(batch), seats=seats, length=np.array(lengths))
            for seat in range(1 + late):
                turns[seat].append([Chunk(chunk.data[seat], chunk.valid[seat]) for chunk in _chunks(out)])
        with _check("lanes", "a stream is disturbed by a neighbour that feeds NaN"):
            self.assert_chunks_give(turns[0], expected[0])
        with _check(
            "lanes", "a stream is disturbed by joining late, by pauses, or by its lane's last stream"
        ):
            self.assert_chunks_give(turns[1], expected[1])


def _first_pulses(chunk: Chunk, out: Output, count: int) -> Chunk:
    (data, valid), frames = jax.device_get(chunk), count * out.pulse
    assert not valid[frames:].any(), "A frame past `pulses` is valid."
    return Chunk(_resized(data, out.axis, 0, frames, 0), valid[:frames])


def _largest_array(jaxpr: Any) -> int:
    """In bytes."""
    avals = [var.aval for eqn in jaxpr.eqns for var in eqn.outvars if hasattr(var.aval, "dtype")]
    bodies = [body for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params)]
    return max([*(x.size * x.dtype.itemsize for x in avals), *map(_largest_array, bodies)], default=0)


def _chunks(out: Any) -> list[Chunk]:
    return jax.tree.leaves(out, is_leaf=lambda x: isinstance(x, Chunk))
