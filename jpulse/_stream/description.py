"""What a stream holds and where its latency comes from, for people to read."""

import dataclasses
import html
import itertools
from fractions import Fraction
from typing import Any, NamedTuple

from jpulse._extras import needs_extra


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
        sampled: what could not be proved for every length, and was checked at many.
    """

    name: str
    rows: tuple[Row, ...]
    pulse: int
    latency: Fraction
    receptive_field: int | None
    bytes_per_lane: int
    sampled: tuple[str, ...] = ()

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
            *(f"only sampled: {what}" for what in self.sampled),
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
            f"<tbody>{body}</tbody></table><p>{'<br>'.join(map(html.escape, self._totals()))}</p>"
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
