"""The values that a step has computed so far, and the three things that each op must be able to do."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._convert.emit.cursor import Cursor
from jpulse._convert.graph import timing
from jpulse._convert.graph.guard import gate, guard
from jpulse._convert.graph.nodes import Node, Op, Source, Wire, upstream
from jpulse._convert.graph.ops import Gate
from jpulse._frames import keep, window

Arrays = Sequence[jax.Array]


class Span(NamedTuple):
    """Step `n` means frames `n * pulse + start` onwards. With a pulse of 0 every step means the same."""

    start: int
    frames: int
    pulse: int


@functools.singledispatch
def step(op: Op, node: Node, signals: "Signals", state: Any) -> tuple[Any, Arrays]:
    """The node's next state, and this step's chunk of each result."""
    raise NotImplementedError(op)


@functools.singledispatch
def lead(op: Op, node: Node, signals: "Signals", frames: int) -> Arrays:
    """The first `frames` frames of each result, or one frame if they are all alike."""
    raise NotImplementedError(op)


@functools.singledispatch
def generate(op: Op, node: Node, signals: "Signals", span: Span) -> Arrays:
    """Any frames of a generated signal."""
    raise NotImplementedError(op)


class Signals:
    """Gives a node its inputs.

    Attributes:
        at: the step's place in the stream.
        values: each fixed value, and each signal's chunk.
        pasts: for a signal with a history, `cut(back, frames)` gives a window that starts before the chunk.
        states: each node's own, once it has stepped.
    """

    def __init__(self, at: Cursor) -> None:
        self.at = at
        self.values: dict[Wire, jax.Array] = {}
        self.pasts: dict[Wire, Callable[[int, int], jax.Array]] = {}
        self.states: dict[Node, Any] = {}
        self._leads: dict[Node, Arrays] = {}
        self._generated: dict[tuple[Node, Span], Arrays] = {}

    def windows(self, node: Node) -> list[jax.Array]:
        """What each of the node's reads takes."""
        windows = []
        for place, start, frames, fill, _ in node.timing.reads:
            wire = node.inputs[place]
            if wire.node.generated:
                windows.append(self.generate(wire, Span(start, self.at.width * frames, frames)))
            else:
                windows.append(self.read(wire, start, self.at.widened(frames, wire.node.pulse), fill))
        return windows

    def read(self, wire: Wire, start: int, frames: int, fill: Any = None) -> jax.Array:
        """A window of a signal, with `fill` for the frames outside it."""
        node, origin, gates = wire.node, wire, []
        while origin.node.timing.is_view:
            gates += [origin.node] if isinstance(origin.node.op, Gate) else []
            origin = origin.node.inputs[0]
        back = -node.timing.delay - start
        x = (
            self.pasts[origin](back, frames)
            if back > 0
            else window(self.values[origin], -back, frames, wire.axis)
        )
        x = functools.reduce(self.gated, gates, x)
        if (count := timing.lead(node)) and (back > 0 or node.timing.ready):
            index, early = self.at.index(start, frames, node.pulse), self._lead(wire)
            x = keep(index >= count, x, pick(early, index, wire.axis), wire.axis)
        return x if fill is None else keep(self.at.exists(node, start, frames), x, fill, wire.axis)

    def gated(self, x: jax.Array, node: Node) -> jax.Array:
        """`x` after a `Gate`. Until it is known which branch is taken, none counts as taken."""
        index = node.inputs[1]
        return gate(x, (self.values[index] == node.op.branch) & self.at.is_ready(index.node))

    def fixed(self, wire: Wire, hazard: str | None = None) -> jax.Array:
        """A fixed value. If it comes from a signal's ends, it can be guarded until it is right."""
        value, at = self.values[wire], self.at
        if hazard is None or wire.node.source < Source.FIRST_FRAMES:
            return value
        right = at.is_ready(wire.node)
        for signal in timing.last_frames_of(wire):
            right &= at.beyond(signal, -timing.final(signal), 1)[0] + at.pulses * signal.pulse >= 0
        return guard(value, right, None, hazard)

    def generate(self, wire: Wire, span: Span) -> jax.Array:
        """Frames of a generated signal."""
        for node in upstream([wire], stop=lambda x: not x.generated or (x, span) in self._generated):
            self._generated[node, span] = generate(node.op, node, self, span)
        return self._generated[wire.node, span][wire.output]

    def is_uniform(self, wire: Wire) -> bool:
        """Whether the frames of a signal's lead are known to be all alike."""
        return bool(timing.lead(wire.node)) and self._lead(wire).shape[wire.axis] == 1

    def early(self, wire: Wire, start: int, frames: int, fill: Any = None) -> jax.Array:
        """Frames of a signal's lead, counted from its first. Those before it are `fill`."""
        if wire.node.generated:
            return self.generate(wire, Span(start, frames, 0))
        shape, index = wire.type.of(frames).shape, np.arange(start, start + frames, dtype=np.int32)
        if not timing.lead(wire.node):
            early = jnp.zeros(shape, wire.type.dtype)
        elif start >= 0 and start + frames <= self._lead(wire).shape[wire.axis]:
            early = window(self._lead(wire), start, frames, wire.axis)
        else:
            early = jnp.broadcast_to(pick(self._lead(wire), index, wire.axis), shape)
        return keep(index >= 0, early, fill, wire.axis) if fill is not None and start < 0 else early

    def _lead(self, wire: Wire) -> jax.Array:
        for node in upstream([wire], stop=lambda x: x in self._leads or not timing.lead(x)):
            self._leads[node] = lead(node.op, node, self, timing.lead(node))
        return self._leads[wire.node][wire.output]


def pick(frames: jax.Array, which: Any, axis: int) -> jax.Array:
    """Some of the frames, or the only one."""
    return frames if frames.shape[axis] == 1 else jnp.take(frames, which, axis, mode="clip")
