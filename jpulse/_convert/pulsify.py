"""`pulsify`, which takes a function through the stages, and the engine of the stream that it makes."""

import functools
import gc
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from jpulse import _tuning
from jpulse._convert import attempts, description, format1
from jpulse._convert.emit.cursor import frames_past_end
from jpulse._convert.emit.step import assumptions, emit_step, emit_weights
from jpulse._convert.graph import printing
from jpulse._convert.graph.nodes import Graph
from jpulse._convert.graph.ops import Argument
from jpulse._convert.graph.timing import ends_of
from jpulse._convert.passes.barriers import place_barriers
from jpulse._convert.passes.chain import is_link, join_chains
from jpulse._convert.passes.convolutions import fuse_convolutions
from jpulse._convert.passes.copying import copy_constants
from jpulse._convert.passes.fuse import fuse
from jpulse._convert.passes.hoist import hoist
from jpulse._convert.passes.layout import turn_time_first
from jpulse._convert.passes.pack import pack_weights
from jpulse._convert.passes.schedule import schedule
from jpulse._convert.passes.share import share_repeats
from jpulse._convert.passes.widen import widen_weights
from jpulse._convert.refusal import Refusal, quoted
from jpulse._convert.search import Search
from jpulse._convert.state import StateLayout
from jpulse._convert.trace.tracer import first_line
from jpulse._lanes.structure import size_in_bytes
from jpulse._stream import fingerprint
from jpulse._stream.arguments import Prepared, Signature
from jpulse._stream.description import Description
from jpulse._stream.engine import Contents, Engine, Named
from jpulse._stream.packing import Packing
from jpulse._stream.progress import Progress
from jpulse._stream.state import StreamState
from jpulse._stream.stream import Stream
from jpulse._types import Chunk, Output
from jpulse.pallas.platform import device_unsupported
from jpulse.pallas.primitive import Implementation, check_implementation

LayOut = Callable[[Graph], tuple[Graph, Packing]]

_FINGERPRINT_FRAMES = 4096


def pulsify(fn: Callable[..., Any], *args: Any, implementation: Implementation = None) -> Stream:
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
    signature = Signature(args)
    # Traces are millions of objects and hardly any garbage: collecting took a quarter of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return Stream(signature, _Converted(attempts.settle(fn, args, implementation)))
    except Refusal as refusal:
        raise attempts.public(refusal, fn) from None
    finally:
        if was_collecting:
            gc.enable()


class _Converted(Engine):
    """Takes the graph that a search has found through the passes, and emits it when a step is traced."""

    def __init__(self, search: Search) -> None:
        self._search, fn, self._implementation = search, search.tracer.fn, search.tracer.implementation
        self._frames, self.min_length = search.tracer.signature.frames, search.min_length
        self.name, self.source = getattr(fn, "__name__", type(fn).__name__), quoted(first_line(fn))
        self.out_tree, self.fingerprint = search.evidence.base.out_tree, self._fingerprint()
        self.ports = search.tracer.signature.slots
        search.tracer.forget()

        measured = copy_constants(search.domain.graph)
        self._scheduled = schedule(
            measured, self._frames, search.domain.padded, self.min_length, self._implementation
        )
        hoisted = hoist(self._scheduled)
        self._laid_out = place_barriers(turn_time_first(hoisted))
        self._stages = {
            "measure": measured,
            "schedule": self._scheduled,
            "hoist": hoisted,
            "layout": self._laid_out,
        }
        self._packed, self._fused = functools.cache(self._pack), functools.cache(self._fuse)
        self._layout = StateLayout(self._scheduled, self._implementation)
        assert hoisted.weights is not None
        self._weights = hoisted.weights
        self._compute = jax.jit(functools.partial(emit_weights, self._weights), static_argnames="repeats")

        results = self._scheduled.outputs
        self.outputs = [
            Output(y.type.of(y.node.pulse).shape, y.type.dtype, y.axis, y.node.timing.delay) for y in results
        ]
        self.assumptions = assumptions(self._scheduled)
        signals = [(node.pulse, kind) for node in self._scheduled.nodes if node.length for kind in node.types]
        self.longest_pulse = max(pulse for pulse, _ in signals)
        self.bytes_per_pulse = max(
            1, *(n * math.prod(kind.shape) * kind.dtype.itemsize for n, kind in signals)
        )

    @functools.cached_property
    def recipe(self) -> str:  # type: ignore[override]
        return fingerprint.digest(printing.text(self._weights))

    def _pack(self, lay_out: LayOut) -> tuple[Graph, Packing]:
        return lay_out(share_repeats(self._laid_out))

    def _fuse(self, is_single: bool, lay_out: LayOut | None = None) -> Graph:
        graph = self._packed(lay_out)[0] if lay_out else self._laid_out
        if self._implementation == "xla":
            return graph
        if lay_out is not pack_weights:
            return fuse(graph, filters=is_single)
        graph = fuse_convolutions(graph) if is_single else graph
        return join_chains(fuse(graph, filters=is_single, is_link=is_link))

    def _fingerprint(self) -> fingerprint.Fingerprint:
        """Of the trace at the first whole number of pulses from 4,096 frames on, padded to suit."""
        search = self._search
        least = max(_FINGERPRINT_FRAMES, 2 ** (self.min_length - 1).bit_length())
        trace = search.tracer(int(search.domain.pad(-(-least // self._frames) * self._frames)))
        jaxpr = (trace or search.evidence.long).jaxpr
        return fingerprint.of_trace(jaxpr, list(map(str, range(len(jaxpr.invars)))))

    def init(self) -> Contents:
        return self._layout.init()

    def prepare(self, shared: Mapping[int, jax.Array], repeats: bool) -> tuple[jax.Array, ...]:
        # Those that a step uses as they are stay out of the jit, which would copy them.
        kept = [wire.node.op for wire in self._weights.outputs]
        computed = iter(
            self._compute(shared, repeats=repeats) if not all(isinstance(x, Argument) for x in kept) else ()
        )
        return tuple(shared[op.slot] if isinstance(op, Argument) else next(computed) for op in kept)

    def packing(self, weights: Sequence[jax.Array]) -> Packing:
        if size_in_bytes(weights) > _tuning.MOST_WEIGHT_BYTES or any(map(_is_sharded, weights)):
            return ()
        if self._implementation in ("pallas", "interpret") or not (
            self._implementation or device_unsupported()
        ):
            packing = self._packed(pack_weights)[1]
        else:
            packing = self._packed(widen_weights)[1] if jax.default_backend() == "cpu" else ()
        return packing if any(place.columns or place.stored != place.dtype for place in packing) else ()

    def step(
        self, state: StreamState, progress: Progress, weights: Prepared, inputs: Mapping[int, jax.Array]
    ) -> tuple[Contents, list[Chunk]]:
        # Weights may have been prepared on another kind of device, or for another implementation.
        lay_out = pack_weights if any(place.columns for place in weights.packing) else widen_weights
        if not weights.packing or weights.packing != self._packed(lay_out)[1]:
            graph, weights = self._fused(progress.is_single), weights.unpacked()
        else:
            graph = self._fused(progress.is_single, lay_out)
        layout = self._layout
        parts, chunks = emit_step(
            graph, progress, layout.unpack(state), layout.pasts, weights.arrays, inputs, self._implementation
        )
        return layout.pack(parts), chunks

    def drained(self, state: StreamState) -> jax.Array:
        past_end = lambda x: frames_past_end(ends_of(x), x.pulse, self._frames, state.clock, *state.ending)
        return jnp.stack([past_end(y.node) >= y.node.timing.delay for y in self._scheduled.outputs]).all()

    def output_lengths(self, length: int) -> list[int]:
        search = self._search
        try:
            search.check_length(length)
        except Refusal as refusal:
            search.tracer.forget()
            # If what the function closes over has changed since, it is no longer the one that was converted.
            if self._fingerprint() == self.fingerprint:
                raise attempts.public(refusal, search.tracer.fn) from None
        finally:
            search.tracer.forget()
        return search.domain.output_lengths(length)

    def to_named(self, state: StreamState) -> Named:
        return self._layout.to_named(self._layout.unpack(state), state.clock)

    def from_named(self, clock: jax.Array, named: Named) -> Contents:
        return self._layout.pack(self._layout.from_named(named, clock))

    def from_format_1(self, old: Named, steps: int, length: int | None) -> Named:
        return format1.migrated(self._layout, old, self._frames)

    def describe(self) -> Description:
        graph, search, fused = self._scheduled, self._search, self._fused(True)
        return Description(
            self.name,
            description.rows_of(graph, fused, self._layout, self._frames, self._implementation),
            self._frames,
            max(Fraction(y.delay * self._frames, y.pulse) for y in self.outputs),
            description.receptive_field(graph, self._frames),
            size_in_bytes(jax.eval_shape(self.init)) + 16,
            description.sampled(search.evidence.sampled, search.longest),
        )

    def graph(self, stage: str) -> str:
        stages = self._stages | {"fuse": self._fused(True), "chain": self._fused(True, pack_weights)}
        if stage not in stages:
            raise ValueError(f"stage must be one of {', '.join(map(repr, stages))}, not {stage!r}.")
        return printing.text(stages[stage])


def _is_sharded(x: jax.Array) -> bool:
    """Whether devices hold different parts of it, as far as that is known. Packing would gather them."""
    if isinstance(x, jax.core.Tracer):
        return any(jax.typeof(x).sharding.spec)
    return not x.sharding.is_fully_replicated
