"""Draws the measurements in benchmarks/results/ as one figure. A panel without a file is left out."""

import argparse
import dataclasses
import functools
import itertools
import json
import pathlib
import textwrap

import matplotlib.pyplot as plt

from benchmarks import common

PICTURE = pathlib.Path(__file__).parents[1] / "docs" / "performance.png"
FLOOR = "floor"
OWN_COLOURS = {"jpulse": "#0072b2", "jpulse, pinned memory": "#003f63", "jpulse Pool": "#7fc0e8"}
PEER_COLOURS = ("#e69f00", "#8c8c8c", "#cc79a7", "#009e73")
SHORT_DTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


@dataclasses.dataclass(frozen=True)
class Panel:
    """`cases[case][method]` is a time in `unit`. The method `FLOOR` is drawn as a mark called `floor`."""

    title: str
    unit: str
    cases: dict
    floor: str = "memory floor"

    @property
    def methods(self):
        found = dict.fromkeys(method for times in self.cases.values() for method in times if method != FLOOR)
        return sorted(found, key=lambda method: method not in OWN_COLOURS)

    @property
    def height(self):
        """In inches."""
        return 1.2 + 0.125 * len(self.cases) * (len(self.methods) + 1)


def attention(rows):
    names = {
        "xla_shift": "XLA shift",
        "xla_ring": "XLA ring",
        "cudnn_ring": "cuDNN ring",
        "torch_ring": "PyTorch ring",
    }
    cases = {
        f"{row['seats']} of {row['lanes']} lanes,\nwindow {row['history'] + row['pulse']}": {
            FLOOR: row["floor_us"],
            **{names.get(method, method): us for method, us in row["us"].items()},
        }
        for row in rows
        if row["name"] == "A"
    }
    return Panel("A layer of windowed attention, bf16", "µs", cases)


def mimi(rows):
    cases = {
        f"{_count(row['lanes'], 'lane')}, {row['precision']}": {
            side: row[f"{side}_ms"] for side in ("jpulse", "moshi") if f"{side}_ms" in row
        }
        for row in rows
    }
    return Panel("Mimi: encode and decode 80 ms", "ms", cases)


def nemotron(work, rows):
    cases = {}
    for row in rows:
        if row["work"] == work:
            times = cases.setdefault(f"{_count(row['lanes'], 'lane')},\n{row['chunk']} frames", {})
            times[FLOOR if row["method"] == "weight products alone" else row["method"]] = row["ms"]
    return Panel(f"A turn of Nemotron's {work}, bf16", "ms", cases, floor="weight products alone")


def convolutions(platform, rows):
    cases = {}
    for row in rows:
        times = cases.setdefault(f"{_count(row['streams'], 'stream')},\npulse {row['pulse']}", {})
        times["onnxruntime (CPU)" if row["method"] == "onnxruntime" else row["method"]] = row["us"]
    return Panel(f"Eight dilated convolutions on a {platform}, f32", "µs", cases)


def kernels(ops, rows):
    """Each case at its largest size, with jpulse's default choice between the kernel and its twin."""
    largest = {
        (row["op"], row["dtype"]): row
        for row in sorted(rows, key=lambda row: row["lanes"])
        if row["op"].startswith(ops) and "xla_device_us" in row
    }
    cases = {
        textwrap.fill(f"{op.removeprefix('RingGemm ').replace(' x ', '×')}, {SHORT_DTYPES[dtype]}", 32): {
            "jpulse": row[f"{row['default']}_device_us"],
            "XLA twin": row["xla_device_us"],
            FLOOR: row["floor_us"],
        }
        for (op, dtype), row in sorted(largest.items())
    }
    return Panel(f"{' and '.join(ops)}, moving 1 GiB", "µs", cases)


READERS = [
    ("attention", attention),
    ("mimi", mimi),
    ("nemotron", functools.partial(nemotron, "encoder")),
    ("nemotron_layers", functools.partial(nemotron, "layers")),
    ("convolutions_gpu", functools.partial(convolutions, "GPU")),
    ("convolutions_cpu", functools.partial(convolutions, "CPU")),
    ("kernels", functools.partial(kernels, ("RingGemm",))),
    ("kernels", functools.partial(kernels, ("Delay", "gather"))),
]


def _count(number, noun):
    return f"{number} {noun}{'s' * (number != 1)}"


def panels(folder):
    """Each panel that has measurements, with the device that gave them."""
    for name, read in READERS:
        if (path := folder / f"{name}.json").exists():
            record = json.loads(path.read_text())
            panel = read(record["rows"])
            if cases := {case: times for case, times in panel.cases.items() if "jpulse" in times}:
                yield dataclasses.replace(panel, cases=cases), record["device"]


def draw(ax, panel, device):
    """Bars are scaled by jpulse's time in their case, so that large and small cases share an axis."""
    methods, peer_colours = panel.methods, itertools.cycle(PEER_COLOURS)
    thickness, handles = 1 / (len(methods) + 1), []
    for i, method in enumerate(methods):
        found = [(y, times) for y, times in enumerate(panel.cases.values()) if method in times]
        bars = ax.barh(
            [y + (i - (len(methods) - 1) / 2) * thickness for y, _ in found],
            [times[method] / times["jpulse"] for _, times in found],
            thickness,
            color=OWN_COLOURS.get(method) or next(peer_colours),
            label=method,
        )
        shown = [f"{float(f'{times[method]:.3g}'):,g} {panel.unit}" for _, times in found]
        ax.bar_label(bars, shown, padding=3, fontsize=7.5)
        handles.append(bars)
    floors = [(y, t[FLOOR] / t["jpulse"]) for y, t in enumerate(panel.cases.values()) if FLOOR in t]
    half = len(methods) * thickness / 2
    marks = [ax.plot([x, x], [y - half, y + half], "k", lw=1.2, label=panel.floor)[0] for y, x in floors]

    ax.set_yticks(range(len(panel.cases)), panel.cases, fontsize=8)
    ax.set(ylim=(len(panel.cases) - 0.5, -0.5), xlim=(0, 1.12 * ax.get_xlim()[1]))
    ax.set_xlabel(f"time relative to jpulse, on {device}", fontsize=8)
    ax.set_title(panel.title, loc="left", fontsize=11, fontweight="bold", pad=20)
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.tick_params(labelsize=8, left=False)
    ax.spines[["top", "right"]].set_visible(False)
    spacing = {"handlelength": 1, "handletextpad": 0.4, "columnspacing": 0.9, "borderpad": 0}
    ax.legend(handles=handles + marks[:1], loc=(0, 1.01), ncols=6, fontsize=8, frameon=False, **spacing)


def figure(folder=common.RESULTS):
    """jpulse beside its peers and the hardware's floor, two panels to a row."""
    rows = list(itertools.batched(panels(folder), 2))
    if not rows:
        raise FileNotFoundError(f"{folder} holds no measurements to draw.")
    heights = [max(panel.height for panel, _ in row) for row in rows]
    result = plt.figure(figsize=(13.5, sum(heights)), layout="constrained")
    grid = result.add_gridspec(len(rows), 2, height_ratios=heights, hspace=0.04)
    for i, measured in enumerate(itertools.chain(*rows)):
        draw(result.add_subplot(grid[i]), *measured)
    result.suptitle("Time for one step: shorter is faster")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=pathlib.Path, default=common.RESULTS, help="folder of JSON files")
    parser.add_argument("--picture", type=pathlib.Path, default=PICTURE, help="the file to write")
    options = parser.parse_args()
    figure(options.results).savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
