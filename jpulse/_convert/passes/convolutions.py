"""Gives each dense convolution the activation before it, and the bias and residuals after it."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jpulse._convert.graph.nodes import Graph, Node, Read, Timing, Type, Wire
from jpulse._convert.graph.operations import Primitive
from jpulse._convert.graph.ops import Apply, Constant, Framewise, FusedConvolution
from jpulse._convert.graph.primitives import LAYOUT
from jpulse._convert.graph.timing import back
from jpulse._convert.graph.windows import Convolution1D
from jpulse._convert.passes.fuse import is_plain
from jpulse._convert.passes.rows import is_relu_call, width_of
from jpulse.pallas.convolution import Work
from jpulse.pallas.convolution.formula import FUNCTIONS, SMOOTH, Formula
from jpulse.pallas.convolution.products import Taps
from jpulse.pallas.convolution.tiling import Tiling

_MOVES = (*LAYOUT, "copy")  # Of a signal with one axis of channels, these change nothing.
_MOST_NODES = 32


def fuse_convolutions(graph: Graph) -> Graph:
    """For steps of one pulse. An activation stays in the graph too, for the few frames of the history."""
    readers, taken, tails = graph.readers(), set[Node](), {}
    for node in filter(_suits_kernel, graph.nodes):
        taken.update(tail := _tail(node, readers, taken))
        tails[tail[-1]] = tail
    new: dict[Wire, Wire] = {}
    for node in graph.nodes:
        if node in tails:
            changed = _fused(tails[node], _head(tails[node][0].inputs[0], taken), new)
        else:
            changed = node.but(inputs=tuple(new[wire] for wire in node.inputs))
        new.update(zip(node.wires, changed.wires))
    return graph.rewired(new)


def _suits_kernel(node: Node) -> bool:
    """Whether its window is just the chunk and the rows that its taps reach before that."""
    if not isinstance(op := node.op, Convolution1D) or not is_plain(node) or len(node.timing.reads) > 1:
        return False
    (x, kernel), (read,), stride = node.inputs, node.timing.reads, op.stride
    steps, _, up, _ = kernel.type.shape
    if op.groups > 1 or x.type.shape[0] > 1 or x.node.generated or x.type.dtype != node.types[0].dtype:
        return False
    if steps % stride or (stride > 1 and (op.dilation > 1 or up > 1)):
        return False
    tiling = Tiling.of(1, x.node.pulse, kernel.type.shape, _taps(op), x.type.dtype)
    starts_with_first_phase = (
        read.start * up + op.before + node.timing.delay * stride == op.size - 1 - (steps - 1) * up
    )
    return (
        back(node, read) == tiling.past * stride == read.frames - x.node.pulse
        and (up == 1 or starts_with_first_phase)
        and tiling.unsupported() is None
    )


def _taps(op: Convolution1D) -> Taps:
    return Taps(op.stride, op.dilation if op.up == 1 else 1, precision=op.precision)


def _tail(convolution: Node, readers: Mapping[Wire, list[Node]], taken: Collection[Node]) -> list[Node]:
    """It, and the longest run after it of which only the last result is needed elsewhere."""
    run, best, kind = [convolution], 1, convolution.types[0]
    waiting = lambda nodes: {x for node in nodes for x in readers[Wire(node)] if x not in run}
    while (following := waiting(run)) and len(run) < _MOST_NODES:
        node = min(following, key=lambda x: x.order)
        if node in taken or _function(node, kind) not in (*SMOOTH, *_MOVES):
            break
        if any(back(node, read) for read in node.timing.reads if node.inputs[read.input].node in run):
            break
        if not all(
            x.node in run or _constant(x) is not None or _is_operand(x, node, kind) for x in node.inputs
        ):
            break
        run.append(node)
        if not waiting(run[:-1]) and node.types[0].dtype == kind.dtype:
            best = len(run)
    return run[:best]


def _head(x: Wire, taken: Collection[Node]) -> tuple[Wire, list[Node]]:
    """The earliest signal of which `x` is an elementwise function, and the nodes in between."""
    best, frontier, passed = (x, list[Node]()), {x}, list[Node]()
    while frontier and len(passed) < _MOST_NODES:
        node = max((wire.node for wire in frontier), key=lambda node: node.order)
        given = {wire for wire in node.inputs if _constant(wire) is None}
        if node in taken or _function(node, x.type) not in (*FUNCTIONS, *_MOVES):
            break
        if any(back(node, read) for read in node.timing.reads if node.inputs[read.input] in given):
            break
        if not all(wire.node.is_signal and _has_channels(wire.type, x.type) for wire in given):
            break
        frontier, passed = frontier - {Wire(node)} | given, [node, *passed]
        if len(frontier) == 1 and (root := next(iter(frontier))).type.dtype == x.type.dtype:
            best = root, passed
    return best


def _fused(tail: Sequence[Node], head: tuple[Wire, Sequence[Node]], new: Mapping[Wire, Wire]) -> Node:
    (convolution, *after), (root, before), last = tail, head, tail[-1]
    (x, kernel), op = convolution.inputs, convolution.op
    outside = [
        x for node in after for x in _operands(node) if x[0].node not in tail and _constant(x[0]) is None
    ]
    operands = sorted(dict.fromkeys(outside), key=lambda x: not x[0].node.is_signal)
    work = Work(_taps(op), _formula(before, [root]), _formula(after, [Wire(convolution), *operands]))
    reads = [convolution.timing.reads[0], Read(1, -root.node.timing.delay, root.node.pulse)]
    reads += [
        Read(2 + i, start, last.pulse) for i, (wire, start) in enumerate(operands) if wire.node.is_signal
    ]
    inputs = tuple(new[wire] for wire in (x, root, *(wire for wire, _ in operands), kernel))
    return last.but(op=FusedConvolution(work), inputs=inputs, timing=Timing(last.timing.delay, tuple(reads)))


def _formula(nodes: Sequence[Node], operands: Sequence[Any]) -> Formula:
    """An operand is a wire, or a wire and where it is read."""
    places: dict[Any, Any] = {x: i for i, x in enumerate(operands)}
    lines: list[Any] = []
    for node in nodes:
        given = [places.get(x[0], places.get(x, repr(_constant(x[0])))) for x in _operands(node)]
        name = _function(node, node.types[0])
        places[Wire(node)] = given[0] if name in _MOVES else len(operands) + len(lines)
        lines += [(name, tuple(given))] * (name not in _MOVES)
    return Formula(tuple(lines))


def _operands(node: Node) -> list[tuple[Wire, int]]:
    starts = {read.input: read.start for read in node.timing.reads}
    return [(wire, starts.get(i, 0)) for i, wire in enumerate(node.inputs)]


def _function(node: Node, like: Type) -> str | None:
    """The name of what a node does, if it has the channels of `like`, and its dtype or bools."""
    if type(node.op) is not Framewise or not is_plain(node) or len(node.types) > 1:
        return None
    operation, (kind,) = node.op.operation, node.types
    if not _has_channels(kind, like) or kind.dtype not in (like.dtype, bool):
        return None
    if is_relu_call(operation):
        return "relu"
    if not isinstance(operation, Primitive) or (len(node.inputs) > 1 and node.inputs[-1].type.dtype == bool):
        return None
    if operation.name == "select_n" and (node.inputs[0].type.dtype != bool or not node.inputs[0].node.fed):
        return None
    is_default = operation.name in _MOVES or all(value is None for value in operation.params.values())
    return operation.name if is_default else None


def _has_channels(kind: Type, like: Type) -> bool:
    """Whether a type has as many channels as another, all on one axis."""
    return max(kind.shape, default=1) == width_of(kind) == width_of(like)


def _is_operand(wire: Wire, node: Node, like: Type) -> bool:
    """Whether it is a residual, or has one value for each channel."""
    return (
        not wire.node.generated and wire.type.dtype == like.dtype and wire.type.shape == node.types[0].shape
    )


def _constant(wire: Wire) -> float | None:
    """The number that all of a value's entries are, if it is known."""
    op, dtype = wire.node.op, wire.type.dtype
    if isinstance(op, Constant):
        is_number = isinstance(op.contents.array, np.ndarray) and math.prod(wire.type.shape) == 1
        return float(op.contents.array.item()) if is_number and dtype.kind in "fiV" else None
    if (
        isinstance(op, Apply | Framewise)
        and op.operation.name in (*_MOVES, "convert_element_type")
        and dtype.kind in "fV"
    ):
        value = None if wire.node.fed else _constant(wire.node.inputs[0])
        return value if value is None else float(np.asarray(value, dtype))
    return None
