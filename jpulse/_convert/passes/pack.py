"""Packs the weights for a Hopper GPU, and merges the products that share an input.

A matrix becomes `[outputs, inputs]`. Small ones with the same number of inputs share a buffer, and so do
small arrays of other kinds.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jpulse import _tuning
from jpulse._convert.graph.nodes import Graph, Node, Read, Timing, Type, Wire
from jpulse._convert.graph.operations import Primitive
from jpulse._convert.graph.ops import Apply, Framewise, Packed, Product, Weight
from jpulse._convert.graph.pieces import TIME, traced
from jpulse._convert.graph.windows import Convolution1D
from jpulse._convert.passes.fuse import is_plain
from jpulse._convert.passes.rows import width_of
from jpulse._stream.packing import Packing, Place
from jpulse.pallas.fused.region import WIDEST

_DTYPES = ("float32", "bfloat16", "float16")
_COLUMNS = 128  # Of the buffer of small arrays, which keeps each of them aligned.
_LARGEST_BUFFER = 2**31 - 1  # Kernels count elements in an int32.


def pack_weights(graph: Graph) -> tuple[Graph, Packing]:
    """The graph on buffers in place of weights, and how to make those."""
    assert graph.weights is not None
    readers, buffers = graph.readers(), _Buffers([wire.type for wire in graph.weights.outputs])
    siblings = collections.defaultdict(list)
    for node in graph.nodes:
        users = readers[node.inputs[1]] if _is_linear(node) else []
        if users and all(_is_linear(x) and _summed(x)[1] == _summed(node)[1] for x in users):
            params = node.op.operation.params
            settings = _summed(node)[0], params["precision"], node.types[0].dtype, len(users) > 1 and node
            siblings[node.inputs[0], node.timing.reads[0][:3], settings].append(node)
    groups = [group for listed in siblings.values() for group in _in_rows(listed)]
    merged = {group[0]: (group, buffers.matrix(group)) for group in groups}
    for node in graph.nodes:
        if isinstance(node.op, Weight) and _is_small(node, readers[node.wires[0]]):
            buffers.add([(node.op.number, tuple(range(len(node.types[0].shape))))], _COLUMNS)
    packing = buffers.packing()
    done: dict[Node, Node] = {}

    def replaced(node: Node, inputs: tuple[Wire, ...]) -> Node:
        if isinstance(node.op, Weight):
            place = packing[node.op.number]
            return node.but(
                op=Packed(place.buffer, place.row, place.columns) if place.columns else Weight(place.buffer)
            )
        if node in merged:
            done.update(_merged(*merged[node], inputs[0]))
        return done.get(node) or node.but(inputs=inputs)

    return graph.rewrite(replaced), packing


class _Buffers:
    """Gives weights their places."""

    def __init__(self, types: Sequence[Type]) -> None:
        self._types = types
        self._places: dict[int, Place] = {}
        self._open: dict[tuple[str, int], int] = {}
        self._rows: list[int] = []

    def matrix(self, products: Sequence[Node]) -> Packed:
        """Lays the weights of some products end to end."""
        summed, kind = _summed(products[0])[1], products[0].inputs[1].type
        orders = [(*_free(x.inputs[1].type, _summed(x)[1]), *_summed(x)[1]) for x in products]
        weights = [(x.inputs[1].node.op.number, order) for x, order in zip(products, orders)]
        place = self._places.get(weights[0][0]) or self.add(
            weights, math.prod(kind.shape[axis] for axis in summed)
        )
        return Packed(place.buffer, place.row, place.columns)

    def add(self, weights: Sequence[tuple[int, tuple[int, ...]]], columns: int) -> Place:
        """The place of the first of some weights, each with an order of axes, that lie end to end."""
        dtype, size = (
            self._types[weights[0][0]].dtype.name,
            sum(math.prod(self._types[i].shape) for i, _ in weights),
        )
        is_alone = size * self._types[weights[0][0]].dtype.itemsize > _tuning.MOST_PACKED_MATRIX_BYTES
        buffer = None if is_alone else self._open.get((dtype, columns))
        if buffer is None or (self._rows[buffer] + 1) * columns + size > _LARGEST_BUFFER:
            buffer = len(self._rows)
            self._rows.append(0)
            self._open |= {} if is_alone else {(dtype, columns): buffer}
        for number, order in weights:
            place = Place(buffer, dtype, self._types[number].shape, dtype, order, self._rows[buffer], columns)
            self._places[number] = place
            self._rows[buffer] += place.rows
        return self._places[weights[0][0]]

    def packing(self) -> Packing:
        """Any other weight is a buffer by itself."""
        others = [(i, kind) for i, kind in enumerate(self._types) if i not in self._places]
        for buffer, (number, kind) in enumerate(others, len(self._rows)):
            self._places[number] = Place(buffer, str(kind.dtype), kind.shape, str(kind.dtype))
        return tuple(place for _, place in sorted(self._places.items()))


def _is_linear(node: Node) -> bool:
    """Whether it is a plain product of a signal and a weight, in that order."""
    if not isinstance(node.op, Product) or not isinstance(node.op.operation, Primitive) or not is_plain(node):
        return False
    (x, weight), (summed, batch) = node.inputs, node.op.operation.params["dimension_numbers"]
    return (
        isinstance(weight.node.op, Weight)
        and x.type.dtype == weight.type.dtype
        and {str(x.type.dtype), str(node.types[0].dtype)} <= set(_DTYPES)
        and bool(summed[0] and not batch[0])
        and 0 < math.prod(weight.type.shape) < _LARGEST_BUFFER // 4
        and not (node.op.turned or node.op.time_first)
    )


def _is_small(weight: Node, readers: Sequence[Node]) -> bool:
    """Whether it is small, and all that read it can do so where it lies."""
    kind = weight.types[0]
    is_depthwise = lambda x: isinstance(x.op, Convolution1D) and x.inputs[1].type.shape[1] == 1
    return (
        str(kind.dtype) in _DTYPES
        and 0 < math.prod(kind.shape) <= _tuning.MOST_PACKED_VALUES
        and all(type(x.op) in (Apply, Framewise) or is_depthwise(x) for x in readers)
    )


def _in_rows(products: Sequence[Node]) -> list[list[Node]]:
    """Groups that are each no wider than a chain can take, unless one product is."""
    groups: list[list[Node]] = [[]]
    for node in products:
        if groups[-1] and sum(width_of(x.types[0]) for x in (*groups[-1], node)) > WIDEST:
            groups.append([])
        groups[-1].append(node)
    return groups


def _summed(product: Node) -> tuple[tuple[int, ...], ...]:
    """The axes of the signal that it sums over, in order, and the weight's that go with them."""
    return tuple(zip(*sorted(zip(*product.op.operation.params["dimension_numbers"][0]))))


def _free(kind: Type, summed: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(kind.shape)) if axis not in summed]


def _merged(products: Sequence[Node], packed: Packed, x: Wire) -> Mapping[Node, Node]:
    """One product with all their weights, and the node that then stands for each of them."""
    first, summed = products[0], _summed(products[0])[0]
    kind, kept = first.types[0], len(x.type.shape) - len(summed)
    widths = [math.prod(node.types[0].shape[kept:]) for node in products]
    matrix = Type((sum(widths), *(x.type.shape[axis] for axis in summed)), x.type.dtype)
    numbers = (summed, tuple(range(1, 1 + len(summed)))), ((), ())
    operation = Primitive(lax.dot_general_p, {**first.op.operation.params, "dimension_numbers": numbers})
    whole = kind._replace(shape=(*kind.shape[:kept], sum(widths)))
    product = first.but(op=Product(operation), inputs=(x, Wire(Node(packed, (), (matrix,)))), types=(whole,))
    if whole == kind:
        return {first: product}
    product = product.but(histories={})
    timing = Timing(first.timing.delay, (Read(0, -first.timing.delay, first.pulse),))

    def after(node: Node, given: Wire, kind: Type, function: Any, *static: Any) -> Node:
        shape = tuple(TIME if axis == kind.axis else n for axis, n in enumerate(kind.shape))
        op = Framewise(traced(function, (given.type,), shape, static, jax.config.jax_enable_x64))
        return node.but(op=op, inputs=(given,), types=(kind,), timing=timing)

    done = {}
    for node, width, stop in zip(products, widths, np.cumsum(widths).tolist()):
        own, flat = product, whole._replace(shape=(*whole.shape[:-1], width))
        if flat != whole:
            own = after(node, Wire(own), flat, _columns, stop - width)
        if flat != node.types[0]:
            own = after(
                node, Wire(own.but(histories={}) if own is not product else own), node.types[0], lax.reshape
            )
        done[node] = own
    return done


def _columns(x: jax.Array, shape: Sequence[int], start: int) -> jax.Array:
    return lax.slice_in_dim(x, start, start + shape[-1], axis=x.ndim - 1)
