"""Joins fused regions and products with packed weights into `Chained` nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

from jpulse._convert.graph.nodes import Graph, Node, Wire
from jpulse._convert.graph.ops import Chained, Fused, Packed, Pick, Product
from jpulse._convert.passes.fuse import fused_node, picked
from jpulse._convert.passes.rows import is_row, width_of
from jpulse._convert.passes.runs import find_runs
from jpulse.pallas.chain.links import Chain, Linear, Link

_MOST_NODES = 48


def join_chains(graph: Graph) -> Graph:
    """Every `Fused` node becomes a link, so that it reads its weights where they lie."""
    readers = graph.readers()
    new: dict[Wire, Wire] = {}
    fitting = {node for node in graph.nodes if isinstance(node.op, Fused | Pick) or is_link(node)}
    for nodes in find_runs(graph.nodes, fitting, _MOST_NODES):
        if nodes[0] not in fitting:
            (node,) = nodes
            new.update(zip(node.wires, node.but(inputs=tuple(new[x] for x in node.inputs)).wires))
            continue
        outputs = [x for node in nodes for x in node.wires if not set(nodes).issuperset(readers[x])]
        chained = _chained(nodes, outputs, new)
        for place, wire in enumerate(outputs):
            new[wire] = picked(wire, Wire(chained, place), wire.node.histories.get(wire.output))
    return graph.rewired(new)


def is_link(node: Node) -> bool:
    """Whether it is a product of whole rows with a packed matrix, at a precision that has a name."""
    if type(node.op) is not Product or not isinstance(node.inputs[-1].node.op, Packed):
        return False
    (x, matrix), (y,), precision = node.inputs, node.types, _precision(node)
    is_whole = matrix.type.shape[0] == width_of(y) > 1 and matrix.node.op.columns == width_of(x.type) > 1
    is_named = precision is None or (isinstance(precision, tuple) and precision[0] == precision[1])
    return is_whole and is_row(x.type) and is_row(y) and is_named


def _chained(nodes: Sequence[Node], outputs: Sequence[Wire], new: Mapping[Wire, Wire]) -> Node:
    windows = lambda node: [(node.inputs[read.input], read.start) for read in node.timing.reads]
    masks_of = lambda node: node.op.masks if isinstance(node.op, Fused) else ()
    rows = list(dict.fromkeys(x for node in nodes for x in windows(node) if x[0].node not in nodes))
    masks = list(dict.fromkeys(mask for node in nodes for mask in masks_of(node)))
    shared = list(dict.fromkeys(wire for node in nodes for wire in node.fixed))
    values: dict[Any, int] = {x: i for i, x in enumerate([*rows, *masks])}
    links, count = [], len(values)
    for node in nodes:
        if isinstance(node.op, Pick):
            values[Wire(node)] = values[node.inputs[0]]
            continue
        taken = [values[x[0] if x[0].node in nodes else x] for x in windows(node)]
        operands = (*taken, *(values[mask] for mask in masks_of(node))), tuple(map(shared.index, node.fixed))
        if isinstance(node.op, Fused):
            links.append(Link(node.op.region, *operands, node.op.pays))
        else:
            links.append(Link(_linear(node), *operands))
        values.update((wire, count + i) for i, wire in enumerate(node.wires))
        count += len(node.wires)

    chain = Chain(len(rows) + len(masks), tuple(links), tuple(values[wire] for wire in outputs))
    history = next((x.op.history for x in nodes if isinstance(x.op, Fused) and x.op.history), None)
    types = tuple(wire.type for wire in outputs)
    return fused_node(Chained(chain, tuple(masks), history), nodes[0], rows, shared, types, new)


def _linear(product: Node) -> Linear:
    precision, (y,) = _precision(product), product.types
    return Linear(
        width_of(product.inputs[0].type), width_of(y), y.dtype, precision and precision[0].name.lower()
    )


def _precision(product: Node) -> Any:
    return product.op.operation.params["precision"]
