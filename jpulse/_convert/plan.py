"""Schedules a graph: each signal's delay, the histories that reads need, and the layout of the state."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jpulse._convert.graph import Node, Read, Schedule, Wire, upstream
from jpulse._convert.measuring import Measures
from jpulse._convert.nodes.fixed import Last
from jpulse._convert.refusal import Refusal
from jpulse._ops.delay import Delay
from jpulse.pallas.primitive import Implementation

# Indices near a stream's ends are int32, with room to add a delay to a step count that has stopped at this.
HORIZON = 2**29


@dataclasses.dataclass
class History:
    """The past of one signal, shared by all that read it.

    Attributes:
        chunk: the signal's chunk.
        windows: for each read, how many frames before the chunk it starts, and how many it takes.
        reader: the node that looks furthest back.
    """

    chunk: jax.ShapeDtypeStruct
    axis: int
    implementation: Implementation
    windows: set[tuple[int, int]]
    reader: Node | None

    @functools.cached_property
    def op(self) -> Delay:
        oldest, pulse = max(back for back, _ in self.windows), self.chunk.shape[self.axis]
        lag = max(0, min(oldest, *(back - frames + pulse for back, frames in self.windows)))
        plain = Delay(lag, oldest - lag, self.axis)
        if not plain.is_ring(self.chunk):
            return plain
        # Histories are incidental to the model, so one that the kernel cannot move is no reason to fail.
        movable = dataclasses.replace(plain, implementation="interpret").explain(self.chunk) == "interpret"
        return dataclasses.replace(plain, implementation=self.implementation if movable else "xla")


class Plan:
    """All that is static about a stream.

    Attributes:
        padded: for each length in a cycle, the next that the function accepts.
        schedules: of every node.
        origins: for each signal, the one whose chunks it shares.
        histories: of the signals that are read after their step.
        results: the read that gives each output.
    """

    def __init__(
        self, measures: Measures, padded: np.ndarray, min_length: int, implementation: Implementation
    ):
        self.measures, self.padded, self.min_length = measures, padded, min_length
        self.implementation: Implementation = implementation
        self.nodes, self.pulse, self.frames = measures.nodes, measures.pulse, measures.signature.frames
        self.schedules: dict[Node, Schedule] = {}
        self.origins: dict[Wire, Wire] = {}
        self.histories: dict[Wire, History] = {}
        self._in_cycle: dict[int, np.ndarray] = {}
        for node in self.nodes:
            self.schedules[node] = schedule = self._schedule(node)
            if schedule.same_chunks:
                self.origins[Wire(node)] = self.origin(node.inputs[0])
            for read in schedule.reads:
                self._note(read, node)
        self.results = [Read(x, -self.final(x), self.pulse(x.node), 0) for x in measures.outputs]
        for read in self.results:
            self._note(read, read.wire.node)

    def _schedule(self, node: Node) -> Schedule:
        schedule = node.op.schedule(node, self)
        if abs(schedule.delay) > HORIZON // 2:
            raise Refusal(
                f"it is delayed by more than {HORIZON // 2:,} frames", "shorten the delay", node.site
            )
        if node in self.measures.lengths and schedule.delay >= schedule.ready * self.pulse(node):
            return dataclasses.replace(schedule, ready=0)
        return schedule

    def _note(self, read: Read, reader: Node) -> None:
        if read.wire.node.generated:
            return
        back, pulse = self.back(read), self.pulse(read.wire.node)
        assert read.frames - back <= pulse, "a read must not run ahead of its signal"
        if back > 0:
            origin = self.origin(read.wire)
            empty = History(origin.type.of(pulse), origin.axis, self.implementation, set(), None)
            history = self.histories.setdefault(origin, empty)
            if all(back > other for other, _ in history.windows):
                history.reader = reader
            history.windows.add((back, read.frames))

    def origin(self, wire: Wire) -> Wire:
        return self.origins.get(wire, wire)

    def back(self, read: Read) -> int:
        """How many frames before its signal's chunk a read starts."""
        return -self.delay(read.wire) - read.start

    def delay(self, wire: Wire) -> int:
        """The least delay at which the signal's values are known."""
        return self.schedules[wire.node].delay

    def certain(self, wire: Wire) -> int:
        """The least delay at which it is also known which frames exist."""
        if self.measures.lengths[wire.node].endless:
            return self.delay(wire)
        due = np.arange(len(self.padded)) // self.frames * self.pulse(wire.node)
        return max(self.delay(wire), int((due - self.lengths_in_cycle(wire.node)).max()))

    def settled(self, wire: Wire) -> int:
        """The least delay at which every frame is in a chunk, and none in the lead."""
        return self.delay(wire) + self.lead(wire)

    def final(self, wire: Wire) -> int:
        """The least delay that is both certain and settled."""
        return max(self.certain(wire), self.settled(wire))

    def lead(self, wire: Wire) -> int:
        """How many frames are in the signal's lead."""
        return self.lead_of(wire.node)

    def lead_of(self, node: Node) -> int:
        if node not in self.measures.lengths:
            return 0
        return max(0, self.schedules[node].ready * self.pulse(node) - self.schedules[node].delay)

    def ready(self, node: Node) -> int:
        """The step from which the node's fixed and generated inputs are right."""
        timeless = [wire.node for wire in node.inputs if wire.node not in self.measures.lengths]
        return max((self.schedules[x].ready for x in timeless), default=0)

    def lengths_in_cycle(self, node: Node) -> np.ndarray:
        """The signal's length, for each length of the input in the first cycle."""
        length = self.measures.lengths[node]
        if id(length) not in self._in_cycle:
            self._in_cycle[id(length)] = length(self.padded)
        return self._in_cycle[id(length)]

    def least(self, wire: Wire) -> int:
        """The fewest frames that the signal ever has."""
        cycles, rest = np.divmod(self.min_length + np.arange(len(self.padded)), len(self.padded))
        return int(self.measures.lengths[wire.node](cycles * len(self.padded) + self.padded[rest]).min())

    def last_frames_of(self, fixed: Wire) -> list[Wire]:
        """The signals from whose last frames a fixed value is computed."""
        nodes = upstream([fixed], stop=lambda node: node.is_signal)
        return [node.inputs[0] for node in nodes if isinstance(node.op, Last)]

    def delay_to_follow(self, wire: Wire, others: Sequence[Wire]) -> Any:
        """The least delay at which the frame after `wire`'s last comes once `others` have all passed."""
        steps = [(self.lengths_in_cycle(x.node) - 1 + self.final(x)) // self.pulse(x.node) for x in others]
        return int((np.max(steps, axis=0) * self.pulse(wire.node) - self.lengths_in_cycle(wire.node)).max())
