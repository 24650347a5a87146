"""Writes a graph as text, a line for each node."""

import dataclasses
from typing import Any

from jpulse._convert.graph.nodes import Graph, Node, Type
from jpulse._convert.graph.timing import lead


def text(graph: Graph) -> str:
    """Each line has a node's results, its op and its inputs, and then what the passes have added."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    name = lambda wire: f"%{numbers[wire.node]}" + (f".{wire.output}" if len(wire.node.types) > 1 else "")
    lines = []
    for node in graph.nodes:
        results = ", ".join(f"{name(wire)}: {_type(wire.type)}" for wire in node.wires)
        inputs = " ".join(name(wire) + _windows(node, place) for place, wire in enumerate(node.inputs))
        notes = ", ".join(_notes(node))
        lines.append(f"{results} = {_op(node.op)} {inputs}".rstrip() + (f"  # {notes}" if notes else ""))
    own = "\n".join([*lines, f"return {' '.join(map(name, graph.outputs))}"])
    return f"prepare:\n{text(graph.weights)}\nstep:\n{own}" if graph.weights and graph.weights.nodes else own


def _type(kind: Type) -> str:
    sizes = ["t" if axis == kind.axis else str(n) for axis, n in enumerate(kind.shape)]
    return f"{kind.dtype}[{', '.join(sizes)}]"


def _op(op: Any) -> str:
    fields = [x for x in dataclasses.fields(op) if x.repr and getattr(op, x.name) != x.default]
    bare = ("operation", "contents", "region")
    settings = [
        f"{getattr(op, x.name)}" if x.name in bare else f"{x.name}={getattr(op, x.name)}" for x in fields
    ]
    return type(op).__name__ + (f"({', '.join(settings)})" if settings else "")


def _windows(node: Node, place: int) -> str:
    """The frames that the first step reads, unless they are just the input's chunk."""
    source: Node = node.inputs[place].node
    reads = [(read.start, read.start + read.frames) for read in node.timing.reads if read.input == place]
    is_chunk = reads == [(-source.timing.delay, source.pulse - source.timing.delay)]
    return "" if is_chunk else "".join(f"[{start}:{stop}]" for start, stop in reads)


def _notes(node: Node) -> list[str]:
    timing = node.timing
    counts = {"pulse": node.pulse, "delay": timing.delay, "ready": timing.ready, "lead": lead(node)}
    notes = [f"{name} {count}" for name, count in counts.items() if count]
    notes += [f"{x.name} of {max(x.windows)[0]}" for x in node.histories.values()]
    return notes + [timing.name] * bool(timing.name)
