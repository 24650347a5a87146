"""The streaming graph: nodes, the wires between them, and what an op has to say about itself."""

import dataclasses
import enum
import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jpulse._convert.lengths import Length
from jpulse._convert.refusal import Site

if TYPE_CHECKING:
    from jpulse._convert.execution import Step
    from jpulse._convert.plan import Plan


class Source(enum.IntEnum):
    """The most that a value depends on."""

    WEIGHTS = 0
    LANE = 1
    FIRST_FRAMES = 2
    LAST_FRAMES = 3


class Type(NamedTuple):
    """An array. If it has a time `axis`, `shape` holds a 1 there."""

    shape: tuple[int, ...]
    dtype: Any
    axis: int | None = None

    def of(self, frames: int) -> jax.ShapeDtypeStruct:
        """So many frames of it."""
        shape = [frames if axis == self.axis else n for axis, n in enumerate(self.shape)]
        return jax.ShapeDtypeStruct(tuple(shape), self.dtype)


class Wire(NamedTuple):
    """One result of a node."""

    node: "Node"
    output: int = 0

    @property
    def type(self) -> Type:
        return self.node.types[self.output]

    @property
    def axis(self) -> int:
        """The time axis of a signal."""
        axis = self.type.axis
        assert axis is not None
        return axis


_counter = itertools.count()


class Node:
    """An op applied to wires. A signal has a time axis; any other value is fixed.

    Attributes:
        sizes: for a signal, its frames at each traced length.
        order: greater than that of every input.
        source: the most that its fixed inputs depend on.
        generated: a signal that depends on position alone, so any part of it can be made without state.
        unknowable: how many of its first frames come from the signal's end, as after `jnp.roll`. They must be
            dropped or overwritten before anything looks at them.
        fed: a signal that depends on a streamed argument.
    """

    def __init__(
        self,
        op: "Op",
        inputs: Sequence[Wire],
        types: Sequence[Type],
        sizes: dict[int, int] | None,
        site: Site | None,
    ) -> None:
        self.op, self.inputs, self.types, self.sizes, self.site = (
            op,
            tuple(inputs),
            tuple(types),
            sizes or {},
            site,
        )
        self.unknowable = 0
        self.order = next(_counter)
        self.is_signal = sizes is not None
        self.signals = [wire for wire in inputs if wire.node.is_signal]
        self.fixed = [wire for wire in inputs if not wire.node.is_signal]
        self.source: Source = max([op.source, *(wire.node.source for wire in self.fixed)])
        self.generated: bool = self.is_signal and op.generates and all(w.node.generated for w in self.signals)
        self.fed: bool = op.feeds or any(wire.node.fed for wire in self.signals)


def upstream(wires: Iterable[Wire], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The nodes that `wires` depend on, inputs first, short of those where `stop` holds."""
    found, pending = set(), [wire.node for wire in wires]
    while pending:
        node = pending.pop()
        if node not in found and not stop(node):
            found.add(node)
            pending += [wire.node for wire in node.inputs]
    return sorted(found, key=lambda node: node.order)


class Read(NamedTuple):
    """Step `n` takes frames `n * pulse + start` onwards, with `fill` for those outside the signal.

    The reader's own state keeps `held` frames before those.
    """

    wire: Wire
    start: int
    frames: int
    fill: Any = None
    held: int = 0


@dataclasses.dataclass(frozen=True)
class Schedule:
    """When a node's frames appear, and what it needs to make them.

    Frame `i` is at position `i + delay` of the joined steps. Padding in front makes the delay negative rather
    than cost latency: the frames that would lie before step `ready` form the signal's lead, which readers
    take from `Op.lead` instead of from their history.

    Attributes:
        delay: as above.
        reads: the windows that `Op.step` gets.
        ready: the step from which chunks and the lead are right. For a fixed value, from which it is.
        state: small arrays that start as zeros.
        init: makes any other state, which is left where it lies.
        same_chunks: the chunks are those of the first input, so its history serves both.
        remembers: its state can depend on frames however old.
        explain: names the implementation.
    """

    delay: int = 0
    reads: Sequence[Read] = ()
    ready: int = 0
    state: Sequence[jax.ShapeDtypeStruct] = ()
    init: Callable[[], Any] | None = None
    same_chunks: bool = False
    remembers: bool = False
    explain: Callable[[], str] | None = None


class Op:
    """What a node does. Subclasses are frozen dataclasses, equal when they do the same."""

    label = ""
    source = Source.WEIGHTS
    feeds = False
    generates = False

    def rate(self) -> Fraction:
        """Frames out for each frame of the first input."""
        return Fraction(1)

    def grain(self) -> int:
        """Its pulse must be a multiple of this."""
        return 1

    def length(self, given: Length) -> Length | None:
        """Its length from the first input's, or None to fit it to the traces."""
        return given

    def likely_offset(self) -> int | None:
        """A hint for that fit."""
        return None

    def least_input(self) -> int:
        """The fewest frames that its first input may have."""
        return 0

    def schedule(self, node: Node, plan: "Plan") -> Schedule:
        """For a fixed value the default serves."""
        return Schedule(ready=plan.ready(node))

    def step(
        self, node: Node, step: "Step", windows: Sequence[jax.Array], state: Any
    ) -> tuple[Any, Sequence[Any]]:
        """The next state, and this step's chunk of each result."""
        raise NotImplementedError

    def lead(self, node: Node, step: "Step", frames: int, state: Any) -> Sequence[jax.Array]:
        """The first `frames` frames of each result, or one frame if they are all alike."""
        raise NotImplementedError

    def generate(self, node: Node, step: "Step", span: "Span") -> Sequence[jax.Array]:
        """Any frames of a generated signal."""
        raise NotImplementedError


class Span(NamedTuple):
    """Step `n` means frames `n * pulse + start` onwards. With a pulse of 0 every step means the same."""

    start: int
    frames: int
    pulse: int


class Same:
    """An array that is equal to any other with the same contents, NaN included."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Same):
            return False
        a, b = self.array, other.array
        if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
            return a is b
        if jax.dtypes.issubdtype(getattr(a, "dtype", bool), jax.dtypes.prng_key):
            a, b = map(jax.random.key_data, (a, b))
        a, b = np.asarray(a), np.asarray(b)
        return a.shape == b.shape and a.dtype == b.dtype and bool(np.all((a == b) | ((a != a) & (b != b))))

    def __repr__(self) -> str:
        is_plain = not isinstance(self.array, jax.core.Tracer) and isinstance(self.array.dtype, np.dtype)
        return f"Same({zlib.crc32(np.asarray(self.array).tobytes()) if is_plain else self.array.dtype})"

    def __hash__(self) -> int:
        return hash(np.shape(self.array))
