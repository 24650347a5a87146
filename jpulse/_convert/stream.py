"""`pulsify`, and the stream that it returns."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.arguments import Prepared
from jpulse._convert.attempts import convert
from jpulse._convert.description import Description, describe
from jpulse._convert.execution import Step, is_done
from jpulse._convert.grouping import work_of
from jpulse._convert.layout import turn_time_first
from jpulse._convert.nodes.fixed import Argument
from jpulse._convert.plan import Plan
from jpulse._convert.state import StateLayout, StreamState
from jpulse._convert.weights import Weights
from jpulse._lanes.lanes import Lanes
from jpulse._lanes.structure import require_fit, size_in_bytes
from jpulse._types import SHARED, Chunk, Output
from jpulse._varying import vary_alike
from jpulse.pallas.primitive import Implementation, check_implementation


def pulsify(fn: Callable[..., Any], *args: Any, implementation: Implementation = None) -> "Stream":
    """Turns a function of a whole signal into a stream that gives the same result chunk by chunk.

    Args:
        fn: any JAX function. Each of its results needs a time axis.
        *args: one for each argument of `fn`. A `Pulse`, or a pytree of them, marks a streamed one, and
            `PerLane` one that differs between streams. Any other is an example: its arrays and floats stay
            arguments of `step`, and its other leaves are static.
        implementation: None for the faster one, or "xla", "pallas" or "interpret".

    Raises:
        NotStreamable: no stream equals `fn`, or jpulse knows of none.

    >>> from jpulse import Pulse
    >>> stream = pulsify(lambda x: x[1:] - x[:-1], Pulse((2,)))
    >>> state, out = stream.step(stream.init(), jnp.array([1.0, 4.0]))
    >>> print(out.data, out.valid)
    [0. 3.] [False  True]
    >>> print(stream.run(jnp.array([1.0, 4.0, 9.0])))
    [3. 5.]
    """
    check_implementation(implementation)
    return Stream(getattr(fn, "__name__", type(fn).__name__), args, *convert(fn, args, implementation))


class Stream:
    """Pure functions that run a whole-signal function a pulse at a time. Made by `pulsify`.

    Attributes:
        arguments: those given to `pulsify`, with shapes in place of shared arrays.
        outputs: the structure of the function's result, with an `Output` at each leaf.
        min_length: the stream equals the function on signals of at least this many frames.
    """

    def __init__(self, name: str, arguments: Sequence[Any], plan: Plan, out_tree: Any) -> None:
        self._name, self._plan, self._out_tree, self._signature = (
            name,
            plan,
            out_tree,
            plan.measures.signature,
        )
        self._layout, self._weights = StateLayout(plan), Weights(plan.nodes)
        turn_time_first(plan)
        self._work = work_of(plan, self._weights.nodes)
        self._state = jax.eval_shape(self._layout.init)
        examples = self._signature.join([slot.type for slot in self._signature.slots])
        self.arguments = tuple(
            example if kind == SHARED else given
            for example, given, kind in zip(examples, arguments, self._signature.roles)
        )
        self._outputs = [
            Output(r.wire.type.of(r.frames).shape, r.wire.type.dtype, r.wire.axis, -r.start)
            for r in plan.results
        ]
        self.outputs = out_tree.unflatten(self._outputs)
        self.min_length = plan.min_length
        self._init = jax.jit(self._layout.init)
        self._step, self._run = jax.jit(self._trace_step), jax.jit(self._trace_run)
        self._compute = jax.jit(self._weights.compute)
        self._done = jax.jit(lambda ending: is_done(plan, ending))

    def __repr__(self) -> str:
        pulses = ", ".join(map(repr, self._signature.pulses))
        return (
            f"Stream({self._name}: {pulses} -> {self.outputs}, {size_in_bytes(self._state):,} bytes a lane)"
        )

    def init(self) -> StreamState:
        """The state of a stream that has seen nothing."""
        return self._init()

    def prepare(self, *shared: Any) -> Any:
        """Does the work that depends on the shared arguments alone.

        The result stands in for them in `step`, `run`, `lanes.step` and `Pool`. It is a pytree of arrays, or
        a tuple of them if there are several shared arguments.
        """
        weights = self._signature.shared(shared)
        if not isinstance(weights, Prepared):
            weights = self._prepared(weights, self._compute)
        return (
            weights if len(shared) == 1 else (weights, *[Prepared((), 0)] * (len(shared) - 1))[: len(shared)]
        )

    def step(self, state: StreamState, *args: Any, length: Any = None) -> tuple[StreamState, Any]:
        """Advances by one pulse, and returns the next state and a `Chunk` for each output.

        Args:
            state: from `init` or the last step. Donate it to have it updated in place.
            *args: the function's arguments, with a chunk for each streamed one.
            length: the real frames in the first streamed argument's chunk, if the signal ends in it. It is 0
                on all later steps. None is a full pulse.
        """
        frames = self._plan.frames
        if length is None:
            length = frames
        elif not isinstance(length, jax.core.Tracer):
            length = operator.index(length)
            if not 0 <= length <= frames:
                raise ValueError(f"length counts the real frames of a chunk, 0 to {frames}, so not {length}.")
        state, chunks = self._step(state, *self._signature.split(args, "step"), length)
        return state, self._out_tree.unflatten(chunks)

    def done(self, state: StreamState) -> jax.Array:
        """Whether the input has ended and every output frame has been given."""
        return self._done(state.ending)

    def run(self, *args: Any) -> Any:
        """The function's result on whole signals, computed by one scan of `step`."""
        return self._out_tree.unflatten(self._run(*self._signature.split(args, "run")))

    def lanes(self, n: int, **options: Any) -> Lanes:
        """`n` lanes of this stream. `options` go to `Lanes`."""
        in_axes = tuple(None if kind == SHARED else 0 for kind in self._signature.roles)
        return Lanes(
            self.init, self.step, n, in_axes=in_axes, done=self.done, pulse=self._plan.frames, **options
        )

    def describe(self) -> Description:
        """A table of all that holds state, with the stream's latency, receptive field and size."""
        return describe(self._name, self._plan, self._layout, self._work)

    def _slots(self, *, shared: bool) -> list[int]:
        return [i for i, slot in enumerate(self._signature.slots) if (slot.role == SHARED) == shared]

    def _prepared(self, weights: Prepared | Sequence[Any], compute: Any = None) -> Prepared:
        if isinstance(weights, Prepared):
            if weights.recipe != self._weights.recipe:
                raise ValueError("These weights were prepared for another stream. Use this one's `prepare`.")
            return weights
        arrays = dict(zip(self._slots(shared=True), self._signature.checked(weights, shared=True)))
        # Those that a step uses as they are stay out of the jit, which would copy them.
        computed = iter((compute or self._weights.compute)(arrays))
        kept = [
            arrays[n.op.slot] if isinstance(n.op, Argument) else next(computed) for n, _ in self._weights.kept
        ]
        return Prepared(tuple(kept), self._weights.recipe)

    def _trace_step(
        self, state: StreamState, weights: Prepared | Sequence[Any], others: Sequence[Any], length: Any
    ) -> tuple[StreamState, list[Chunk]]:
        require_fit(state, self._state, "This is not the state of one stream of this kind.")
        if jnp.ndim(length) or not jnp.issubdtype(jnp.result_type(length), jnp.integer):
            raise TypeError(f"length must be one integer, not {jax.typeof(length).str_short()}.")
        kept = dict(zip(self._weights.kept, self._prepared(weights).arrays))
        inputs = dict(zip(self._slots(shared=False), self._signature.checked(others, shared=False)))
        step = Step(self._plan, self._layout, state, kept, inputs, jnp.asarray(length, jnp.int32))
        return step.run(self._work)

    def _trace_run(self, weights: Prepared | Sequence[Any], others: Sequence[Any]) -> list[jax.Array]:
        plan, signature, weights = self._plan, self._signature, self._prepared(weights)
        others = signature.checked(others, shared=False, whole=True)
        pulses = [signature.slots[slot].pulse for slot in self._slots(shared=False)]
        signals = {i: (x, pulse) for i, (x, pulse) in enumerate(zip(others, pulses)) if pulse}
        length, *_ = given = [x.shape[pulse.axis] for x, pulse in signals.values()]
        if length < self.min_length:
            raise ValueError(
                f"The signal has {length} frames, but this stream needs at least {self.min_length}."
            )
        if given != (due := [-(-length * pulse.frames // plan.frames) for pulse in signature.pulses]):
            raise ValueError(
                f"The signals must have lengths in proportion to their pulses: {due}, not {given}."
            )
        cycles, rest = divmod(length, len(plan.padded))
        padded = cycles * len(plan.padded) + plan.padded[rest]
        frames = [max(0, int(plan.measures.lengths[read.wire.node](padded))) for read in plan.results]
        steps = max(1, *(-(-(out.delay + n) // out.pulse) for out, n in zip(self._outputs, frames)))

        def chunked(x: jax.Array, axis: int, pulse: int) -> jax.Array:
            pads = [(0, steps * pulse - n if i == axis else 0, 0) for i, n in enumerate(x.shape)]
            x = lax.pad(x, np.zeros((), x.dtype), pads).reshape(
                *x.shape[:axis], steps, pulse, *x.shape[axis + 1 :]
            )
            return jnp.moveaxis(x, axis, 0)

        def one(state: StreamState, turn: Any) -> tuple[StreamState, list[jax.Array]]:
            chunks, remaining = turn
            state, out = self._step(
                state, weights, [chunks.get(i, x) for i, x in enumerate(others)], remaining
            )
            return varying(state), [chunk.data for chunk in out]

        def joined(y: jax.Array, out: Output, n: int) -> jax.Array:
            y = jnp.moveaxis(y, 0, out.axis).reshape(*out.shape[: out.axis], -1, *out.shape[out.axis + 1 :])
            return lax.slice_in_dim(y, out.delay, out.delay + n, axis=out.axis)

        varying = lambda state: jax.tree.map(lambda x: vary_alike([x], [*others, *weights.arrays])[0], state)
        chunks = {i: chunked(x, pulse.axis, pulse.frames) for i, (x, pulse) in signals.items()}
        remaining = np.clip(length - plan.frames * np.arange(steps), 0, plan.frames).astype(np.int32)
        results = lax.scan(one, varying(self._layout.init()), (chunks, remaining))[1]
        return list(map(joined, results, self._outputs, frames))
