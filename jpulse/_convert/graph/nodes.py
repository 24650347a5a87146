"""Nodes, the wires between them, and the graph that they form."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np

from jpulse._convert.graph.lengths import Length, Phase
from jpulse._convert.refusal import Site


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


class Op:
    """What a node does, as data. Subclasses are frozen dataclasses, equal when they do the same.

    Attributes:
        label: what `describe` calls it.
        source: the most that it makes its result depend on.
        feeds: it brings in a streamed argument.
        generates: if its signals depend on position alone, so does its result.
        side_inputs: how many of its last inputs have no bearing on when its frames are ready.
    """

    label = ""
    source = Source.WEIGHTS
    feeds = False
    generates = False
    side_inputs = 0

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


class Read(NamedTuple):
    """Step `n` takes `frames` frames of one input from `n * pulse + start` on.

    Attributes:
        input: its place among the node's inputs.
        fill: stands for frames outside the signal. With None they may hold anything.
        held: how many earlier frames the reader's own state keeps.
    """

    input: int
    start: int
    frames: int
    fill: Any = None
    held: int = 0


@dataclasses.dataclass(frozen=True)
class Timing:
    """When a node's frames appear, and what it needs to make them.

    Frame `i` is at position `i + delay` of the joined steps. Padding in front makes the delay negative rather
    than cost latency. The frames that would then lie before step `ready` form the signal's lead, which is
    computed beside the chunks, and which readers take in place of their empty history.

    Attributes:
        delay: as above.
        reads: the windows that a step takes of the inputs.
        ready: the step from which chunks and the lead are right. For a fixed value, from which it is.
        state: the node's own arrays, which start as zeros.
        ring: a stream op or a user's rule that keeps the node's state instead.
        is_view: the chunks are those of the first input, so its history serves both.
        remembers: its state can depend on frames however old.
        is_barrier: XLA may not fuse it with its readers.
        name: of its state, if it has any.
    """

    delay: int = 0
    reads: tuple[Read, ...] = ()
    ready: int = 0
    state: tuple[jax.ShapeDtypeStruct, ...] = ()
    ring: Any = None
    is_view: bool = False
    remembers: bool = False
    is_barrier: bool = False
    name: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Ends:
    """Where a signal ends. Signals of one length share one of these.

    Attributes:
        in_cycle: its length, for each length of the input in the first cycle.
        endless: it is padded so far that only a later crop decides its length.
        least: the fewest frames that it ever has.
        doubt: the least delay at which a step knows which of its frames exist.
    """

    in_cycle: np.ndarray
    endless: bool
    least: int
    doubt: int


class History(NamedTuple):
    """The past of one signal, shared by all that read it.

    Attributes:
        number: its place in the order in which histories are first read.
        windows: for each read, how many frames before the chunk it starts, and how many it takes.
    """

    number: int
    windows: frozenset[tuple[int, int]]

    @property
    def name(self) -> str:
        return f"history/{self.number}"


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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An op applied to wires. A signal has a time axis; any other value is fixed.

    Attributes:
        sizes: for a signal, its frames at each traced length.
        site: where it comes from in the user's code.
        pulse: a signal's frames in each step, and `length` its frames in all. `measure` adds them.
        timing: `schedule` adds this, with `ends`, and `histories` by result.
        order: greater than that of every input.
        signals: the inputs that have a time axis, and `fixed` the others, side inputs apart.
        source: the most that its fixed inputs depend on.
        generated: a signal that depends on position alone, so any part of it can be made without state.
        fed: a signal that depends on a streamed argument.
    """

    op: Any
    inputs: tuple[Wire, ...]
    types: tuple[Type, ...]
    sizes: Mapping[int, int] | None = None
    site: Site | None = None
    pulse: int = 0
    length: Length | None = None
    timing: Timing = Timing()
    ends: Ends | None = None
    histories: Mapping[int, History] = dataclasses.field(default_factory=dict)

    order: int = dataclasses.field(init=False)
    is_signal: bool = dataclasses.field(init=False)
    signals: list[Wire] = dataclasses.field(init=False)
    fixed: list[Wire] = dataclasses.field(init=False)
    source: Source = dataclasses.field(init=False)
    generated: bool = dataclasses.field(init=False)
    fed: bool = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        op, is_signal = self.op, self.sizes is not None
        main = self.inputs[: len(self.inputs) - op.side_inputs]
        signals, fixed = [x for x in main if x.node.is_signal], [x for x in main if not x.node.is_signal]
        vars(self).update(
            order=next(_counter),
            is_signal=is_signal,
            signals=signals,
            fixed=fixed,
            source=max([op.source, *(x.node.source for x in fixed)]),
            generated=is_signal and op.generates and all(x.node.generated for x in signals),
            fed=op.feeds or any(x.node.fed for x in signals),
        )

    def __repr__(self) -> str:
        return f"Node({self.op})"

    @property
    def wires(self) -> list[Wire]:
        return [Wire(self, output) for output in range(len(self.types))]

    def but(self, **changes: Any) -> "Node":
        """A new node that differs in these fields."""
        node = object.__new__(Node)  # Three times as fast as `dataclasses.replace`.
        vars(node).update(vars(self), **changes)
        node.__post_init__()
        return node


def upstream(wires: Iterable[Wire], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The nodes that `wires` depend on, inputs first, short of those where `stop` holds."""
    found, pending = set(), [wire.node for wire in wires]
    while pending:
        node = pending.pop()
        if node not in found and not stop(node):
            found.add(node)
            pending += [wire.node for wire in node.inputs]
    return sorted(found, key=lambda node: node.order)


class Fit(NamedTuple):
    """Which lengths of the input suit a graph, and which traces would confirm its lengths.

    Attributes:
        period: the least pulse that fits all strides.
        cycle: a multiple of the pulse, after which all lengths repeat their pattern.
        roundings: their remainders.
        equal: lengths that meet, and so must be equal.
        divisible: remainders that must be zero.
    """

    period: int
    cycle: int
    roundings: Sequence[Phase]
    equal: Sequence[tuple[Length, Length]]
    divisible: Sequence[Phase]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """What a function computes, with time made explicit.

    Attributes:
        outputs: its results.
        checks: the assumptions about data under which they are right.
        fit: `measure` adds this.
        weights: what `prepare` computes, for the `Weight` nodes. `hoist` adds this.
        nodes: all that these need, inputs first.
    """

    outputs: tuple[Wire, ...]
    checks: tuple[Wire, ...] = ()
    fit: Fit | None = None
    weights: "Graph | None" = None
    nodes: list[Node] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        vars(self).update(nodes=upstream([*self.checks, *self.outputs]))

    def rewrite(self, change: Callable[[Node, tuple[Wire, ...]], Node | Sequence[Wire]]) -> "Graph":
        """The graph with `change(node, its new inputs)` in place of each node."""
        new: dict[Wire, Wire] = {}
        for node in self.nodes:
            changed = change(node, tuple(new[wire] for wire in node.inputs))
            new.update(zip(node.wires, changed.wires if isinstance(changed, Node) else changed))
        return self.rewired(new)

    def rewired(self, new: Mapping[Wire, Wire]) -> "Graph":
        """The graph that has other wires in place of its outputs and checks."""
        outputs, checks = (tuple(new[wire] for wire in wires) for wires in (self.outputs, self.checks))
        return Graph(outputs, checks, self.fit, self.weights)

    def readers(self) -> dict[Wire, list[Node]]:
        """The nodes that take each wire."""
        readers: dict[Wire, list[Node]] = {wire: [] for node in self.nodes for wire in node.wires}
        for node in self.nodes:
            for wire in node.inputs:
                readers[wire].append(node)
        return readers
