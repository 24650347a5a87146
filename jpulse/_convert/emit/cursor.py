"""Where a step's frames lie in each signal: how far from its start, and how far from its end."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse import _clock
from jpulse._convert.graph.nodes import Ends, Node
from jpulse._convert.graph.ops import Exists
from jpulse._convert.graph.timing import ends_of
from jpulse._frames import counting
from jpulse._stream.progress import HORIZON, Progress, past_end


def frames_past_end(ends: Ends, pulse: int, frames: int, clock: Any, since_end: Any, tail: Any) -> jax.Array:
    """How far the start of a step lies past a signal's end. The input has `frames` in a step."""
    if ends.endless:
        return jnp.int32(-HORIZON)
    lengths, cycle = ends.in_cycle.astype(np.int32), len(ends.in_cycle) // frames
    phase = (_clock.modulo(clock, cycle) - since_end) % cycle if cycle > 1 else 0
    in_cycle = phase * frames + tail
    is_even = np.array_equal(lengths, lengths[0] + np.arange(len(lengths)))
    length = in_cycle + lengths[0] if is_even else jnp.take(lengths, in_cycle, mode="clip")
    return past_end(since_end + phase, tail, pulse, length)


class Cursor:
    """One step's place in the stream.

    Starts count as a `Read`'s do. Far from an end, indices are merely large.

    Attributes:
        clock, age, width, pulses, is_single, is_first: as in `Progress`.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress, self.fail = progress, progress.fail
        self.clock, self.age, self.is_single = progress.clock, progress.age, progress.is_single
        self.width, self.pulses, self.is_first = progress.width, progress.pulses, progress.is_first
        self._known: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """`compute()`, the first time that `key` is asked for in this step."""
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def frames(self, node: Node) -> int:
        """In the node's chunk."""
        return self.width * node.pulse

    def widened(self, frames: int, pulse: int) -> int:
        """What a single step's read of a signal with this pulse grows to."""
        return frames + (self.width - 1) * pulse

    def index(self, start: int, frames: int, pulse: int) -> jax.Array:
        """The indices of a window's frames."""
        now = self.once(("now", pulse), lambda: self._progress.start(pulse))
        return self.once(("index", start, frames, pulse), lambda: now + counting(start, frames))

    def beyond(self, node: Node, start: int, frames: int) -> jax.Array:
        """A window's indices, less the signal's length."""
        return self._past_end(ends_of(node), node.pulse) + counting(start, frames)

    def exists(self, node: Node, start: int, frames: int) -> jax.Array:
        """Which frames of a window are in the signal, and come in the pulses that count."""
        return self.mask(Exists(node.ends, node.pulse, node.timing.delay, start, frames))

    def mask(self, window: Exists) -> jax.Array:
        ends, pulse, delay, start, frames = window

        def inside() -> jax.Array:
            unended = self._past_end(ends, pulse) + counting(start, frames) < 0
            return unended if start >= 0 else unended & (self.index(start, frames, pulse) >= 0)

        exists = self.once(("exists", ends, start, frames), inside)
        return (
            exists
            if isinstance(self.pulses, int)
            else exists & (counting(start + delay, frames) < self.pulses * pulse)
        )

    def valid(self, node: Node) -> jax.Array:
        """Which frames of the node's own chunk are in its signal, and not left to the lead."""
        timing, frames = node.timing, self.frames(node)
        exists = self.exists(node, -timing.delay, frames)
        return (
            exists & (self.index(0, frames, node.pulse) >= timing.ready * node.pulse)
            if timing.ready
            else exists
        )

    def valid_in_lead(self, node: Node, frames: int) -> jax.Array:
        """Which of the first frames of the node's lead are right, and in its signal."""
        if not node.timing.ready:
            return jnp.ones(frames, bool)
        return self.is_ready(node) & (self.beyond(node, 0, frames) - self.index(0, 1, node.pulse) < 0)

    def is_ready(self, node: Node) -> jax.Array:
        """Whether the node is ready by the last step that counts."""
        return self.age + (self.pulses - 1) >= node.timing.ready

    def _past_end(self, ends: Ends, pulse: int) -> jax.Array:
        at = self._progress
        return self.once(
            ends, lambda: frames_past_end(ends, pulse, at.frames, at.clock, at.since_end, at.tail)
        )
