"""Recognises attention that is spelled out with a mask, so that it lands on the ring kernel.

Anything that does not match exactly is left to the general rules for bands.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jpulse._convert import concrete
from jpulse._convert.build import TIME, replaced
from jpulse._convert.graph import Type, Wire, upstream
from jpulse._convert.nodes.attention import Attention
from jpulse._convert.nodes.positions import FirstFrame, Position
from jpulse._convert.refusal import Refusal
from jpulse._convert.rules.products import Product, arranged
from jpulse._convert.rules.reach import Roles, band_of, table_of
from jpulse._convert.values import Equation, Value
from jpulse._signal.attention import Attend

if TYPE_CHECKING:
    from jpulse._convert.rules.bands import Banded


class _NoMatch(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _NoMatch


@dataclasses.dataclass(frozen=True)
class _Labelled:
    """A value on the way to the weights. Each axis longer than 1 is labelled with the one it becomes."""

    value: Value
    labels: tuple[int | None, ...]

    def roles(self, final: Roles) -> Roles:
        return Roles(*map(self.labels.index, final))

    def operand(self, x: Value) -> "_Labelled":
        """An operand of the elementwise op that made the value, unless it is broadcast by it."""
        _require(x.shape == self.value.shape)
        return _Labelled(x, self.labels).bare()

    def bare(self) -> "_Labelled":
        """What the value is a cast or a rearrangement of."""
        equation = self.value.made_by(
            "convert_element_type", "copy", "transpose", "broadcast_in_dim", "reshape", "squeeze"
        )
        _require("underivable" not in self.value.facts)
        if equation is None or not jnp.issubdtype(equation.inputs[0].dtype, jnp.floating):
            return self
        (x,) = equation.inputs
        if equation.name == "transpose":
            return _Labelled(
                x, tuple(self.labels[i] for i in np.argsort(equation.params["permutation"]))
            ).bare()
        if _long(x.shape) != _long(self.value.shape) or (
            equation.params.get("dimensions") and equation.name == "reshape"
        ):
            return self
        rest = iter(label for label in self.labels if label is not None)
        return _Labelled(x, tuple(None if size == 1 else next(rest) for size in x.shape)).bare()

    def made_by(self, name: str) -> Equation:
        equation = self.value.made_by(name)
        _require(equation)
        assert equation
        return equation


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def attention(banded: "Banded", product: Product, roles: Roles) -> Wire | None:
    """The product of softmax weights and values as one attention, if that is what it is."""
    try:
        return _Match(banded, roles).attention(product)
    except (_NoMatch, Refusal):
        return None


class _Match:
    def __init__(self, banded: "Banded", roles: Roles) -> None:
        self.banded, self.lowering, self.band, self.roles = banded, banded.lowering, banded.band, roles

    def attention(self, product: Product) -> Wire:
        band, weights, values = self.band, product.value, product.other()
        block, (out,) = band.queries, product.equation.outputs
        left, right = -band.offset // block, (band.offset + band.width) // block - 1
        _require(
            band.keys == block and band.offset % block == band.width % block == 0 and min(left, right) >= 0
        )
        _require(weights.sizes(self.roles.query) == weights.sizes(self.roles.key))
        labels = tuple(None if size == 1 else axis for axis, size in enumerate(weights.shape))
        dot, scale, biases = self._scores(self._under_softmax(_Labelled(weights, labels).bare()))

        first = Product(dot.made_by("dot_general"), 0)
        queries = first if dot.roles(self.roles).query in first.places(first.free) else first.other()
        keys = queries.other()
        _require(all(len(side.value.axes) == 1 for side in (queries, keys, values)))
        # Axes that the keys and values have become heads, and those that the queries alone have, groups.
        shared = [axis for axis in product.batch if labels[axis] is not None]
        groups = [axis for axis in product.features if labels[axis] is not None]

        def heads(side: Product, wanted: Sequence[int]) -> Wire:
            axes = [*side.batch, *side.features]
            found = {dot.labels[place]: axis for axis, place in zip(axes, side.places(axes))}
            _require(set(found) - {None} == set(wanted))
            order = [found[label] for label in wanted]
            return self.lowering.grouped(
                self.lowering.wire(side.value), order + [a for a in axes if a not in order], side.contracted
            )

        v = self.lowering.grouped(self.lowering.wire(values.value), values.batch, values.features)
        wires = [heads(queries, shared + groups), heads(keys, shared), v]
        dtype = jnp.result_type(*(wire.type.dtype for wire in wires))
        _require(jnp.issubdtype(dtype, jnp.floating))
        wires = [self.lowering.stream(self.lowering.cast(wire, dtype)) for wire in wires]
        if biases:
            _require(block == 1 and len(biases) == 1)
            wires.append(self._bias(*biases[0], shared + groups))
        settings = Attend(left, right, block, scale, ("bias",) * len(biases))
        precision = queries.precision or product.precision
        kind = Type((1, wires[0].type.shape[1], v.type.shape[2]), dtype, 0)
        y = self.lowering.signal(Attention(settings, precision), wires, kind, out.sizes(out.axis))
        order = [
            out.axis,
            *range(len(product.batch)),
            *product.places(product.features),
            *values.places(values.features),
        ]
        return arranged(
            self.lowering, self.lowering.cast(y, out.dtype), order, replaced(out.shape, out.axis, TIME)
        )

    def _unmasked(self, x: _Labelled) -> _Labelled:
        """Looks through masks that hide nothing within the band."""
        while (equation := x.value.made_by("select_n")) and equation.inputs[0].known:
            _require(len(equation.inputs[0].axes) == 2)
            picks = np.unique(table_of(equation.inputs[0], x.roles(self.roles), self.band))
            _require(len(picks) == 1)
            x = x.operand(equation.inputs[1 + int(picks[0])])
        return x

    def _for_each_query(self, x: _Labelled, operand: Value) -> Value:
        """What an operand is a broadcast of, if it is the same for all keys."""
        query, key = x.roles(self.roles)
        if len(operand.axes) == 2 and (equation := operand.made_by("broadcast_in_dim")):
            _require(
                equation.inputs[0].axes
                and key not in [equation.params["broadcast_dimensions"][a] for a in equation.inputs[0].axes]
            )
            operand = equation.inputs[0]
        else:
            _require(operand.axes == (query,))
        _require(_long(operand.shape) == _long(replaced(x.value.shape, key, 1)))
        while equation := operand.made_by("broadcast_in_dim", "reshape", "convert_element_type"):
            _require(_long(equation.inputs[0].shape) == _long(operand.shape))
            operand = equation.inputs[0]
        return operand

    def _under_softmax(self, weights: _Labelled) -> _Labelled:
        weights = self._unmasked(weights)
        top, bottom = weights.made_by("div").inputs
        total = _Labelled(self._for_each_query(weights, bottom), ()).made_by("reduce_sum")
        _require(tuple(total.params["axes"]) == (weights.roles(self.roles).key,))
        summed = weights.operand(total.inputs[0])
        _require(band_of(summed.value, summed.roles(self.roles), 0) == self.band)
        powers = self._unmasked(weights.operand(top))
        _require(powers == self._unmasked(summed))
        scores = self._unmasked(powers.operand(powers.made_by("exp").inputs[0]))
        if (shifted := scores.value.made_by("sub")) and not shifted.inputs[1].known:
            self._for_each_query(scores, shifted.inputs[1])
            scores = scores.operand(shifted.inputs[0])
        return scores

    def _scores(self, x: _Labelled) -> tuple[_Labelled, float, list[tuple[_Labelled, Value, float]]]:
        """The product of queries and keys, its scale, and the terms added to it, each with its own."""
        scale, biases = 1.0, []
        while equation := (x := self._unmasked(x)).value.made_by("add", "sub", "mul", "div"):
            swap = equation.name in ("add", "mul") and not _holds_product(equation.inputs[0])
            main, other = equation.inputs[:: -1 if swap else 1]
            number = concrete.scalar(other)
            if equation.name in ("mul", "div"):
                _require(number)
                scale *= float(number) ** (1 if equation.name == "mul" else -1)  # type: ignore[arg-type]
            elif number is None:
                _require(len(other.axes) == 2)
                if not other.known or table_of(other, x.roles(self.roles), self.band).any():
                    biases.append((x, other, scale if equation.name == "add" else -scale))
            x = x.operand(main)
        return x, scale, biases

    def _bias(self, x: _Labelled, term: Value, scale: float, heads: Sequence[int]) -> Wire:
        lowering, roles = self.lowering, x.roles(self.roles)
        wire = lowering.broadcast(self.banded.wire(term, roles), self.banded.shape(x.value, roles))
        _require(wire.node.generated and not any(isinstance(node.op, Position) for node in upstream([wire])))
        order = [x.labels.index(label) for label in heads]
        rest = [axis for axis, label in enumerate(x.labels) if label is None]
        rows = lowering.grouped(wire, order + rest, [roles.key])
        row = lowering.fixed(FirstFrame(), [rows], Type(rows.type.shape, rows.type.dtype))
        return lowering.each_frame(_by_distance, [row], rows.type.shape[1:], scale)


def _holds_product(x: Value) -> bool:
    if x.known or len(x.axes) != 2 or x.equation is None:
        return False
    return x.equation.name == "dot_general" or any(map(_holds_product, x.equation.inputs))


def _by_distance(row: Any, shape: Any, scale: float) -> Any:
    return row[0, :, ::-1] * scale
