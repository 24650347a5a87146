"""How a stream ends or fails, and where one call of `step` lies in it.

A state's `ending` is two int32s. Once the input has ended, they are the steps taken since the one in which it
did, that one included, and the real frames in that step. Until then the second is `RUNNING`. After a failure
it is lower still, and numbers the cause.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse import _clock
from jpulse._frames import counting, keep

# Indices near a stream's ends are int32, with room to add a delay to a step count that has stopped at this.
HORIZON = 2**29

RUNNING = -1
TOO_SHORT = 0  # The first cause of failure, which any stream can have.


def failure_of(ending: Any) -> Any:
    """The number of the cause for which a stream has stopped. It is negative if it has not."""
    return RUNNING - 1 - ending[..., 1]


def share(length: Any, frames: int, of: int) -> Any:
    """`ceil(length * frames / of)`: one signal's length from another's, without overflow in an int32."""
    if frames == of:
        return length
    common = math.gcd(frames, of)
    return length // of * frames - (-(length % of) * (frames // common) // (of // common))


class Progress:
    """One call of `step`, which takes `width` pulses and advances by the first `pulses` of them.

    Attributes:
        clock: the steps before this call.
        age: the same as an int32, which stops growing long after the warm-up.
        frames: in one pulse of the first streamed argument.
        width: pulses in the chunk.
        pulses: how many of them count. It is the int `width` unless the caller has given it.
        length: the real frames in the first streamed argument's chunk.
        since_end: the steps from the one in which the input ends to this call's first. It is negative if the
            end lies later in this chunk.
        tail: the real frames in that step, or less than zero if there is no such step yet.
        is_first: it is known while tracing that no step came before.
    """

    def __init__(
        self,
        clock: jax.Array,
        ending: jax.Array,
        frames: int,
        width: int,
        length: Any,
        pulses: Any,
        is_first: bool,
    ) -> None:
        self.clock, self.age = clock, _clock.at_most(clock, HORIZON)
        self.frames, self.width, self.is_first = frames, width, is_first
        self.pulses: Any = width if pulses is None else jnp.clip(pulses, 0, width)
        running = ending[1] == RUNNING
        self.length = jnp.where(running, jnp.clip(length, 0, self.pulses * frames), 0)
        self._ends = running & (self.length < self.pulses * frames)
        whole, rest = (0, self.length) if width == 1 else jnp.divmod(self.length, frames)
        self.since_end = jnp.where(self._ends, -whole, ending[0])
        self.tail = jnp.where(self._ends, rest, ending[1])
        self._good_steps: Any = self.pulses
        self._outcome = self.tail

    @property
    def is_single(self) -> bool:
        """Whether the call is known to advance by exactly one pulse."""
        return isinstance(self.pulses, int) and self.pulses == 1

    def silenced(self, x: jax.Array, axis: int) -> jax.Array:
        """A streamed argument's chunk, with zeros past the end."""
        frames = x.shape[axis]
        return keep(counting(0, frames) < share(self.length, frames // self.width, self.frames), x, 0, axis)

    def start(self, pulse: int) -> jax.Array:
        """The position of the chunk's first frame in a signal with this pulse. Later it is merely large."""
        return jnp.minimum(self.age, HORIZON // pulse) * pulse

    def counted(self, pulse: int) -> Any:
        """Which frames of a chunk lie in the pulses that count."""
        return counting(0, self.width * pulse) < self.pulses * pulse

    def require_length(self, least: int) -> None:
        """Stops the stream if its input ends here, with fewer frames than `least`."""
        if least:
            is_short = self._ends & (self.start(self.frames) + self.length < least)
            stopped = self.tail < RUNNING
            self._good_steps = jnp.where(stopped, 0, self._good_steps)
            self.fail(jnp.where(is_short, -self.since_end, self.width), TOO_SHORT)

    def fail(self, step: jax.Array, cause: int) -> None:
        """Stops the stream from this step of the chunk on. A step past the last changes nothing."""
        fails = step < self._good_steps
        self._good_steps = jnp.where(fails, step, self._good_steps)
        self._outcome = jnp.where(fails, RUNNING - 1 - cause, self._outcome)

    def valid(self, exists: jax.Array) -> jax.Array:
        """Those frames of an output that exist, lie in the pulses that count and come before any failure."""
        if isinstance(self._good_steps, int):
            return exists
        return exists & (counting(0, len(exists)) < self._good_steps * (len(exists) // self.width))

    def after(self) -> tuple[jax.Array, jax.Array]:
        """The next state's `clock` and `ending`."""
        since_end = jnp.where(self._outcome < 0, 0, jnp.minimum(self.since_end + self.pulses, HORIZON))
        return _clock.tick(self.clock, self.pulses), jnp.stack([since_end, self._outcome])


def first_ending() -> jax.Array:
    """The `ending` of a stream that has seen nothing."""
    return jnp.array(np.array([0, RUNNING], np.int32))


def past_end(since_end: Any, tail: Any, pulse: int, length: Any) -> jax.Array:
    """How far a step's first frame lies past a signal's end. It is very negative while the input runs.

    Both the steps and the signal's `length` count from some one step before the end.
    """
    return jnp.where(tail < 0, np.int32(-HORIZON), jnp.minimum(since_end, HORIZON // pulse) * pulse - length)
