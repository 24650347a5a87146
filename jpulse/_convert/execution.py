"""Runs one step of a plan."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse import _clock
from jpulse._convert.fusion import Fusion
from jpulse._convert.graph import Node, Read, Source, Span, Wire
from jpulse._convert.nodes.fixed import Argument, Constant
from jpulse._convert.nodes.guard import guard, keep
from jpulse._convert.plan import HORIZON, History, Plan
from jpulse._convert.state import RUNNING, StateLayout, StreamState
from jpulse._types import Chunk


def frames_beyond(plan: Plan, node: Node, steps: jax.Array, tail: jax.Array) -> jax.Array:
    """How far the start of a step lies past a signal's end, `steps` into the cycle where the input ended.

    It is very negative while the input runs.
    """
    pulse, lengths = plan.pulse(node), plan.lengths_in_cycle(node).astype(np.int32)
    if plan.measures.lengths[node].endless:
        return jnp.int32(-HORIZON)
    if np.array_equal(lengths, lengths[0] + np.arange(len(lengths))):
        length = tail + lengths[0]
    else:
        length = jnp.take(lengths, tail, mode="clip")
    return jnp.where(
        tail == RUNNING, np.int32(-HORIZON), jnp.minimum(steps, HORIZON // pulse) * pulse - length
    )


def is_done(plan: Plan, ending: jax.Array) -> jax.Array:
    """Whether the next step's chunks all lie past the end."""
    steps, tail = ending[..., 0], ending[..., 1]
    return jnp.all(
        jnp.stack([frames_beyond(plan, r.wire.node, steps, tail) + r.start >= 0 for r in plan.results]), 0
    )


class Step:
    """One step under way. Ops ask it where they are in the stream, and for their inputs.

    Attributes:
        clock: the steps before this one.
        age: the same as an int32, which stops growing long after the warm-up.
        inputs: the array in each slot that is not shared. Chunks are zero past the end.
    """

    def __init__(
        self,
        plan: Plan,
        layout: StateLayout,
        state: StreamState,
        weights: Mapping[Wire, jax.Array],
        inputs: Mapping[int, jax.Array],
        length: jax.Array,
    ) -> None:
        self.plan, self._layout, self._states = plan, layout, layout.unpack(state)
        self.clock, self.age = state.clock, _clock.at_most(state.clock, HORIZON)
        self._values: dict[Wire, jax.Array] = dict(weights)
        self._windows: dict[tuple[Wire, int, int], jax.Array] = {}
        self._once: dict[Hashable, Any] = {}

        ended, cycle = state.ending[1] != RUNNING, len(plan.padded) // plan.frames
        length = jnp.where(ended, np.int32(0), jnp.clip(length, 0, plan.frames))
        phase = _clock.modulo(state.clock, cycle) if cycle > 1 else np.int32(0)
        ends = jnp.where(
            length < plan.frames, jnp.stack([phase, phase * plan.frames + length]), np.int32(RUNNING)
        )
        self._steps, self._tail = jnp.where(ended, state.ending, ends)
        self.inputs = {slot: self._silenced(slot, x, length) for slot, x in inputs.items()}

    def _silenced(self, slot: int, x: jax.Array, length: jax.Array) -> jax.Array:
        pulse = self.plan.measures.signature.slots[slot].pulse
        if pulse is None:
            return x
        # Frame i is real if the first argument's frame in which it begins is.
        begins = np.arange(pulse.frames) * self.plan.frames // pulse.frames
        return keep(length > begins.astype(np.int32), x, 0, pulse.axis)

    def run(self, work: Sequence[Node | Fusion]) -> tuple[StreamState, list[Chunk]]:
        """The next state, and each output's chunk."""
        histories = dict(self.plan.histories)
        for item in work:
            if isinstance(item, Fusion) and item.history:
                del histories[item.history]
        for item in work:
            results = self._run_fusion(item) if isinstance(item, Fusion) else self._run(item)
            for wire, result in results.items():
                self._values[wire] = result
                if wire in histories:
                    self._advance(wire, histories[wire], result)
        chunks = [Chunk(self._read(read), self.exists(read)) for read in self.plan.results]
        steps = jnp.where(self._tail == RUNNING, np.int32(RUNNING), jnp.minimum(self._steps + 1, HORIZON))
        return self._layout.pack(
            _clock.tick(self.clock), jnp.stack([steps, self._tail]), self._states
        ), chunks

    def _run(self, node: Node) -> dict[Wire, jax.Array]:
        if isinstance(node.op, Constant):
            results: Sequence[Any] = [jnp.asarray(node.op.contents.array)]
        elif isinstance(node.op, Argument):
            results = [self.inputs[node.op.slot]]
        else:
            windows = list(map(self.window, self.plan.schedules[node].reads))
            self._states[node], results = node.op.step(node, self, windows, self._states.get(node, ()))
        return {Wire(node, output): result for output, result in enumerate(results)}

    def _run_fusion(self, fusion: Fusion) -> dict[Wire, jax.Array]:
        if fusion.history is None:
            return fusion.step(self, None)[1]
        history, results = fusion.step(self, *self._states[fusion.history])
        self._states[fusion.history] = [history]
        return results

    def window(self, read: Read) -> jax.Array:
        """The frames that a read takes in this step."""
        if read.wire.node.generated:
            return self.generate(read.wire, Span(read.start, read.frames, read.frames))
        return self._read(read)

    def _advance(self, wire: Wire, history: History, chunk: jax.Array) -> None:
        """Puts the chunk into its history, and takes out every window that will be read."""
        op, axis, pulse = history.op, history.axis, chunk.shape[history.axis]
        windows = [(op.history - back, back, frames) for back, frames in sorted(history.windows)]
        is_ring = op.is_ring(history.chunk)
        buffer = self._states[wire] if is_ring else self._states[wire][0]
        taps = {min(start + i, op.overlap) for start, _, frames in windows for i in range(0, frames, pulse)}
        if is_ring and len(taps) * pulse < op.overlap and len(taps) <= 64:
            buffer, pieces = op.taps(buffer, self.clock, chunk, sorted(taps))
            tapped = dict(zip(sorted(taps), pieces))

            def cut(start: int, frames: int) -> jax.Array:
                parts = []
                for at in range(start, start + frames, pulse):
                    tap, count = min(at, op.overlap), min(pulse, start + frames - at)
                    parts.append(lax.slice_in_dim(tapped[tap], at - tap, at - tap + count, axis=axis))
                return lax.concatenate(parts, axis)
        else:
            buffer, whole = op.advance(buffer, self.clock, chunk)
            cut = lambda start, frames: lax.slice_in_dim(whole, start, start + frames, axis=axis)  # type: ignore[assignment]
        self._states[wire] = buffer if is_ring else [buffer]
        self._windows.update(((wire, back, frames), cut(start, frames)) for start, back, frames in windows)

    def _read(self, read: Read) -> jax.Array:
        wire, plan = read.wire, self.plan
        origin, back = plan.origin(wire), plan.back(read)
        if back > 0:
            window = self._windows[origin, back, read.frames]
        elif read.frames == plan.pulse(wire.node):
            window = self._values[origin]
        else:
            window = lax.slice_in_dim(self._values[origin], -back, read.frames - back, axis=wire.axis)
        if (lead := plan.lead(wire)) and (back > 0 or plan.schedules[wire.node].ready):
            index, frames = self.index(read.start, read.frames, plan.pulse(wire.node)), self._lead(wire)
            early = (
                frames if frames.shape[wire.axis] == 1 else jnp.take(frames, index, wire.axis, mode="clip")
            )
            window = keep(index >= lead, window, early, wire.axis)
        return window if read.fill is None else keep(self.exists(read), window, read.fill, wire.axis)

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """`compute()`, the first time that `key` is asked for in this step."""
        if key not in self._once:
            self._once[key] = compute()
        return self._once[key]

    def index(self, start: int, frames: int, pulse: int) -> jax.Array:
        """The indices of a window's frames. Far from the start they are merely large."""
        offsets = np.arange(start, start + frames, dtype=np.int32)
        now = self.once(("now", pulse), lambda: jnp.minimum(self.age, HORIZON // pulse) * pulse)
        return self.once(("index", start, frames, pulse), lambda: now + _counting(offsets))

    def beyond(self, node: Node, start: int, frames: int) -> jax.Array:
        """A window's indices, less the signal's length. Far from the end they are merely large."""
        key = ("beyond", self.plan.pulse(node), id(self.plan.measures.lengths[node]))
        now = self.once(key, lambda: frames_beyond(self.plan, node, self._steps, self._tail))
        return now + _counting(np.arange(start, start + frames, dtype=np.int32))

    def exists(self, read: Read) -> jax.Array:
        """Which frames of a window are in the signal."""
        node, start, frames = read.wire.node, read.start, read.frames

        def compute() -> jax.Array:
            unended = self.beyond(node, start, frames) < 0
            return (
                unended if start >= 0 else unended & (self.index(start, frames, self.plan.pulse(node)) >= 0)
            )

        return self.once(("exists", id(self.plan.measures.lengths[node]), start, frames), compute)

    def valid(self, node: Node) -> jax.Array:
        """Which frames of the node's own chunk are in its signal, and not left to the lead."""
        schedule = self.plan.schedules[node]
        exists = self.exists(Read(Wire(node), -schedule.delay, self.plan.pulse(node)))
        return exists & self.is_ready(node) if schedule.ready else exists

    def valid_in_lead(self, node: Node, frames: int) -> jax.Array:
        """Which of the first frames of the node's lead are right, and in its signal."""
        if not self.plan.schedules[node].ready:
            return jnp.ones(frames, bool)
        start = self.index(0, 1, self.plan.pulse(node))
        return self.is_ready(node) & (self.beyond(node, 0, frames) - start < 0)

    def is_ready(self, node: Node) -> jax.Array:
        return self.age >= self.plan.schedules[node].ready

    def fixed(self, wire: Wire, guard_for: str | None = None) -> jax.Array:
        """A fixed value. If it comes from a signal's ends, it can be guarded until it is right."""
        node, value = wire.node, self._values[wire]
        if guard_for is None or node.source < Source.FIRST_FRAMES:
            return value
        right = self.is_ready(node)
        for signal in self.plan.last_frames_of(wire):
            right &= (
                self.beyond(signal.node, self.plan.pulse(signal.node) - self.plan.final(signal), 1)[0] >= 0
            )
        return guard(value, right, None, guard_for)

    def generate(self, wire: Wire, span: Span) -> jax.Array:
        """Frames of a generated signal."""
        return self.once((wire.node, span), lambda: wire.node.op.generate(wire.node, self, span))[wire.output]

    def _lead(self, wire: Wire) -> jax.Array:
        node = wire.node
        compute = lambda: node.op.lead(node, self, self.plan.lead(wire), self._states.get(node, ()))
        return self.once((node, "lead"), compute)[wire.output]

    def lead_is_uniform(self, wire: Wire) -> bool:
        """Whether the frames of a signal's lead are known to be all alike."""
        return bool(self.plan.lead(wire)) and self._lead(wire).shape[wire.axis] == 1

    def early(self, read: Read) -> jax.Array:
        """Frames of a signal's lead, counted from its first. Those before it are the read's fill."""
        wire, index = read.wire, np.arange(read.start, read.start + read.frames)
        if wire.node.generated:
            return self.generate(wire, Span(read.start, read.frames, 0))
        shape = wire.type.of(read.frames).shape
        if not self.plan.lead(wire):
            frames = jnp.zeros(shape, wire.type.dtype)
        elif self.lead_is_uniform(wire):
            frames = jnp.broadcast_to(self._lead(wire), shape)
        else:
            frames = jnp.take(self._lead(wire), index, wire.axis, mode="clip")
        return (
            keep(jnp.asarray(index >= 0), frames, read.fill, wire.axis)
            if read.fill is not None and read.start < 0
            else frames
        )


def _counting(offsets: np.ndarray) -> Any:
    """A run of integers, as an iota where a constant would be large."""
    return offsets if len(offsets) <= 16 else lax.iota(np.int32, len(offsets)) + offsets[0]
