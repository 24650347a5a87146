"""Gives each node its least delay and the windows that it reads, and each signal its history."""

import bisect
import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._convert.graph import ops
from jpulse._convert.graph.nodes import Ends, Graph, History, Node, Op, Read, Source, Timing, Wire
from jpulse._convert.graph.timing import back, certain, ends_of, final, last_frames_of, lead, origin, settled
from jpulse._convert.graph.windows import Scatter, Window
from jpulse._convert.refusal import Refusal
from jpulse._ops.ring_attention import RingAttention
from jpulse._ops.ring_gemm import RingGemm
from jpulse._stream.progress import HORIZON


def schedule(graph: Graph, frames: int, padded: np.ndarray, min_length: int, implementation: Any) -> Graph:
    """Schedules a measured graph, and ends each of its outputs with a `Result`.

    Args:
        graph: from `measure`.
        frames: in a pulse of the first streamed argument.
        padded: for each length of it in a cycle, the next that the function accepts.
        min_length: its least length.
        implementation: of the stream ops.
    """
    cycles, rest = np.divmod(min_length + np.arange(len(padded)), len(padded))
    shortest, steps = cycles * len(padded) + padded[rest], np.arange(len(padded)) // frames
    counts: dict[str, int] = collections.Counter()

    @functools.cache
    def ends(length: Any, pulse: int) -> Ends:
        in_cycle = length(padded)
        return Ends(
            in_cycle, length.endless, int(length(shortest).min()), int((steps * pulse - in_cycle).max())
        )

    def scheduled(node: Node, inputs: tuple[Wire, ...]) -> Node:
        node = node.but(inputs=inputs, ends=node.length and ends(node.length, node.pulse))
        if isinstance(node.op, ops.Resize) and node.op.repeats:
            node = node.but(inputs=(*inputs, ops.repeated(node)))
        timing = Timing(ready=_ready(node)) if node.generated else _timing(node.op, node)
        if abs(timing.delay) > HORIZON // 2:
            raise Refusal(
                f"it is delayed by more than {HORIZON // 2:,} frames", "shorten the delay", node.site
            )
        if node.length and timing.ready and timing.delay >= timing.ready * node.pulse:
            timing = dataclasses.replace(timing, ready=0)
        if isinstance(timing.ring, RingAttention | RingGemm):
            timing = dataclasses.replace(
                timing, ring=dataclasses.replace(timing.ring, implementation=implementation)
            )
        if timing.state or timing.ring:
            kind = "custom rule" if isinstance(node.op, ops.UserRule) else node.op.label
            timing = dataclasses.replace(timing, name=f"{kind}/{counts[kind]}")
            counts[kind] += 1
        return node.but(timing=timing)

    def result(wire: Wire) -> Wire:
        x, delay = wire.node, final(wire.node)
        timing = Timing(delay, (Read(0, -delay, x.pulse),))
        return Wire(x.but(op=ops.Result(), inputs=(wire,), types=(wire.type,), timing=timing))

    graph = graph.rewrite(scheduled)
    return _with_histories(dataclasses.replace(graph, outputs=tuple(map(result, graph.outputs))))


def _with_histories(graph: Graph) -> Graph:
    windows: dict[Wire, set[tuple[int, int]]] = collections.defaultdict(set)
    for node in graph.nodes:
        for read in node.timing.reads:
            wire, start = node.inputs[read.input], back(node, read)
            assert wire.node.generated or read.frames - start <= wire.node.pulse, (
                "a read runs ahead of its signal"
            )
            if start > 0 and not wire.node.generated:
                windows[origin(wire)].add((start, read.frames))
    histories = {
        wire: History(number, frozenset(reads)) for number, (wire, reads) in enumerate(windows.items())
    }
    own = lambda node: {wire.output: histories[wire] for wire in node.wires if wire in histories}
    return graph.rewrite(lambda node, inputs: node.but(inputs=inputs, histories=own(node)))


def _ready(node: Node) -> int:
    """The step from which the node's fixed and generated inputs are right."""
    return max((x.node.timing.ready for x in (*node.fixed, *node.signals) if not x.node.length), default=0)


def _chunks(node: Node, delay: int) -> tuple[Read, ...]:
    """A read of each signal's chunk at this delay."""
    return tuple(Read(place, -delay, node.pulse) for place, x in enumerate(node.inputs) if x.node.is_signal)


def _view(node: Node, later: int = 0) -> Timing:
    x = node.inputs[0].node.timing
    return Timing(x.delay + later, ready=x.ready, is_view=True)


@functools.singledispatch
def _timing(op: Op, node: Node) -> Timing:
    """The default serves for inputs and for fixed values."""
    return Timing(ready=_ready(node))


@_timing.register
def _framewise(op: ops.Framewise, node: Node) -> Timing:
    flowing = [wire for wire in node.signals if not wire.node.generated]
    delay, ready = (max(getattr(x.node.timing, field) for x in flowing) for field in ("delay", "ready"))
    if _ready(node):
        delay = max(delay, ready * node.pulse, _ready(node) * node.pulse)
    # Inputs whose own leads are too short have their first frames kept as they pass.
    frames = ready * node.pulse - delay
    state = tuple(wire.type.of(frames) for wire in flowing if lead(wire.node) < frames)
    return Timing(delay, _chunks(node, delay), ready, state)


@_timing.register
def _gate(op: ops.Gate, node: Node) -> Timing:
    return _view(node) if node.is_signal else Timing(ready=_ready(node))


@_timing.register
def _shift(op: ops.Shift, node: Node) -> Timing:
    return _view(node, op.frames)


@_timing.register
def _as_it_comes(op: ops.Rotary | ops.GuardKeys, node: Node) -> Timing:
    x = node.inputs[0].node.timing
    return Timing(x.delay, (Read(0, -x.delay, node.pulse),), x.ready)


@_timing.register
def _first(op: ops.First, node: Node) -> Timing:
    (wire,), x = node.inputs, node.inputs[0].node
    ready = max(x.timing.ready, (op.frames - 1 + x.timing.delay) // x.pulse)
    return Timing(0, (Read(0, -x.timing.delay, x.pulse),), ready, (wire.type.of(op.frames),))


@_timing.register
def _last(op: ops.Last, node: Node) -> Timing:
    (wire,) = node.inputs
    return Timing(0, (Read(0, -final(wire.node), wire.node.pulse),), state=(wire.type.of(op.frames),))


@_timing.register
def _prefix(op: ops.Prefix, node: Node) -> Timing:
    wire, x = node.inputs[0], node.inputs[0].node
    ready = max(x.timing.ready, _ready(node))
    # While the padding is not yet known, the frames that pass meanwhile are kept for the lead.
    missed = ready * node.pulse - x.timing.delay
    state = (wire.type.of(missed),) if missed > lead(x) else ()
    return Timing(x.timing.delay - op.frames, _chunks(node, x.timing.delay), ready, state)


@_timing.register
def _resize(op: ops.Resize, node: Node) -> Timing:
    x, pulse = node.inputs[0].node, node.pulse
    if x.generated:
        return Timing(_ready(node) * pulse, _chunks(node, _ready(node) * pulse))
    if not op.extends:
        return _view(node)
    delay, ready, watched, state = certain(x), x.timing.ready, [], []
    if op.repeats:
        source = node.inputs[1]
        watched, state = [Read(1, -final(source.node), pulse)], [source.type.of(max(op.repeats))]
        delay = max(delay, _delay_to_follow(x, [source.node]))
    elif node.source == Source.LAST_FRAMES:
        delay = max(delay, _delay_to_follow(x, last_frames_of(node.inputs[1])))
    if _ready(node) or ready * pulse - delay > ends_of(x).least:
        delay = max(delay, ready * pulse, _ready(node) * pulse)
    return Timing(delay, (Read(0, -delay, pulse), *watched), ready, tuple(state))


def _delay_to_follow(node: Node, others: Sequence[Node]) -> int:
    """The least delay at which the frame after a signal's last comes once `others` have all passed."""
    steps = [(ends_of(x).in_cycle - 1 + final(x)) // x.pulse for x in others]
    return int((np.max(steps, axis=0) * node.pulse - ends_of(node).in_cycle).max())


@_timing.register
def _window(op: Window, node: Node) -> Timing:
    x, pulse, ends = node.inputs[0].node, node.pulse, ends_of(node).in_cycle
    # If an output looks past the input's end, that end must be known in time.
    lasts = lambda: op.support((ends[:, None] - 1 - np.arange(op.grain())).ravel())[1].reshape(len(ends), -1)
    reaches_end = isinstance(op, Scatter) or (lasts() >= ends_of(x).in_cycle[:, None]).any()
    newest = -1 - (certain(x) if reaches_end else x.timing.delay)
    in_time = lambda delay: op.hull(range(-delay - min(pulse, op.grain()), -delay))[1] <= newest
    delay = bisect.bisect_left(range(-(2**31), 2**31), True, key=in_time) - 2**31
    ready = x.timing.ready
    frames = ready * pulse - delay
    if _ready(node) or (frames > 0 and reaches_end and op.hull(range(frames))[1] >= ends_of(x).least):
        delay = max(delay, ready * pulse, _ready(node) * pulse)
    return Timing(delay, op.reads(range(-delay, pulse - delay)), ready)


@_timing.register
def _recurrence(op: ops.Recurrence, node: Node) -> Timing:
    delay, ready = (max(getattr(x.node.timing, field) for x in node.signals) for field in ("delay", "ready"))
    if _ready(node) or any(lead(wire.node) < ready * node.pulse - delay for wire in node.signals):
        delay = max(delay, ready * node.pulse, _ready(node) * node.pulse)
    state = [wire.type.of(0) for wire in node.fixed[len(node.fixed) - op.carries :]]
    dtype = node.types[0].dtype if node.types else np.dtype(bool)
    if op.label in ("cumsum", "cumlogsumexp", "linear recurrence") and jnp.issubdtype(dtype, jnp.inexact):
        # Rounding errors would add up step after step, so the carry is wide, and what it loses is kept too.
        types = (np.float32, jnp.bfloat16) if dtype.itemsize < 4 else (dtype, dtype)
        state = [jax.ShapeDtypeStruct(state[0].shape, kind) for kind in types]
    return Timing(delay, _chunks(node, delay), ready, tuple(state), remembers=True)


@_timing.register
def _user_rule(op: ops.UserRule, node: Node) -> Timing:
    x = node.inputs[0].node
    start = max(-(-final(x) // x.pulse), _ready(node))  # The step whose chunk begins with the first frame.
    read = Read(0, -start * x.pulse, x.pulse, 0)
    return Timing(start * node.pulse + op.rule.delay, (read,), ring=op.rule, remembers=True)


@_timing.register
def _attention(op: ops.Attention, node: Node) -> Timing:
    (q, k, v, *terms), settings, pulse = node.inputs, op.settings, node.pulse
    block, looks_ahead = settings.block, (settings.right + 1) * settings.block > 1
    keys = max((final if looks_ahead else settled)(wire.node) for wire in (k, v))
    # The last query of a step may lie no later than the last block whose keys have all come.
    earliest = (-(-keys // block) + settings.right) * block
    asking = [settled(wire.node) for wire in (q, *terms) if wire.node.is_signal]
    queries = max(keys, earliest, _ready(node) * pulse, *asking)
    ring = RingAttention(settings.left, settings.right, block, settings.scale, queries - keys, -keys % block)
    held = (settings.left + 1) * block - 1 + queries - keys
    reads = [
        Read(x.input, -keys, pulse, held=held) if x.input in (1, 2) else x for x in _chunks(node, queries)
    ]
    return Timing(queries, tuple(reads), ring=ring)


@_timing.register
def _band_product(op: ops.BandProduct, node: Node) -> Timing:
    (rows, keys), band, pulse = (wire.node for wire in node.inputs), op.band, node.pulse
    last_block = (-final(keys) - band.offset - band.width) // band.keys
    delay = max(settled(rows), -(last_block + 1) * band.queries)
    key_delay = max(final(keys), keys.pulse - band.start(pulse - 1 - delay) - band.width)
    slots = -(-(keys.pulse - key_delay - band.start(-delay)) // keys.pulse)
    reads = Read(0, -delay, pulse), Read(1, -key_delay, keys.pulse, 0, (slots - 1) * keys.pulse)
    return Timing(delay, reads, ring=RingGemm(slots, op.ring))


@_timing.register
def _assume(op: ops.Assume, node: Node) -> Timing:
    signals = [(place, x.node) for place, x in enumerate(node.inputs) if x.node.is_signal]
    reads = tuple(Read(place, -x.timing.delay, x.pulse) for place, x in signals)
    return Timing(0, reads, state=(jax.ShapeDtypeStruct((len(node.inputs),), np.float32),))
