"""Traces a run of nodes into the jaxpr of one fused region."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.graph.guard import guard_where, hazard
from jpulse._convert.graph.nodes import Node, Read, Wire
from jpulse._convert.graph.ops import Apply, Attention, BandProduct, Constant, Exists, Product
from jpulse._convert.graph.windows import Convolution1D
from jpulse._convert.passes.rows import OnRows, filtered, on_rows, width_of
from jpulse._frames import select
from jpulse.pallas.fused.region import REDUCTIONS, Region

Window = tuple[Wire, int]  # A signal, and where a read of a chunk of it starts.


class Run:
    """Nodes that one launch could do, and what crosses their border.

    Attributes:
        outputs: the results that are needed elsewhere.
        rows: the chunks that it reads.
        masks: which frames exist, each with the dtype in which it is read.
        shared: the fixed values that it reads.
        filter: its depthwise convolution, if any, whose history it reads and shifts.
    """

    def __init__(
        self, nodes: Sequence[Node], forms: Mapping[Node, OnRows], readers: Mapping[Wire, list[Node]]
    ):
        self.nodes, self._forms, self._readers = nodes, dict(forms), readers
        inside = set(nodes)
        self.outputs = [wire for node in nodes for wire in node.wires if not inside.issuperset(readers[wire])]
        self.filter = next((node for node in nodes if isinstance(node.op, Convolution1D)), None)
        self.rows: list[Window] = []
        self.masks: list[tuple[Exists, Any]] = []
        self.shared: list[Wire] = []
        self._inlined: list[Node] = []
        for node in nodes:
            self.rows += [x for x in self._windows(node) if x[0].node not in inside and x not in self.rows]
            if (mask := self._mask(node)) and mask not in self.masks:
                self.masks.append(mask)
            for wire in node.fixed:
                self._take(wire, may_inline=node is not self.filter)
        self.rows = list(dict.fromkeys(self.rows))

    def key(self) -> Any:
        """Equal for runs that have the same region, as a model's layers do."""
        places = {
            x: i
            for i, x in enumerate(
                [*self.shared, *(w for n in (*self._inlined, *self.nodes) for w in n.wires)]
            )
        }
        operand = lambda wire: places.get(wire, wire.node.op if _is_literal(wire) else None)
        rows = lambda node: [self.rows.index(x) for x in self._windows(node) if x in self.rows]
        mask = lambda node: self._mask(node) and self.masks.index(self._mask(node))  # type: ignore[arg-type]
        work = [
            (n.op, n.types, [(x.type, operand(x)) for x in n.inputs], rows(n), mask(n))
            for n in (*self._inlined, *self.nodes)
        ]
        return (
            work,
            [places[wire] for wire in self.outputs],
            self.filter and (self.filter.pulse, self.filter.timing.reads),
        )

    def region(self) -> tuple[Region, list[int]]:
        """The region, and which of its results each of `outputs` is."""
        frames = self.filter.pulse if self.filter else 1
        row = lambda count, kind: jax.ShapeDtypeStruct((count, width_of(kind)), kind.dtype)
        past = [row(x.timing.reads[0].frames - frames, x.types[0]) for x in filter(None, [self.filter])]
        rows = [row(frames, wire.type) for wire, _ in self.rows]
        masks = [jax.ShapeDtypeStruct((x.frames - x.pulse + frames, 1), dtype) for x, dtype in self.masks]
        places: list[int] = []

        def work(past: Any, rows: Any, masks: Any, shared: Any) -> list[jax.Array]:
            values, history = self._trace(
                frames, past, dict(zip(self.rows, rows)), dict(zip(self.masks, masks)), shared
            )
            distinct = list({id(values[wire]): values[wire] for wire in self.outputs}.values())
            places[:] = [[id(y) for y in distinct].index(id(values[wire])) for wire in self.outputs]
            return [*history, *(jnp.broadcast_to(y, (frames, y.shape[1])) for y in distinct)]

        jaxpr = jax.make_jaxpr(work)(past, rows, masks, [row(1, wire.type) for wire in self.shared])
        return Region(jaxpr, bool(past), len(rows) + len(masks)), places

    def pays(self, region: Region, places: Sequence[int]) -> bool:
        """Whether XLA would need more launches or instructions than the kernel."""
        # XLA must store what these read, and cannot compute it on the way in.
        is_stored = lambda wire: any(
            isinstance(x.op, Attention | BandProduct | Product) for x in self._readers[wire]
        )
        stored = len({place for wire, place in zip(self.outputs, places) if is_stored(wire)})
        slow_in_xla = region.uses("logistic") and all(y.dtype.itemsize == 2 for y in region.results)
        return region.has_history or region.uses(*REDUCTIONS) or stored + slow_in_xla > 1

    def _windows(self, node: Node) -> list[Window]:
        if node is self.filter:
            return [(node.inputs[0], -node.inputs[0].node.timing.delay)]
        return [(node.inputs[read.input], read.start) for read in node.timing.reads]

    def _mask(self, node: Node) -> tuple[Exists, Any] | None:
        """The kernel reads no bools. A filter's mask is converted outside it, so that layers share one."""
        if not node.is_signal or (node is not self.filter and not hazard(node.op.operation)):
            return None
        read: Read = node.timing.reads[0]
        x, dtype = (node.inputs[0].node, np.float32) if node is self.filter else (node, np.bool_)
        return Exists(x.ends, x.pulse, x.timing.delay, read.start, read.frames), dtype

    def _take(self, wire: Wire, may_inline: bool) -> None:
        """Work on a fixed value that is left to the step joins the region, where it needs no launch."""
        node = wire.node
        if wire in self.shared or node in self._inlined or (may_inline and _is_literal(wire)):
            return
        if may_inline and isinstance(node.op, Apply) and len(self._inlined) < 64 and (form := on_rows(node)):
            self._inlined.append(node)
            self._forms[node] = form
            for operand in node.inputs:
                self._take(operand, may_inline=True)
            self._inlined.sort(key=lambda x: x.order)
        else:
            self.shared.append(wire)

    def _trace(
        self, frames: int, past: Any, rows: Any, masks: Any, shared: Any
    ) -> tuple[dict[Wire, Any], list[Any]]:
        values, history = dict(zip(self.shared, shared)), []
        fixed = lambda x: (
            values[x] if x in values else lax.full((1, 1), x.node.op.contents.array.item(), x.type.dtype)
        )
        for node in (*self._inlined, *self.nodes):
            signals = [
                values[wire] if wire in values else rows[wire, start] for wire, start in self._windows(node)
            ]
            mask = masks.get(self._mask(node))
            if node is self.filter:
                window = lax.concatenate(
                    [past[0], jnp.broadcast_to(signals[0], (frames, past[0].shape[1]))], 0
                )
                window = select(jnp.broadcast_to(mask != 0, window.shape), window, 0)
                history = [lax.slice_in_dim(window, frames, None)]
                results: Any = [
                    filtered(window, values[node.inputs[1]], node.op.dilation, frames).astype(window.dtype)
                ]
            else:
                if mask is not None:
                    whole = lambda x: jnp.broadcast_to(x, (frames, x.shape[1]))
                    signals = [
                        guard_where(whole(x), jnp.broadcast_to(mask, (frames, x.shape[1]))) for x in signals
                    ]
                rest = iter(signals)
                results = self._forms[node](
                    *(next(rest) if x.node.is_signal else fixed(x) for x in node.inputs)
                )
            values.update(zip(node.wires, results))
        return values, history


def _is_literal(wire: Wire) -> bool:
    op = wire.node.op
    return isinstance(op, Constant) and width_of(wire.type) == 1 and isinstance(op.contents.array, np.ndarray)
