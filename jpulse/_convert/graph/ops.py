"""What nodes do, apart from windows. `passes/schedule.py` says when, and `emit/` says how."""

import dataclasses
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jpulse._convert.graph.lengths import Length
from jpulse._convert.graph.nodes import Node, Op, Source, Wire
from jpulse._convert.graph.operations import Operation
from jpulse._convert.jaxprs import Contents
from jpulse._signal.attention import Attend
from jpulse._signal.recurrence import Recur
from jpulse._signal.rotary import Rotate


@dataclasses.dataclass(frozen=True)
class Input(Op):
    """A streamed argument. A GPU may be made to store it with `time_first`."""

    slot: int
    time_first: bool = False
    label = "input"
    feeds = True


@dataclasses.dataclass(frozen=True)
class Result(Op):
    """An output of the stream: its input, once it is known which frames exist."""

    label = "delay"


@dataclasses.dataclass(frozen=True)
class Argument(Op):
    """An array among the arguments that is not streamed."""

    slot: int
    source: Source = Source.WEIGHTS


@dataclasses.dataclass(frozen=True)
class Weight(Op):
    """One of the arrays that `prepare` gives."""

    number: int


@dataclasses.dataclass(frozen=True)
class Packed(Op):
    """A weight that begins at a row of one of the arrays that `prepare` gives, `[rows, columns]`."""

    buffer: int
    row: int
    columns: int = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Constant(Op):
    """An array that the function closes over."""

    contents: Contents


@dataclasses.dataclass(frozen=True)
class Apply(Op):
    """An operation on fixed values."""

    operation: Operation


@dataclasses.dataclass(frozen=True)
class Framewise(Op):
    """An operation that treats each frame by itself. Inputs that are ready early wait for the rest.

    Attributes:
        turned: it is computed with time first, although its operands and result have time last.
        time_first: a GPU is made to store its result with time first.
    """

    operation: Operation
    turned: bool = False
    time_first: bool = False
    label = "shift"
    generates = True


@dataclasses.dataclass(frozen=True)
class Product(Framewise):
    """A matrix product that does not sum over time."""


@dataclasses.dataclass(frozen=True)
class Gate(Op):
    """The first input as one branch of a `cond` sees it. The second input says which branch is taken.

    All branches run, so that their states keep up. This keeps the others' NaN out of gradients.
    """

    branch: int
    source = Source.LANE
    generates = True
    side_inputs = 1


@dataclasses.dataclass(frozen=True)
class First(Op):
    """The first frames of a signal, kept from when they pass."""

    frames: int
    label = "first frames"
    source = Source.FIRST_FRAMES

    def least_input(self) -> int:
        return self.frames


@dataclasses.dataclass(frozen=True)
class Last(Op):
    """The last frames of a signal, once it has ended."""

    frames: int
    label = "last frames"
    source = Source.LAST_FRAMES

    def least_input(self) -> int:
        return self.frames


@dataclasses.dataclass(frozen=True)
class Shift(Op):
    """Drops the first frames, by counting from a later one."""

    frames: int

    def length(self, given: Length) -> Length:
        return given.plus(-self.frames)


@dataclasses.dataclass(frozen=True)
class Prefix(Op):
    """Puts frames in front. The second input holds them all, or the one that they all equal."""

    frames: int
    label = "left pad"

    def length(self, given: Length) -> Length:
        return given.plus(self.frames)


@dataclasses.dataclass(frozen=True)
class Resize(Op):
    """Moves the end of a signal to where the traces have it.

    Attributes:
        value: the scalar in any frames that it adds.
        repeats: or, for each of them, how far back from the old end lies the frame that it repeats. Once
            scheduled, the signal that has those frames is the second input.
        given: or, the second input holds them all, or the one that they all equal.
        least: the fewest frames that its input may have.
    """

    value: Contents | None = None
    repeats: tuple[int, ...] = ()
    given: bool = False
    least: int = 0
    label = "right pad"

    @property
    def extends(self) -> bool:
        return self.value is not None or bool(self.repeats) or self.given

    def length(self, given: Length) -> None:
        return None

    def least_input(self) -> int:
        return self.least


@dataclasses.dataclass(frozen=True)
class Position(Op):
    """Frame `t` holds `start + slope * (t // over)`.

    The count has 64 bits, so floats go on growing. Integers wrap as their dtype does, unless they `saturate`.
    """

    start: int = 0
    slope: int = 1
    over: int = 1
    saturate: bool = False
    generates = True


@dataclasses.dataclass(frozen=True)
class Periodic(Op):
    """A table of frames, over and over."""

    table: Contents
    generates = True


@dataclasses.dataclass(frozen=True)
class FirstFrame(Op):
    """The first frame of a generated signal, as a fixed value."""


@dataclasses.dataclass(frozen=True)
class Rotary(Op):
    """`jpulse.rotary`."""

    settings: Rotate
    label = "rotary"


class Recurrence(Op):
    """Carries something from frame to frame. Its fixed inputs are constants and then the initial carry."""

    carries = 1


@dataclasses.dataclass(frozen=True)
class Scan(Recurrence):
    """`lax.scan` over time. If `counted`, the one signal only gives the length."""

    body: Operation
    carries: int = 0
    counted: bool = False
    label = "scan"


CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")


@dataclasses.dataclass(frozen=True)
class Cumulative(Recurrence):
    """`cumsum` and its kin. The carry has a time axis of one frame, and may be wider than the signal."""

    label: str

    def neutral(self, dtype: Any) -> np.ndarray:
        """The identity, but finite for `cumlogsumexp`, whose derivative is NaN between two infinities."""
        is_log = self.label == "cumlogsumexp"
        return np.asarray(jnp.finfo(dtype).min / 2, dtype) if is_log else identity(self.label, dtype)


@dataclasses.dataclass(frozen=True)
class LinearRecurrence(Recurrence):
    """`jpulse.linear_recurrence`."""

    function: Recur
    label = "linear recurrence"


@dataclasses.dataclass(frozen=True)
class UserRule(Op):
    """A `jpulse.custom_stream`, inside a `vmap` for each of `in_axes`, outermost first."""

    rule: Any = dataclasses.field(compare=False, repr=False)
    in_axes: tuple[tuple[int | None, ...], ...]
    frames_per_frame: Fraction
    label: str

    def rate(self) -> Fraction:
        return self.frames_per_frame

    def length(self, given: Length) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class Attention(Op):
    """Its inputs are those of `settings`. `precision` overrides the default for matrix products."""

    settings: Attend
    precision: str | None = None
    label = "attention"

    def grain(self) -> int:
        return self.settings.block


class Band(NamedTuple):
    """Query `i` meets the `width` keys from `i // queries * keys + offset` on."""

    queries: int
    keys: int
    offset: int
    width: int

    def start(self, i: Any) -> Any:
        return i // self.queries * self.keys + self.offset


@dataclasses.dataclass(frozen=True)
class BandProduct(Op):
    """A product over a band, with the second input in a `RingGemm`.

    | ring | first input | second | result |
    |---|---|---|---|
    | "rows" | `[time, batch, m, k]` | `[time, batch, n, k]` | `[time, batch, m, n, width]` |
    | "contracted" | `[time, batch, m, width]` | `[time, batch, n]` | `[time, batch, m, n]` |
    """

    band: Band
    ring: Any
    precision: str | None
    label = "windowed product"

    def grain(self) -> int:
        return self.band.queries


@dataclasses.dataclass(frozen=True)
class GuardKeys(Op):
    """A value within a band, whose keys are along `axis`. The second input is as long as the keys are.

    Keys outside the signal hold anything. This keeps them from putting NaN into gradients.
    """

    band: Band
    axis: int
    side_inputs = 1

    def grain(self) -> int:
        return self.band.queries


@dataclasses.dataclass(frozen=True)
class Assume(Op):
    """Stops the stream once a bound on its data exceeds `limit`.

    Each input has one number for each frame, or is one number. The bound is a sum of `terms`: each is a
    factor, and the inputs whose greatest values so far it multiplies.
    """

    limit: float
    terms: tuple[tuple[float, tuple[int, ...]], ...]
    message: str = dataclasses.field(compare=False, repr=False)
    label = "mask check"
    source = Source.LANE


class Exists(NamedTuple):
    """Which of a step's `frames` frames from `start` on are in a signal that ends as `ends` says."""

    ends: Any
    pulse: int
    delay: int
    start: int
    frames: int


@dataclasses.dataclass(frozen=True)
class Fused(Op):
    """A run of nodes that one launch can do. Each result goes to a `Pick`.

    Attributes:
        region: their work, as a jaxpr of the history if any, the reads, the masks, and the fixed inputs.
        masks: with the dtype in which the region takes each.
        history: the name of the history that the region reads and shifts, if any.
        pays: False if it is only there to be a link of a chain.
    """

    region: Any
    masks: tuple[tuple[Exists, Any], ...] = dataclasses.field(repr=False)
    history: str | None = None
    pays: bool = True


@dataclasses.dataclass(frozen=True)
class Chained(Fused):
    """The same with a chain of regions and products for its `region`."""


@dataclasses.dataclass(frozen=True)
class FusedConvolution(Op):
    """A dense convolution with the elementwise work around it.

    Its inputs are the signal that it convolves, that signal before its activation, the residuals, the
    vectors, and the kernel.
    """

    work: Any


@dataclasses.dataclass(frozen=True)
class Pick(Op):
    """A result of a `Fused` node, with the timing of the node that it stands for."""


def repeated(resize: Node) -> Wire:
    """The signal whose last frames a `Resize` repeats. Left padding does not change them."""
    x = resize.inputs[0]
    while isinstance(x.node.op, Prefix):
        x = x.node.inputs[0]
    return x


def identity(kind: str, dtype: Any) -> np.ndarray:
    """The value that leaves a reduction as it is. `kind` ends with the reduction's name."""
    if kind.endswith(("sum", "add", "sub", "or", "scatter")):
        return np.zeros((), dtype)
    if kind.endswith(("prod", "mul", "and")):
        return np.ones((), dtype)
    if dtype == np.bool_:
        return np.asarray(kind.endswith("min"))
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    low, high = (-np.inf, np.inf) if is_inexact else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return np.asarray(high if kind.endswith("min") else low, dtype)
