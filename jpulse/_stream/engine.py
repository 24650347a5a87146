"""What differs between a converted function and a step written by hand."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jpulse._stream.arguments import Prepared, Slot
from jpulse._stream.description import Description
from jpulse._stream.fingerprint import Fingerprint
from jpulse._stream.packing import Packing
from jpulse._stream.progress import Progress
from jpulse._stream.state import StreamState
from jpulse._types import Chunk, Output

Contents = tuple[dict[str, jax.Array], tuple[Any, ...]]  # A state's `packed` and `rings`.
Named = dict[str, Any]


class Engine(abc.ABC):
    """The arithmetic of a stream. `Stream` adds the checks, the clock, the end, failure and lanes.

    Attributes:
        name: the function's.
        source: the line of a message that says where it is defined, if that is known.
        outputs: the leaves of the result, and `out_tree` its structure.
        min_length: the least input that has a result.
        fingerprint: of the function, and `ports` the arguments that go with it.
        recipe: tells this engine's prepared weights from another's.
        assumptions: for each way in which data can stop the stream, the message that says so.
        bytes_per_pulse: of the largest array that a step computes.
        longest_pulse: the most frames that any signal has in one step.
    """

    name: str
    source: str = ""
    outputs: list[Output]
    out_tree: Any
    min_length: int
    fingerprint: Fingerprint
    ports: Sequence[Slot]
    recipe: str
    assumptions: Sequence[str] = ()
    bytes_per_pulse: int
    longest_pulse: int

    @abc.abstractmethod
    def init(self) -> Contents: ...

    @abc.abstractmethod
    def prepare(self, shared: Mapping[int, jax.Array], repeats: bool) -> tuple[jax.Array, ...]:
        """What a step needs of the arrays in the shared slots. It `repeats` if it is part of every step."""

    def packing(self, weights: Sequence[jax.Array]) -> Packing:
        """The best layout of those for the default device, if they are to serve many steps."""
        return ()

    @abc.abstractmethod
    def step(
        self, state: StreamState, progress: Progress, weights: Prepared, inputs: Mapping[int, jax.Array]
    ) -> tuple[Contents, list[Chunk]]:
        """Advances by `progress.pulses`. `inputs` has the array in each slot that is not shared."""

    @abc.abstractmethod
    def drained(self, state: StreamState) -> jax.Array:
        """Whether the input has ended and every output frame has been given."""

    @abc.abstractmethod
    def output_lengths(self, length: int) -> list[int]:
        """The frames of each output for an input of this length. Raises if that is not known."""

    @abc.abstractmethod
    def to_named(self, state: StreamState) -> Named:
        """The state's contents by what they are, not by where they lie."""

    @abc.abstractmethod
    def from_named(self, clock: jax.Array, named: Named) -> Contents:
        """The inverse of `to_named`."""

    @abc.abstractmethod
    def from_format_1(self, old: Named, steps: int, length: int | None) -> Named:
        """The named state, clock and end included, from the arrays that release 0.1.0 pickled.

        The pool had fed that stream `steps` pulses, of a signal whose `length` it may have known.
        """

    @abc.abstractmethod
    def describe(self) -> Description: ...

    def graph(self, stage: str) -> str:
        """The compiler's graph after a stage, as text."""
        raise TypeError("A step written by hand has no graph. Use jax.make_jaxpr to see what it does.")
