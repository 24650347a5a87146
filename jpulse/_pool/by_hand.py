"""Describes a step written by hand, so that a pool can serve it."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._convert.nodes.guard import keep
from jpulse._lanes.arguments import split
from jpulse._lanes.lanes import Lanes
from jpulse._types import SHARED, STREAMED, Chunk, Output, PerLane, Pulse, role


@dataclasses.dataclass(frozen=True, repr=False)
class HandStream:
    """What `from_step` returns. Its fields mean what they do on a stream from `pulsify`."""

    init: Callable[[], Any]
    step: Callable[..., tuple[Any, Any]]
    done: Callable[[Any], Any]
    arguments: tuple[Any, ...]
    outputs: Any
    min_length: int

    def __repr__(self) -> str:
        return f"HandStream({', '.join(map(repr, _pulses(self.arguments)))} -> {self.outputs})"

    def prepare(self, *shared: Any) -> Any:
        """The shared arguments as they are: a step written by hand does its own preparing."""
        return shared[0] if len(shared) == 1 else shared

    def lanes(self, n: int, **options: Any) -> Lanes:
        """`n` lanes of this stream."""
        in_axes = tuple(None if role(x) == SHARED else 0 for x in self.arguments)
        pulse = _pulses(self.arguments)[0].frames
        return Lanes(self.init, self.step, n, in_axes=in_axes, done=self.done, pulse=pulse, **options)


def from_step(
    init: Callable[[], Any],
    step: Callable[..., tuple[Any, Any]],
    *args: Any,
    done: Callable[[Any], Any] | None = None,
    axis: Any = 0,
    delay: Any = 0,
    min_length: int = 0,
) -> HandStream:
    """Makes a stream for `Pool` from `state, out = step(state, *args)`.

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
        min_length: a pool refuses to end a shorter signal.

    >>> def running_sum(total, x):
    ...     sums = total + jnp.cumsum(x)
    ...     return sums[-1], sums
    >>> stream = from_step(lambda: jnp.zeros(()), running_sum, Pulse(3))
    >>> state, out = stream.step(stream.init(), jnp.ones(3), length=2)
    >>> print(out.data, out.valid, stream.done(state))
    [1. 2. 0.] [ True  True False] True
    """
    streamed = _pulses(args)
    if not streamed or not all(isinstance(leaf, Pulse) for leaf in streamed):
        raise ValueError(
            "from_step: at least one argument must be a Pulse, or a pytree of nothing but Pulses."
        )
    layout, _, arrays = split([_example(x) for x in args], None)
    length = {"length": jax.ShapeDtypeStruct((), jnp.int32)} if done else {}
    traced = lambda arrays, length: step(init(), *layout.join((), arrays), **length)[1]
    is_chunk = lambda x: isinstance(x, Chunk)
    tree: Any
    results, tree = jax.tree.flatten(jax.eval_shape(traced, arrays, length), is_leaf=is_chunk)
    if not results or any(is_chunk(x) != bool(done) for x in results):
        raise ValueError(
            "from_step: a step returns Chunks if `done` is given, and plain arrays if it is not."
        )
    for_each = lambda prefix: jax.tree.leaves(jax.tree.broadcast(prefix, tree.unflatten(range(len(results)))))
    outputs = list(map(_output, results, for_each(axis), for_each(delay)))
    if done is None:
        ending = _Ending(init, step, args, outputs)
        init, step, done = ending.init, ending.step, ending.done
    return HandStream(init, step, done, args, tree.unflatten(outputs), operator.index(min_length))


def _pulses(arguments: tuple[Any, ...]) -> list[Any]:
    return jax.tree.leaves([x for x in arguments if role(x) == STREAMED])


def _example(argument: Any) -> Any:
    if isinstance(argument, PerLane):
        return argument.example
    if role(argument) == STREAMED:
        return jax.tree.map(lambda pulse: jax.ShapeDtypeStruct(pulse.shape, pulse.dtype), argument)
    return argument


def _output(result: Any, axis: int, delay: int) -> Output:
    data = result.data if isinstance(result, Chunk) else result
    if not -data.ndim <= axis < data.ndim or not data.shape[axis]:
        raise ValueError(f"from_step: an output of shape {data.shape} has no frames along axis {axis}.")
    if isinstance(result, Chunk) and (result.valid.shape, result.valid.dtype) != ((data.shape[axis],), bool):
        raise ValueError(
            f"from_step: a Chunk of shape {data.shape} needs a bool for each frame along axis {axis}."
        )
    if operator.index(delay) < 0:
        raise ValueError(f"from_step: delay must be at least 0, not {delay}.")
    return Output(data.shape, data.dtype, axis % data.ndim, delay)


class _Ending:
    """Gives a step that knows nothing of the end a `length`, `Chunk`s and `done`.

    Its state is the step's, and counters: whether the stream has ended, then for each output the frames still
    to drop, then those that are owed.
    """

    def __init__(self, init: Any, step: Any, arguments: tuple[Any, ...], outputs: list[Output]) -> None:
        self._init, self._step, self._arguments, self._outputs = init, step, arguments, outputs
        self._pulse = _pulses(arguments)[0].frames

    def init(self) -> Any:
        delays = [output.delay for output in self._outputs]
        return self._init(), jnp.array([0, *delays, *[0] * len(delays)], jnp.int32)

    def done(self, state: Any) -> jax.Array:
        return (state[1][0] > 0) & ~state[1][1 + len(self._outputs) :].any()

    def step(self, state: Any, *args: Any, length: Any = None) -> tuple[Any, Any]:
        inner, counters = state
        ended, (early, owed) = counters[0] > 0, counters[1:].reshape(2, -1)
        length = jnp.asarray(self._pulse if length is None else length, jnp.int32)
        length = jnp.where(ended, 0, jnp.clip(length, 0, self._pulse))

        def silenced(pulse: Pulse, x: Any) -> jax.Array:
            real = jnp.arange(pulse.frames, dtype=jnp.int32) < self._share(length, pulse.frames)
            return keep(real, jnp.asarray(x), 0, pulse.axis)

        marked = zip(self._arguments, args, strict=True)
        inner, out = self._step(
            inner, *(jax.tree.map(silenced, m, x) if role(m) == STREAMED else x for m, x in marked)
        )
        pulses = np.array([output.pulse for output in self._outputs], np.int32)
        owed += jnp.stack([self._share(length, output.pulse) for output in self._outputs])
        start = jnp.minimum(early, pulses)
        count = jnp.minimum(owed, pulses - start)
        chunks = []
        for i, (y, output) in enumerate(zip(jax.tree.leaves(out), self._outputs)):
            frame = jnp.arange(output.pulse, dtype=jnp.int32)
            valid = (frame >= start[i]) & (frame < start[i] + count[i])
            chunks.append(Chunk(keep(valid, jnp.asarray(y), 0, output.axis), valid))
        counters = jnp.concatenate(
            [(length < self._pulse).astype(jnp.int32)[None], early - start, owed - count]
        )
        return (inner, counters), jax.tree.unflatten(jax.tree.structure(out), chunks)

    def _share(self, length: jax.Array, frames: int) -> jax.Array:
        """`ceil(length * frames / pulse)`, in lowest terms so that it stays inside an int32."""
        common = int(np.gcd(frames, self._pulse))
        return -(-length * (frames // common) // (self._pulse // common))
