"""Keeps 16-bit matrices in float32 for a CPU, where XLA would otherwise widen them in every step."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from jpulse._convert.graph.nodes import Graph, Node, Wire
from jpulse._convert.graph.operations import Operation, Primitive, Program, Widened
from jpulse._convert.graph.ops import Product, Scan, Weight
from jpulse._convert.graph.windows import Convolution1D
from jpulse._stream.packing import Packing, Place


def widen_weights(graph: Graph) -> tuple[Graph, Packing]:
    """The graph with float32 for the weights that are only multiplied by, and how to make those."""
    assert graph.weights is not None
    readers = graph.readers()
    narrow = [x.wires[0] for x in graph.nodes if isinstance(x.op, Weight) and _is_narrow(x.types[0].dtype)]
    wide = {wire for wire in narrow if all(_on_wide(node, {wire}) for node in readers[wire])}

    def replaced(node: Node, inputs: tuple[Wire, ...]) -> Node:
        if wide.intersection(node.wires):
            return node.but(types=(node.types[0]._replace(dtype=np.dtype(np.float32)),))
        return node.but(inputs=inputs, op=node.op if wide.isdisjoint(node.inputs) else _on_wide(node, wide))

    stored = {wire.node.op.number: "float32" for wire in wide}
    kinds = enumerate(wire.type for wire in graph.weights.outputs)
    packing = tuple(Place(i, stored.get(i, str(x.dtype)), x.shape, str(x.dtype)) for i, x in kinds)
    return graph.rewrite(replaced), packing


def _is_narrow(dtype: Any) -> bool:
    return str(dtype) in ("bfloat16", "float16")


def _on_wide(node: Node, wide: Collection[Wire]) -> Any:
    """The op that does a node's work if these of its inputs come in float32. None if there is none."""
    op, places = node.op, {i for i, wire in enumerate(node.inputs) if wire in wide}
    if isinstance(op, Convolution1D):
        return op if places == {1} else None
    if isinstance(op, Product):
        operation = _widened(op.operation, places)
        return operation and dataclasses.replace(op, operation=operation)
    if isinstance(op, Scan):
        places = {i for i, wire in enumerate(node.fixed) if wire in wide}
        body = _widened(op.body, places) if max(places) < len(node.fixed) - op.carries else None
        return body and dataclasses.replace(op, body=body)
    return None


def _widened(operation: Operation, places: Collection[Any]) -> Operation | None:
    """The same for an operation and the places of its operands."""
    if not places:
        return operation
    if isinstance(operation, Primitive) and operation.name == "dot_general":
        is_plain = not hasattr(operation.params["precision"], "accumulation_type")  # Not a named algorithm.
        return (
            Widened(operation)
            if is_plain and operation.params["preferred_element_type"] is not None
            else None
        )
    if not isinstance(operation, Program) or any(
        isinstance(x, int) and x in places for x in operation.results
    ):
        return None
    lines = []
    for line in operation.lines:
        own = {i for i, x in enumerate(line.operands) if isinstance(x, int) and x in places}
        if (widened := _widened(line.operation, own)) is None:
            return None
        lines.append(line._replace(operation=widened))
    return dataclasses.replace(operation, lines=tuple(lines))
