"""What follows from the timing of a scheduled node."""

import dataclasses
from typing import Any

from jpulse._convert.graph.nodes import Ends, Node, Read, Wire, upstream
from jpulse._convert.graph.ops import Last
from jpulse._ops.delay import Delay


def ends_of(node: Node) -> Ends:
    assert node.ends is not None
    return node.ends


def lead(node: Node) -> int:
    """How many frames are in a signal's lead."""
    return max(0, node.timing.ready * node.pulse - node.timing.delay) if node.length else 0


def certain(node: Node) -> int:
    """The least delay at which a signal's values are known, and also which of its frames exist."""
    ends = ends_of(node)
    return node.timing.delay if ends.endless else max(node.timing.delay, ends.doubt)


def settled(node: Node) -> int:
    """The least delay at which every frame is in a chunk, and none in the lead."""
    return node.timing.delay + lead(node)


def final(node: Node) -> int:
    """The least delay that is both certain and settled."""
    return max(certain(node), settled(node))


def back(node: Node, read: Read) -> int:
    """How many frames before its input's chunk one of a node's reads starts."""
    return -node.inputs[read.input].node.timing.delay - read.start


def origin(wire: Wire) -> Wire:
    """The signal whose chunks this one shares."""
    while wire.node.timing.is_view:
        wire = wire.node.inputs[0]
    return wire


def last_frames_of(fixed: Wire) -> list[Node]:
    """The signals from whose last frames a fixed value is computed."""
    nodes = upstream([fixed], stop=lambda node: node.is_signal)
    return [node.inputs[0].node for node in nodes if isinstance(node.op, Last)]


def delay_of(wire: Wire, implementation: Any) -> Delay:
    """The stream op that keeps a signal's history."""
    windows, pulse = wire.node.histories[wire.output].windows, wire.node.pulse
    oldest = max(start for start, _ in windows)
    lag = max(0, min(oldest, *(start - frames + pulse for start, frames in windows)))
    plain, chunk = Delay(lag, oldest - lag, wire.axis), wire.type.of(pulse)
    if not plain.is_ring(chunk):
        return plain
    # Histories are incidental to the model, so one that the kernel cannot move is no reason to fail.
    movable = dataclasses.replace(plain, implementation="interpret").explain(chunk) == "interpret"
    return dataclasses.replace(plain, implementation=implementation if movable else "xla")
