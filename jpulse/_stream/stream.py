"""The record of pure functions that `pulsify` and `from_step` return."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse import _clock, _marks
from jpulse._frames import keep
from jpulse._lanes.lanes import Lanes, require_within
from jpulse._lanes.structure import require_fit, size_in_bytes
from jpulse._stream import whole
from jpulse._stream.arguments import Prepared, Signature, unpacked
from jpulse._stream.description import Description
from jpulse._stream.engine import Engine, Named
from jpulse._stream.fingerprint import Fingerprint, checksum, digest
from jpulse._stream.progress import HORIZON, TOO_SHORT, Progress, failure_of, first_ending
from jpulse._stream.state import StreamState
from jpulse._types import PER_LANE, SHARED, STREAMED, Chunk, StreamFailed, array_type

Weights = Prepared | Sequence[Any]


class Stream:
    """Pure functions that run a model a pulse at a time. Made by `pulsify` or `from_step`.

    Attributes:
        arguments: those that it was made with, with shapes in place of shared arrays.
        outputs: the structure of the function's result, with an `Output` at each leaf.
        min_length: the stream equals the function on signals of at least this many frames.
    """

    def __init__(self, signature: Signature, engine: Engine) -> None:
        self.signature, self.engine = signature, engine
        self.arguments, self.min_length = signature.arguments, engine.min_length
        self.outputs = engine.out_tree.unflatten(engine.outputs)
        ports: list[Any] = [
            (x.role, array_type(x.type), x.pulse and (x.pulse.axis, x.pulse.multiple)) for x in engine.ports
        ]
        ports += [(array_type(y), y.axis, y.delay) for y in engine.outputs]
        self.fingerprint = Fingerprint(
            digest(engine.fingerprint.function, ports), engine.fingerprint.constants
        )
        self._owner = f"stream {digest(*self.fingerprint)[:16]}"
        self._init = jax.jit(self._trace_init)
        self._state = self._init.eval_shape()
        self._step, self._run = jax.jit(self._trace_step), jax.jit(self._trace_run)
        self._done, self._failed = jax.jit(self._trace_done), jax.jit(self._trace_failed)

    def __repr__(self) -> str:
        pulses, size = ", ".join(map(repr, self.signature.pulses)), size_in_bytes(self._state)
        return f"Stream({self.engine.name}: {pulses} -> {self.outputs}, {size:,} bytes a lane)"

    def init(self) -> StreamState:
        """The state of a stream that has seen nothing."""
        return self._init()

    def prepare(self, *shared: Any) -> Any:
        """Does the work that depends on the shared arguments alone.

        The result stands in for them in `step`, `run`, `lanes.step` and `Pool`. It is a pytree of arrays, or
        a tuple of them if there are several shared arguments.
        """
        stand_ins = (self.weights(shared), *[Prepared((), "")] * (len(shared) - 1))
        return stand_ins[0] if len(shared) == 1 else stand_ins[: len(shared)]

    def step(
        self, state: StreamState, *args: Any, length: Any = None, pulses: Any = None
    ) -> tuple[StreamState, Any]:
        """Advances by one pulse or several, and returns the next state and a `Chunk` for each output.

        Args:
            state: from `init` or the last step. Donate it to have it updated in place.
            *args: the function's arguments, with a chunk of whole pulses for each streamed one.
            length: the real frames in the first streamed argument's chunk, if the signal ends in it. It is 0
                on all later steps. None is a full chunk.
            pulses: how many of the chunk's pulses to take, by default all. The others have no effect, and
                their outputs are not valid. This does not end the stream.
        """
        weights, others = self.signature.split(args, "step")
        if length is None and pulses is None:
            length = np.int32(HORIZON)  # The same program as with a length, so that the end compiles nothing.
        else:
            length, pulses = self._counts(others, length, pulses)
        if (converting := _marks.converting.value) and converting.nested is not None:
            return state, self._opaque(converting.nested, state, weights, others, length, pulses)
        state, chunks = self._step(state, weights, others, length, pulses)
        return state, self.engine.out_tree.unflatten(chunks)

    def done(self, state: StreamState) -> jax.Array:
        """Whether no valid frame is left to come: the stream has ended and drained, or has failed."""
        return self._done(state)

    def failed(self, state: StreamState) -> jax.Array:
        """Whether the stream has stopped rather than give a wrong frame."""
        return self._failed(state)

    def failure(self, state: StreamState) -> StreamFailed | None:
        """Why one stream has stopped, as an error to raise. None if it has not."""
        self._require_own(state)
        cause = int(failure_of(np.asarray(state.ending)))
        return None if cause < 0 else self.error(cause)

    def run(self, *args: Any, length: Any = None) -> Any:
        """The function's result on whole signals, computed by wide steps.

        Args:
            *args: the function's arguments.
            length: the real frames of the first signal, if it is padded. It may be traced. Each result is
                then a `Chunk`, whose valid frames come first.

        Raises:
            StreamFailed: the stream stops on this input. Under a transformation, where that cannot be known
                in time, the results are NaN instead.
        """
        weights, others = self.signature.split(args, "run")
        results, cause = self._run(weights, others, length if length is None else _as_count(length))
        if cause is not None and not isinstance(cause, jax.core.Tracer) and (number := int(cause)) >= 0:
            raise self.error(number)
        return self.engine.out_tree.unflatten(results)

    def lanes(self, n: int, **options: Any) -> Lanes:
        """`n` lanes of this stream. `options` go to `Lanes`."""
        return _StreamLanes(self, n, **options)

    def describe(self) -> Description:
        """A table of all that holds state, with the stream's latency, receptive field and size."""
        return self.engine.describe()

    def graph(self, stage: str = "fuse") -> str:
        """The compiler's graph as text, after "measure", "schedule", "hoist", "layout", "fuse" or "chain"."""
        return self.engine.graph(stage)

    def error(self, cause: int, length: int | None = None) -> StreamFailed:
        """The error for a cause of failure, by its number. The signal's `length` may be known."""
        if cause != TOO_SHORT:
            return StreamFailed(self.engine.assumptions[cause - 1])
        has = "is shorter" if length is None else f"has {length}"
        return StreamFailed(
            f"{self.engine.name} needs at least {self.min_length} frames (min_length), and the signal {has}."
            f"{self.engine.source}\n  Repair: give it more frames, or pad it, before it ends."
        )

    def weights(self, shared: Sequence[Any]) -> Prepared:
        """What `advance` needs of the shared arguments, and of the arrays that the function closes over."""
        weights = self.signature.shared(shared)
        if isinstance(weights, Prepared):
            self._prepared(weights)
            return weights
        arrays = self._checked(weights)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays.values())
        checksums = None if is_traced else self._checksums(arrays)
        prepared = Prepared(self.engine.prepare(arrays, repeats=False), self.engine.recipe, (), checksums)
        return prepared.packed(self.engine.packing(prepared.arrays))

    def to_named(self, state: StreamState) -> Named:
        """A state as arrays that are named for what they hold, in no particular layout."""
        return {"steps": state.clock, "end": state.ending, **self.engine.to_named(state)}

    def from_named(self, named: Named) -> StreamState:
        """The inverse of `to_named`."""
        contents = self.engine.from_named(named["steps"], named)
        return StreamState(named["steps"], named["end"], *contents, {self._owner: ()})

    def owns(self, state: StreamState) -> bool:
        """Whether a state, or a batch of them, is of this stream."""
        return self._owner in (state.owner or ())

    def advance(
        self,
        state: StreamState | None,
        weights: Prepared,
        inputs: Mapping[int, Any],
        length: Any,
        pulses: Any,
    ) -> tuple[StreamState, list[Chunk]]:
        """`step` on checked arrays. A state of None is the first, whose empty past need not be read."""
        signature, is_first, state = self.signature, state is None, state or self._trace_init()
        width = signature.width_of({index: x.shape for index, x in inputs.items()})
        progress = Progress(state.clock, state.ending, signature.frames, width, length, pulses, is_first)
        progress.require_length(self.min_length)
        silenced = lambda x, pulse: progress.silenced(x, pulse.axis) if pulse else x
        inputs = {index: silenced(x, signature.slots[index].pulse) for index, x in inputs.items()}
        contents, chunks = self.engine.step(state, progress, weights, inputs)
        valid = [progress.valid(chunk.valid) for chunk in chunks]
        chunks = [Chunk(keep(v, x.data, 0, y.axis), v) for v, x, y in zip(valid, chunks, self.engine.outputs)]
        return StreamState(*progress.after(), *contents, state.owner), chunks

    def _trace_init(self) -> StreamState:
        return StreamState(_clock.start(), first_ending(), *self.engine.init(), {self._owner: ()})

    def _trace_done(self, state: StreamState) -> jax.Array:
        drained = functools.reduce(lambda f, _: jax.vmap(f), state.clock.shape[:-1], self.engine.drained)
        return self._trace_failed(state) | drained(state)

    def _trace_failed(self, state: StreamState) -> jax.Array:
        self._require_own(state)
        return failure_of(state.ending) >= 0

    def _require_own(self, state: Any) -> None:
        if isinstance(state, StreamState) and not self.owns(state):
            raise ValueError(
                f"This is not the state of one stream of this kind: it is not from {self.engine.name} as "
                "this stream has it, with the same pulse, arguments and constants. Begin with its `init()`."
            )

    def _checked(self, shared: Sequence[Any]) -> dict[int, jax.Array]:
        return self.signature.checked(dict(zip(self.signature.indices(SHARED), shared)))

    def _prepared(self, weights: Weights, repeats: bool = False) -> Prepared:
        if not isinstance(weights, Prepared):
            return Prepared(self.engine.prepare(self._checked(weights), repeats), self.engine.recipe)
        if weights.recipe != self.engine.recipe:
            raise ValueError("These weights were prepared for another stream. Use this one's `prepare`.")
        return weights

    def _checksums(self, shared: Mapping[int, jax.Array]) -> list[jax.Array]:
        """A step written by hand may take prepared weights, whose layout must not count."""
        arguments = self.signature.join([shared.get(i) for i in range(len(self.signature.slots))])
        given = unpacked([arguments[i] for i in self.signature.positions(SHARED)])
        return [checksum(x) for x in jax.tree.leaves(given) if isinstance(x, jax.Array)]

    def _by_slot(self, others: Sequence[Any]) -> dict[int, Any]:
        return dict(zip(self.signature.indices(STREAMED, PER_LANE), others))

    def _width(self, others: Sequence[Any], seat_axes: int = 0) -> int:
        return self.signature.width_of({i: np.shape(x)[seat_axes:] for i, x in self._by_slot(others).items()})

    def _counts(self, others: Sequence[Any], length: Any, pulses: Any) -> tuple[Any, Any]:
        """`length` and `pulses`, checked if they are concrete."""
        length, pulses = (None if count is None else _as_count(count) for count in (length, pulses))
        if isinstance(length, np.int32) and not 0 <= length <= self.signature.frames:
            frames = self._width(others) * self.signature.frames
            if not 0 <= length <= frames:
                raise ValueError(f"length counts the real frames of a chunk, 0 to {frames}, so not {length}.")
        if isinstance(pulses, np.int32) and not 0 <= pulses <= (width := self._width(others)):
            raise ValueError(f"pulses counts the pulses of a chunk to take, 0 to {width}, so not {pulses}.")
        return np.int32(HORIZON) if length is None else length, pulses

    def _trace_step(
        self, state: StreamState, weights: Weights, others: Sequence[Any], length: Any, pulses: Any
    ) -> tuple[StreamState, list[Chunk]]:
        self._require_own(state)
        require_fit(state, self._state, "This is not the state of one stream of this kind.")
        width = self._width(others)
        if width > (most := whole.widest_step(self.signature, self.engine)):
            raise ValueError(f"A step of this stream takes at most {most:,} pulses, not {width:,}.")
        inputs = self.signature.checked(self._by_slot(others), width)
        pulses = None if pulses is None else _one_int32("pulses", pulses)
        return self.advance(
            state, self._prepared(weights, repeats=True), inputs, _one_int32("length", length), pulses
        )

    def _trace_run(self, weights: Weights, others: Sequence[Any], length: Any) -> tuple[list[Any], Any]:
        inputs = self.signature.checked(self._by_slot(others), None)
        frames = whole.length_of(self.signature, inputs)
        if frames < self.min_length:
            raise self.error(TOO_SHORT, frames)
        length = None if length is None else _one_int32("length", length)
        runner = whole.Runner(self.signature, self.engine, self._trace_init, self.advance, frames)
        return runner(self._prepared(weights), inputs, length)

    def _opaque(self, nested: Any, state: StreamState, weights: Weights, *arguments: Any) -> Any:
        """In a step written by hand, a fingerprint sees which stream is called, but not how it works."""
        nested.add(self)
        with _marks.converting(None):
            chunks = self._step.eval_shape(state, weights, *arguments)[1]
        leaves, tree = jax.tree.flatten(chunks)
        given = [weights.checksums if isinstance(weights, Prepared) else weights, arguments]
        arrays, label = list(map(jnp.asarray, jax.tree.leaves(given))), digest(*self.fingerprint)
        stand_ins = [_marks.Opaque(f"{label} {i}", y.shape, y.dtype) for i, y in enumerate(leaves)]
        return self.engine.out_tree.unflatten(
            jax.tree.unflatten(tree, [_marks.call(y, *arrays) for y in stand_ins])
        )


class _StreamLanes(Lanes):
    """Lanes whose chunks may have any number of pulses."""

    def __init__(self, stream: Stream, n: int, **options: Any) -> None:
        in_axes = tuple(None if kind == SHARED else 0 for kind in stream.signature.roles)
        super().__init__(
            stream.init, stream.step, n, in_axes=in_axes, done=stream.done, failed=stream.failed, **options
        )
        self._signature = stream.signature

    def _check_keywords(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not keywords:
            return
        signature = self._signature
        first = jax.tree.leaves(args[signature.positions(STREAMED)[0]])[0]
        width = signature.width_of({signature.indices(STREAMED)[0]: np.shape(first)[1:]})
        frames, what = width * signature.frames, "pulse" if width == 1 else "chunk"
        require_within("length", keywords.get("length"), frames, f"the {what} of {frames} frames")
        require_within("pulses", keywords.get("pulses"), width, f"the {width} in the chunk")


def _as_count(count: Any) -> Any:
    """A concrete count in one type, so that steps share a trace."""
    return (
        count
        if isinstance(count, jax.core.Tracer)
        else np.int32(max(-HORIZON, min(operator.index(count), HORIZON)))
    )


def _one_int32(name: str, count: Any) -> jax.Array:
    if jnp.ndim(count) or not jnp.issubdtype(jnp.result_type(count), jnp.integer):
        raise TypeError(f"{name} must be one integer, not {jax.typeof(count).str_short()}.")
    return jnp.asarray(count, jnp.int32)
