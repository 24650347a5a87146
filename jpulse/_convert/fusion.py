"""Builds and runs the fused program for a run of nodes."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jpulse._convert.graph import Node, Read, Wire
from jpulse._convert.instructions import Spelling, spell, width_of
from jpulse._convert.nodes.attention import Attention, BandProduct
from jpulse._convert.nodes.convolution import TapProducts
from jpulse._convert.nodes.fixed import Apply, Constant
from jpulse._convert.nodes.framewise import Framewise
from jpulse._convert.nodes.guard import guard, needs_guard
from jpulse._convert.plan import Plan
from jpulse.pallas import fused
from jpulse.pallas.fused import Instruction, Program

if TYPE_CHECKING:
    from jpulse._convert.execution import Step

Readers = dict[Wire, list[Node | None]]  # None stands for an output of the stream.

_GUARD = functools.partial(guard, axis=0)


def _reads_memory(reader: Node | None) -> bool:
    """Whether XLA must store a node's inputs, and cannot compute them on the way in."""
    op = reader and reader.op
    return isinstance(op, Attention | BandProduct) or (
        isinstance(op, Framewise) and op.operation.name == "dot_general"
    )


class Fusion:
    """Nodes as one program.

    Attributes:
        history: the signal whose history the program reads and shifts, if any.
        outputs: the results that are needed elsewhere, each with its instruction.
    """

    def __init__(self, plan: Plan, nodes: Sequence[Node], readers: Readers, prepared: set[Node]) -> None:
        self._plan, self._prepared, self._frames = plan, prepared, plan.pulse(nodes[0])
        self._instructions: dict[Instruction, int] = {}
        self._places: dict[Any, int] = {}
        self._rows: list[Callable[[Step], jax.Array]] = []
        self._shared: list[Wire] = []
        self.history: Wire | None = None
        for node in nodes:
            self._add(node)
        wires = [Wire(node, output) for node in nodes for output in range(len(node.types))]
        needed = lambda wire: not set(readers[wire]) <= set(nodes)
        self.outputs = {wire: self._places[wire] for wire in wires if needed(wire)}
        self.program = Program(tuple(self._instructions), tuple(dict.fromkeys(self.outputs.values())))
        self._settings: Any = {
            "implementation": plan.implementation,
            "program": self.program,
            "frames": self._frames,
        }
        self._stored = len({i for x, i in self.outputs.items() if any(map(_reads_memory, readers[x]))})

    def pays(self) -> bool:
        """Whether the kernel can store the results, and XLA would need more launches or instructions."""
        results = [self.program.instructions[place] for place in self.program.results]
        if any(x.width == 1 or x.dtype == bool or x.name == "row" for x in results):
            return False
        slow_in_xla = self.program.uses("logistic") and all(x.dtype.itemsize == 2 for x in results)
        return self.program.uses("depthwise", *fused.REDUCTIONS) or self._stored + slow_in_xla > 1

    def explain(self) -> str:
        """What runs on the default device: "pallas", or "xla" and why."""
        return fused.FUSED.explain(np.float32(0), (), **self._settings)

    def step(self, step: "Step", history: Any) -> tuple[Any, dict[Wire, jax.Array]]:
        """The next history, and this step's chunk of each output."""
        kernel, ring = (
            (fused.FUSED, np.float32(0)) if history is None else (fused.FUSED_WITH_HISTORY, history)
        )
        rows, shared = [row(step) for row in self._rows], [step.fixed(x).reshape(-1) for x in self._shared]
        history, results = kernel(ring, rows, shared, **self._settings)
        chunks = dict(zip(self.program.results, results))
        return history, {x: chunks[i].reshape(x.type.of(self._frames).shape) for x, i in self.outputs.items()}

    def _add(self, node: Node) -> None:
        reads = self._plan.schedules[node].reads
        if isinstance(node.op, TapProducts):
            (x, taps), (read,) = node.inputs, reads
            chunk = self._signal(Read(x, -self._plan.delay(x), self._frames))
            counts = self._mask(read, np.float32)
            self.history = x
            self._spelled(node, [Spelling("depthwise", node.op.dilation)], [chunk, self._array(taps), counts])
            return
        signals = list(map(self._signal, reads))
        if needs_guard(node.op.operation.name):  # type: ignore[attr-defined]
            valid = self._mask(reads[0]._replace(wire=Wire(node)), bool)
            guarded = lambda x, kind: Instruction("guard", (x, valid), width_of(kind), kind.dtype, _GUARD)
            signals = [self._emit(guarded(x, read.wire.type)) for x, read in zip(signals, reads)]
        rest = iter(signals)
        self._spelled(
            node, spell(node), [next(rest) if x.node.is_signal else self._fixed(x) for x in node.inputs]
        )

    def _spelled(self, node: Node, spellings: Any, operands: Sequence[int]) -> None:
        for output, ((name, setting), kind) in enumerate(zip(spellings, node.types)):
            instruction = Instruction(name, tuple(operands), width_of(kind), kind.dtype, setting)
            self._places[Wire(node, output)] = operands[0] if name == "view" else self._emit(instruction)

    def _emit(self, instruction: Instruction) -> int:
        return self._instructions.setdefault(instruction, len(self._instructions))

    def _row(self, key: Any, width: int, dtype: Any, get: Callable[["Step"], jax.Array]) -> int:
        if key not in self._places:
            self._places[key] = self._emit(Instruction("row", (), width, np.dtype(dtype), len(self._rows)))
            self._rows.append(lambda step: get(step).reshape(-1, width))
        return self._places[key]

    def _signal(self, read: Read) -> int:
        if read.wire in self._places:
            return self._places[read.wire]
        return self._row(read, width_of(read.wire.type), read.wire.type.dtype, lambda step: step.window(read))

    def _mask(self, read: Read, dtype: Any) -> int:
        """Which frames are in the signal. The kernel reads no bools, and converted here, layers share one."""
        key = (id(self._plan.measures.lengths[read.wire.node]), read.start, read.frames, dtype)
        return self._row(key, 1, dtype, lambda step: step.exists(read).astype(dtype))

    def _fixed(self, wire: Wire) -> int:
        """Work on a fixed value that is left to the step joins the program, where it needs no launch."""
        node, kind = wire.node, wire.type
        if (
            isinstance(node.op, Constant)
            and width_of(kind) == 1
            and isinstance(node.op.contents.array, np.ndarray)
        ):
            return self._emit(
                Instruction("literal", (), 1, kind.dtype, float(node.op.contents.array.item()).hex())
            )
        if isinstance(node.op, Apply) and node not in self._prepared and (spellings := spell(node)):
            if wire not in self._places:
                self._spelled(node, spellings, list(map(self._fixed, node.inputs)))
            return self._places[wire]
        return self._array(wire)

    def _array(self, wire: Wire) -> int:
        if wire not in self._shared:
            self._shared.append(wire)
        return self._emit(
            Instruction("shared", (), width_of(wire.type), wire.type.dtype, self._shared.index(wire))
        )
