"""Makes a stream of a step written by hand."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse import _clock, _marks
from jpulse._frames import by_pulse, counting, joined, keep
from jpulse._lanes.structure import size_in_bytes
from jpulse._stream import fingerprint, trees
from jpulse._stream.arguments import Prepared, Signature, unpacked
from jpulse._stream.description import Description, Row
from jpulse._stream.engine import Contents, Engine, Named
from jpulse._stream.progress import HORIZON, RUNNING, Progress, past_end, share
from jpulse._stream.state import StreamState
from jpulse._stream.stream import Stream
from jpulse._types import SHARED, STREAMED, Chunk, Output, array_type, role


def from_step(
    init: Callable[[], Any],
    step: Callable[..., tuple[Any, Any]],
    *args: Any,
    done: Callable[[Any], Any] | None = None,
    axis: Any = 0,
    delay: Any = 0,
    min_length: int = 0,
) -> Stream:
    """Makes a `Stream` from `state, out = step(state, *args)`.

    Without `done`, the step knows nothing of the end and returns plain arrays. It is fed zeros past the end.
    The first `delay` frames of an output are dropped, and the rest is cut in proportion to the input, rounded
    up. With `done`, the step also takes `length=`, returns `Chunk`s, and ends its stream as `pulsify`'s does.

    Args:
        init: `init()` gives the first state.
        step: advances one stream by a pulse.
        *args: as for `pulsify`: a `Pulse`, a `PerLane` or an example for each argument of `step`.
        done: `done(state)` says whether the stream has ended and drained.
        axis: the time axis of the outputs: an int, or a pytree prefix of ints.
        delay: how many frames the outputs lag, in the same form.
        min_length: a shorter signal has no result.

    >>> from jpulse import Pulse
    >>> def running_sum(total, x):
    ...     sums = total + jnp.cumsum(x)
    ...     return sums[-1], sums
    >>> stream = from_step(lambda: jnp.zeros(()), running_sum, Pulse(3))
    >>> state, out = stream.step(stream.init(), jnp.ones(3), length=2)
    >>> print(out.data, out.valid, stream.done(state))
    [1. 2. 0.] [ True  True False] True
    """
    if STREAMED not in map(role, args):
        raise ValueError(
            "from_step: at least one argument must be a Pulse, or a pytree of nothing but Pulses."
        )
    signature = Signature(args, "from_step")
    return Stream(signature, _ByHand(signature, init, step, done, axis, delay, operator.index(min_length)))


class _ByHand(Engine):
    """The user's state is the one entry of `rings`."""

    def __init__(
        self, signature: Signature, init: Any, step: Any, done: Any, axis: Any, delay: Any, min_length: int
    ) -> None:
        self._signature, self._init, self._step, self._done = signature, init, step, done
        self.name, self.min_length = getattr(step, "__name__", type(step).__name__), min_length
        self._state, self._nested = jax.eval_shape(lambda: init()), trees.Nested()
        portable = Signature(unpacked(signature.arguments), "from_step")
        self.ports = portable.slots
        arguments = self._state, [slot.type for slot in self.ports], np.int32(0)
        with _marks.converting(_marks.Converting(None, self._nested)), jax.default_matmul_precision(None):
            jaxpr, (state, out) = jax.make_jaxpr(functools.partial(self._call, portable), return_shape=True)(
                *arguments
            )
        results, self.out_tree = jax.tree.flatten(out, is_leaf=_is_chunk)
        if not results or any(_is_chunk(x) != bool(done) for x in results):
            raise ValueError(
                "from_step: a step returns Chunks if `done` is given, and plain arrays if it is not."
            )
        places = self.out_tree.unflatten(range(len(results)))
        for_each = lambda prefix: jax.tree.leaves(jax.tree.broadcast(prefix, places))
        self.outputs = list(map(_output, results, for_each(axis), for_each(delay)))

        given, returned = trees.leaf_names(self._state), trees.leaf_names(state)
        inputs = [*(name or "nested" for name in given), *map(str, range(len(self.ports) + 1))]
        outputs = [i for i in range(len(jaxpr.outvars)) if i >= len(returned) or returned[i]]
        self.fingerprint = fingerprint.of_trace(jaxpr, inputs, outputs)
        self.recipe = fingerprint.digest(
            *(array_type(signature.slots[i].type) for i in signature.indices(SHARED))
        )
        ports: list[Any] = [*signature.pulses, *self.outputs]
        self.bytes_per_pulse = max(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in ports) or 1
        self.longest_pulse = max(x.shape[x.axis] for x in ports)

    def _call(self, signature: Signature, state: Any, arrays: Sequence[Any], length: Any) -> tuple[Any, Any]:
        return self._step(state, *signature.join(arrays), **({"length": length} if self._done else {}))

    def init(self) -> Contents:
        return {}, (jax.tree.map(jnp.asarray, self._init()),)

    def prepare(self, shared: Mapping[int, jax.Array], repeats: bool) -> tuple[jax.Array, ...]:
        return tuple(shared.values())

    def step(
        self, state: StreamState, progress: Progress, weights: Prepared, inputs: Mapping[int, jax.Array]
    ) -> tuple[Contents, list[Chunk]]:
        arrays = {**dict(zip(self._signature.indices(SHARED), weights.arrays)), **inputs}

        def one(inner: Any, chunks: Mapping[int, jax.Array], length: jax.Array) -> tuple[Any, list[Any]]:
            inner, out = self._call(
                self._signature, inner, [chunks.get(i, arrays[i]) for i in range(len(arrays))], length
            )
            return inner, jax.tree.map(jnp.asarray, self.out_tree.flatten_up_to(out))

        if progress.is_single:
            inner, results = one(state.rings[0], {}, progress.length)
        else:
            inner, results = self._in_turn(one, state.rings[0], progress, inputs)
        if not self._done:
            results = [Chunk(y, self._exists(progress, output)) for y, output in zip(results, self.outputs)]
        return ({}, (inner,)), results

    def _in_turn(self, one: Any, inner: Any, progress: Progress, inputs: Mapping[int, jax.Array]) -> Any:
        """A wide step, as a loop of single ones."""
        width, frames = progress.width, progress.frames
        pulses = {index: pulse for index in inputs if (pulse := self._signature.slots[index].pulse)}
        chunks = {index: by_pulse(inputs[index], width, x.axis) for index, x in pulses.items()}

        def turn(inner: Any, given: Any) -> tuple[Any, list[Any]]:
            step, chunks = given
            stepped, results = one(inner, chunks, jnp.clip(progress.length - step * frames, 0, frames))
            if not isinstance(progress.pulses, int):
                stepped = jax.tree.map(
                    lambda new, old: keep(step < progress.pulses, new, old, None), stepped, inner
                )
            return stepped, results

        inner, results = lax.scan(turn, inner, (jnp.asarray(counting(0, width)), chunks))
        return inner, [
            Chunk(joined(y.data, output.axis), joined(y.valid, 0)) if self._done else joined(y, output.axis)
            for y, output in zip(results, self.outputs)
        ]

    def _past_end(self, since_end: jax.Array, tail: jax.Array, output: Output) -> jax.Array:
        length = share(tail, output.pulse, self._signature.frames)
        return past_end(since_end, tail, output.pulse, length) - output.delay

    def _exists(self, progress: Progress, output: Output) -> jax.Array:
        frame = counting(0, progress.width * output.pulse)
        begun = progress.start(output.pulse) + frame >= output.delay
        return begun & (self._past_end(progress.since_end, progress.tail, output) + frame < 0)

    def drained(self, state: StreamState) -> jax.Array:
        if self._done:
            return jnp.asarray(self._done(state.rings[0]))
        since_end, tail = state.ending
        return jnp.stack([self._past_end(since_end, tail, output) >= 0 for output in self.outputs]).all()

    def output_lengths(self, length: int) -> list[int]:
        if self._done:
            raise TypeError(
                "`run` cannot know how long the result of a step with `done=` is. Loop over `step`."
            )
        return [share(length, output.pulse, self._signature.frames) for output in self.outputs]

    def to_named(self, state: StreamState) -> Named:
        return trees.to_named("state", state.rings[0], self._nested)

    def from_named(self, clock: jax.Array, named: Named) -> Contents:
        return {}, (trees.from_named("state", named, self._state, self._nested),)

    def from_format_1(self, old: Named, steps: int, length: int | None) -> Named:
        """Without `done`, the state came with counters: ended, then frames to drop, then frames owed."""
        end = 0, RUNNING
        if not self._done and (counters := old["1"].tolist())[0]:
            assert length is not None
            last, tail = divmod(length, self._signature.frames)
            steps = last + HORIZON // 2
            early, owed = np.reshape(counters[1:], (2, -1)).tolist()
            for y, frames, to_drop, to_give in zip(self.outputs, self.output_lengths(length), early, owed):
                steps = (y.delay - to_drop + frames - to_give) // y.pulse if to_give else steps
            end = steps - last, tail
        inner = old if self._done else trees.under("0", old)
        named = trees.from_format_1("state", inner, self._state, self._nested)
        return {"steps": _clock.words(steps), "end": np.array(end, np.int32), **named}

    def describe(self) -> Description:
        frames, size = self._signature.frames, size_in_bytes(self._state)
        slowest = max(self.outputs, key=lambda y: y.delay / y.pulse)
        row = Row("step by hand", "", Fraction(slowest.pulse, frames), slowest.delay, size, "as written")
        return Description(self.name, (row,), frames, row.latency, None, size + 16)


def _is_chunk(x: Any) -> bool:
    return isinstance(x, Chunk)


def _output(result: Any, axis: int, delay: int) -> Output:
    data = result.data if isinstance(result, Chunk) else result
    if not -data.ndim <= axis < data.ndim or not data.shape[axis]:
        raise ValueError(f"from_step: an output of shape {data.shape} has no frames along axis {axis}.")
    if isinstance(result, Chunk) and (result.valid.shape, result.valid.dtype) != ((data.shape[axis],), bool):
        raise ValueError(
            f"from_step: a Chunk of shape {data.shape} needs a bool for each frame along axis {axis}."
        )
    if not 0 <= operator.index(delay) <= HORIZON // 2:
        raise ValueError(f"from_step: delay must be from 0 to {HORIZON // 2:,}, not {delay}.")
    return Output(data.shape, data.dtype, axis % data.ndim, operator.index(delay))
