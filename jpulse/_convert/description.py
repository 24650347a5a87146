"""Describes a scheduled graph: what holds state, and where the latency comes from."""

import linecache
import math
import os
import textwrap
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from jpulse._convert.graph import ops
from jpulse._convert.graph.nodes import Graph, Node, Read
from jpulse._convert.graph.timing import back, origin
from jpulse._convert.refusal import Site
from jpulse._convert.state import StateLayout
from jpulse._lanes.structure import size_in_bytes
from jpulse._stream.description import Row
from jpulse.pallas.fused import FUSED


def _source(site: Site | None) -> str:
    """The file and line. A notebook's cell has no file to speak of, so there it is the line's text."""
    line = site.line() if site else None
    if line is None:
        return ""
    if os.path.exists(line[0]) or not (text := linecache.getline(*line).strip()):
        return f"{os.path.basename(line[0])}:{line[1]}"
    return textwrap.shorten(text, 48, placeholder=" ...")


def _rate(node: Node, frames: int) -> Fraction:
    return Fraction(node.pulse or max(wire.node.pulse for wire in node.inputs), frames)


def rows_of(
    graph: Graph, fused: Graph, layout: StateLayout, frames: int, implementation: Any
) -> tuple[Row, ...]:
    """Each history is listed with the op that looks furthest back into it."""
    readers: dict[str, tuple[int, Node]] = {}
    for node in graph.nodes:
        for read in node.timing.reads:
            wire, start = origin(node.inputs[read.input]), back(node, read)
            if (history := wire.node.histories.get(wire.output)) and start > readers.get(history.name, (0,))[
                0
            ]:
                readers[history.name] = (
                    start,
                    node.inputs[0].node if isinstance(node.op, ops.Result) else node,
                )
    regions = {node.op.history: node for node in fused.nodes if isinstance(node.op, ops.Fused)}

    def explain(name: str) -> str:
        if node := regions.get(name):
            return FUSED.explain(
                np.float32(0), (), implementation=implementation, region=node.op.region, frames=node.pulse
            )
        return layout.pasts[name].op.explain(layout.pasts[name].chunk)

    rows = []
    for node in graph.nodes:
        own, histories = node.timing.name, [name for name, (_, reader) in readers.items() if reader is node]
        if size := size_in_bytes([layout.type_of(name) for name in (own, *histories) if name]):
            ways = [layout.stores[own].explain()] if own in layout.stores else list(map(explain, histories))
            way = "; ".join(dict.fromkeys(ways)) or "xla (it needs no kernel)"
            rows.append(
                Row(
                    node.op.label or "delay",
                    _source(node.site),
                    _rate(node, frames),
                    node.timing.delay,
                    size,
                    way,
                )
            )
    return tuple(rows)


def receptive_field(graph: Graph, frames: int) -> int | None:
    """No output frame depends on more frames of input than this. None if there is no limit."""
    # How far before a step's own input lies the oldest frame that a node's chunk depends on.
    reach: dict[Node, float] = {}

    def looks_back(node: Node, read: Read) -> float:
        x = node.inputs[read.input].node
        return 0 if x.generated else reach[x] + float((back(node, read) + read.held) / _rate(x, frames))

    for node in graph.nodes:
        inherited = [reach[x.node] for x in node.inputs if node.timing.is_view or not x.node.is_signal]
        flowing = [looks_back(node, read) for read in node.timing.reads]
        reach[node] = math.inf if node.timing.remembers else max([*flowing, *inherited], default=0)
    coarsest = max(node.op.grain() / _rate(node, frames) for node in graph.nodes if node.length)
    field = max(reach[wire.node] for wire in graph.outputs) + float(coarsest)
    return None if math.isinf(field) else max(math.ceil(field), 1)


def sampled(sites: Iterable[Site | None], longest: int) -> tuple[str, ...]:
    """What conversion could not prove, and checked at lengths of up to `longest` frames."""
    where = lambda site: (
        f"the contents of an array at {_source(site)}" if _source(site) else "arrays built with NumPy"
    )
    listed = ["what Python computes from the length", *sorted(set(map(where, sites)))]
    return tuple(f"{what}, up to {longest:,} frames" for what in listed)
