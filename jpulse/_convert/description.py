"""What a stream holds and where its latency comes from, for people to read."""

import dataclasses
import html
import itertools
import linecache
import math
import os
import textwrap
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax

from jpulse._convert.fusion import Fusion
from jpulse._convert.graph import Node, Wire
from jpulse._convert.plan import Plan
from jpulse._convert.state import StateLayout
from jpulse._extras import needs_extra
from jpulse._lanes.structure import size_in_bytes


class Row(NamedTuple):
    """One op that holds state.

    Attributes:
        op: what it is.
        source: the user's file and line.
        rate: its frames for each frame of input.
        delay: of its result, in its own frames.
        bytes: its state.
        implementation: "pallas", or "xla" and why.
    """

    op: str
    source: str
    rate: Fraction
    delay: int
    bytes: int
    implementation: str

    @property
    def latency(self) -> Fraction:
        """Its delay in frames of input."""
        return max(self.delay, 0) / self.rate


_HEADINGS = ("op", "source", "rate", "delay at that rate", "state bytes", "implementation")
_SIDES = ("left", "left", "right", "right", "right", "left")


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """A table, as text or as HTML in Jupyter. Totals count frames of the first streamed argument.

    Attributes:
        name: the function's.
        rows: each op that holds state, in order.
        pulse: frames in a step.
        latency: the greatest delay of any output, on top of the wait for a pulse to fill.
        receptive_field: no output frame depends on more frames than this. None if there is no limit.
        bytes_per_lane: the whole state.
    """

    name: str
    rows: tuple[Row, ...]
    pulse: int
    latency: Fraction
    receptive_field: int | None
    bytes_per_lane: int

    def _cells(self) -> list[tuple[str, ...]]:
        """Equal rows in a run, as a stack of layers gives, stand once."""
        runs = [(row, len(list(run))) for row, run in itertools.groupby(self.rows)]
        return [
            (
                f"{r.op} x {n}" if n > 1 else r.op,
                r.source,
                str(r.rate),
                str(r.delay),
                f"{r.bytes:,}",
                r.implementation,
            )
            for r, n in runs
        ]

    def _totals(self) -> list[str]:
        field = "unlimited" if self.receptive_field is None else f"at most {self.receptive_field:,} frames"
        frames = "frame" if self.latency == 1 else "frames"
        return [
            f"latency: {float(self.latency):,g} {frames}, beyond the wait for a pulse of {self.pulse:,}",
            f"receptive field: {field}",
            f"state: {self.bytes_per_lane:,} bytes per lane",
        ]

    def __repr__(self) -> str:
        table = [_HEADINGS, *self._cells()]
        widths = [max(map(len, column)) for column in zip(*table)]
        pad = lambda cell, width, side: cell.ljust(width) if side == "left" else cell.rjust(width)
        lines = ["  ".join(map(pad, row, widths, _SIDES)).rstrip() for row in table]
        return "\n".join([self.name, *lines, *self._totals()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            styled = (
                f'<{tag} style="text-align:{s}">{html.escape(c)}</{tag}>' for c, s in zip(cells, _SIDES)
            )
            return f"<tr>{''.join(styled)}</tr>"

        body = "".join(row("td", cells) for cells in self._cells())
        return (
            f"<table><caption>{html.escape(self.name)}</caption><thead>{row('th', _HEADINGS)}</thead>"
            f"<tbody>{body}</tbody></table><p>{'<br>'.join(self._totals())}</p>"
        )

    def plot(self, ax: Any = None) -> Any:
        """Draws how the latency builds up from op to op, and returns the matplotlib axes."""
        with needs_extra("plot"):
            import matplotlib.pyplot as plt

        bars, reached = [], Fraction(0)
        for label, latency in [
            *((f"{r.op}  {r.source}", r.latency) for r in self.rows),
            ("cropping at the output", self.latency),
        ]:
            if min(latency, self.latency) > reached:
                bars.append((label, reached, min(latency, self.latency) - reached))
                reached += bars[-1][2]
        bars.append(("waiting for a pulse", reached, Fraction(self.pulse)))
        labels, starts, widths = zip(*bars)
        ax = ax or plt.subplots(figsize=(7, 1.2 + 0.3 * len(bars)), layout="constrained")[1]
        colours = ["C0"] * (len(bars) - 1) + ["0.7"]
        drawn = ax.barh(
            range(len(bars)), list(map(float, widths)), left=list(map(float, starts)), color=colours
        )
        ax.bar_label(drawn, [f"+{float(width):g}" for width in widths], padding=3)
        ax.set_yticks(range(len(bars)), labels, parse_math=False)
        ax.set_title(f"Latency of {self.name}", parse_math=False)
        ax.set(
            xlabel="frames of input",
            xlim=(0, 1.12 * float(reached + self.pulse)),
            ylim=(len(bars) - 0.4, -0.6),
        )
        return ax


def _source(node: Node) -> str:
    """The file and line. A notebook's cell has no file to speak of, so there it is the line's text."""
    line = node.site.line() if node.site else None
    if line is None:
        return ""
    if os.path.exists(line[0]) or not (text := linecache.getline(*line).strip()):
        return f"{os.path.basename(line[0])}:{line[1]}"
    return textwrap.shorten(text, 48, placeholder=" ...")


def describe(name: str, plan: Plan, layout: StateLayout, work: Sequence[Node | Fusion]) -> Description:
    """Each history is listed with the op that looks furthest back into it."""
    histories: dict[Node | None, list[Wire]] = {}
    for wire, history in plan.histories.items():
        histories.setdefault(history.reader, []).append(wire)
    rate = lambda node: Fraction(plan.pulse(node if node.is_signal else node.inputs[0].node), plan.frames)
    fusions = {item.history: item for item in work if isinstance(item, Fusion)}

    def explain(wire: Wire) -> str:
        history = plan.histories[wire]
        return fusions[wire].explain() if wire in fusions else history.op.explain(history.chunk)

    rows = []
    for node, schedule in plan.schedules.items():
        wires = histories.get(node, [])
        if not (size := sum(map(layout.bytes_of, [node, *wires]))):
            continue
        ways = [schedule.explain()] if schedule.explain else list(map(explain, wires))
        way = "; ".join(dict.fromkeys(ways)) or "xla (it needs no kernel)"
        rows.append(Row(node.op.label or "delay", _source(node), rate(node), schedule.delay, size, way))

    # How far before a step's own input lies the oldest frame that a node's chunk depends on.
    reach: dict[Node, float] = {}
    looks_back = lambda read: (
        reach[read.wire.node] + float((plan.back(read) + read.held) / rate(read.wire.node))
    )
    for node, schedule in plan.schedules.items():
        flowing = [looks_back(read) for read in schedule.reads if not read.wire.node.generated]
        inherited = [
            reach[wire.node] for wire in node.inputs if schedule.same_chunks or not wire.node.is_signal
        ]
        reach[node] = math.inf if schedule.remembers else max([*flowing, *inherited], default=0)
    coarsest = max(node.op.grain() / rate(node) for node in plan.measures.lengths)
    field = max(map(looks_back, plan.results)) + float(coarsest)
    return Description(
        name,
        tuple(rows),
        plan.frames,
        max(-read.start / rate(read.wire.node) for read in plan.results),
        None if math.isinf(field) else max(math.ceil(field), 1),
        size_in_bytes(jax.eval_shape(layout.init)),
    )
