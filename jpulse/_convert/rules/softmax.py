"""Recognises attention that is spelled out with a mask, so that it lands on the ring kernel.

Anything that does not match exactly is left to the general rules for bands.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._convert.graph.nodes import Node, Type, Wire, upstream
from jpulse._convert.graph.ops import Attention, FirstFrame, Periodic, Position
from jpulse._convert.graph.pieces import TIME
from jpulse._convert.refusal import Refusal
from jpulse._convert.rules import assumptions, sampling
from jpulse._convert.rules.banded import Banded
from jpulse._convert.rules.builder import replaced
from jpulse._convert.rules.operands import Operand, arranged
from jpulse._convert.rules.reach import Roles, assumptions_of, band_of, table_of
from jpulse._convert.rules.values import Equation, Value
from jpulse._signal.attention import Attend

# Scores this large are close to overflow, so a mask at least as low needs no check if each frame sees a key.
_AS_GOOD_AS_INFINITE = -1e30


class _NoMatch(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _NoMatch


@dataclasses.dataclass(frozen=True)
class _Labelled:
    """A value on the way to the weights. Each axis longer than 1 is labelled with the one it becomes.

    `dtypes` gathers those that it passes through.
    """

    value: Value
    labels: tuple[int | None, ...]
    dtypes: set[Any] = dataclasses.field(compare=False)

    def roles(self, final: Roles) -> Roles:
        return Roles(*map(self.labels.index, final))

    def operand(self, x: Value) -> "_Labelled":
        """An operand of the elementwise op that made the value, unless it is broadcast by it."""
        _require(x.shape == self.value.shape)
        return _Labelled(x, self.labels, self.dtypes).bare()

    def bare(self) -> "_Labelled":
        """What the value is a cast or a rearrangement of."""
        equation = self.value.made_by(
            "convert_element_type", "copy", "transpose", "broadcast_in_dim", "reshape", "squeeze"
        )
        _require("underivable" not in self.value.facts)
        self.dtypes.add(self.value.dtype)
        if equation is None or not jnp.issubdtype(equation.inputs[0].dtype, jnp.floating):
            return self
        (x,) = equation.inputs
        if equation.name == "transpose":
            return _Labelled(
                x, tuple(self.labels[i] for i in np.argsort(equation.params["permutation"])), self.dtypes
            ).bare()
        if _long(x.shape) != _long(self.value.shape) or (
            equation.params.get("dimensions") and equation.name == "reshape"
        ):
            return self
        rest = iter(label for label in self.labels if label is not None)
        return _Labelled(x, tuple(None if size == 1 else next(rest) for size in x.shape), self.dtypes).bare()

    def made_by(self, name: str) -> Equation:
        equation = self.value.made_by(name)
        _require(equation)
        assert equation
        return equation


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def attention(banded: Banded, product: Operand, roles: Roles) -> Wire | None:
    """The product of softmax weights and values as one attention, if that is what it is."""
    try:
        return _Match(banded, roles).attention(product)
    except (_NoMatch, Refusal):
        return None


class _Match:
    def __init__(self, banded: Banded, roles: Roles) -> None:
        self.banded, self.lowering, self.band, self.roles = banded, banded.lowering, banded.band, roles
        self.dtypes: set[Any] = set()
        self.shift: Value | None = None  # What is taken from each query's scores before the exponential.

    def attention(self, product: Operand) -> Wire:
        band, weights, values = self.band, product.value, product.other()
        block, (out,) = band.queries, product.equation.outputs
        left, right = -band.offset // block, (band.offset + band.width) // block - 1
        _require(
            band.keys == block and band.offset % block == band.width % block == 0 and min(left, right) >= 0
        )
        _require(weights.sizes(self.roles.query) == weights.sizes(self.roles.key))
        labels = tuple(None if size == 1 else axis for axis, size in enumerate(weights.shape))
        dot, scale, biases, offset = self._scores(
            self._under_softmax(_Labelled(weights, labels, self.dtypes).bare())
        )

        first = Operand(dot.made_by("dot_general"), 0)
        queries = first if dot.roles(self.roles).query in first.places(first.free) else first.other()
        keys = queries.other()
        _require(all(len(side.value.axes) == 1 for side in (queries, keys, values)))
        # Axes that the keys and values have become heads, and those that the queries alone have, groups.
        shared = [axis for axis in product.batch if labels[axis] is not None]
        groups = [axis for axis in product.features if labels[axis] is not None]

        def heads(side: Operand, wanted: Sequence[int]) -> Wire:
            axes = [*side.batch, *side.features]
            found = {dot.labels[place]: axis for axis, place in zip(axes, side.places(axes))}
            _require(set(found) - {None} == set(wanted))
            order = [found[label] for label in wanted]
            return self.lowering.grouped(
                self.lowering.wire(side.value), order + [a for a in axes if a not in order], side.contracted
            )

        v = self.lowering.grouped(self.lowering.wire(values.value), values.batch, values.features)
        wires = [heads(queries, shared + groups), heads(keys, shared), v]
        with jax.numpy_dtype_promotion("standard"):
            given = [wire.type.dtype for wire in wires]
            _require(all(jnp.issubdtype(x, jnp.floating) and x.itemsize > 1 for x in (*given, *self.dtypes)))
            # The ring rounds no more coarsely than its operands are, so it can drop no cast that does.
            _require(all(any(jnp.promote_types(x, y) == x for y in given) for x in self.dtypes))
            dtype = jnp.result_type(*given)
        wires = [self.lowering.stream(self.lowering.cast(wire, dtype)) for wire in wires]
        if biases:
            _require(block == 1 and len(biases) == 1)
            wires.append(self._bias(shared + groups, *biases[0]))
        settings = Attend(left, right, block, scale, ("bias",) * len(biases))
        precision = queries.precision or product.precision
        kind = Type((1, wires[0].type.shape[1], v.type.shape[2]), dtype, 0)
        y = self.lowering.signal(Attention(settings, precision), wires, kind, out.sizes(out.axis))
        if doubts := [x for x in assumptions_of(weights, self.roles) if x.mask > _AS_GOOD_AS_INFINITE]:
            # The ring does not tell a row's greatest score, so the least that a score can be stands for it.
            least = assumptions.times(abs(scale), assumptions.above(self.lowering, dot.value, 0))
            least.append((offset, ()))
            least += assumptions.peak(self.lowering, wires[3], -1) if biases else []
            assumptions.check(self.lowering, y, doubts, {self.shift: least} if self.shift else None)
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
            _require(not equation.params.get("dimensions"))
            self.dtypes.add(operand.dtype)
            operand = equation.inputs[0]
        return operand

    def _under_softmax(self, weights: _Labelled) -> _Labelled:
        weights = self._unmasked(weights)
        top, bottom = weights.made_by("div").inputs
        total = _Labelled(self._for_each_query(weights, bottom), (), self.dtypes).made_by("reduce_sum")
        _require(tuple(total.params["axes"]) == (weights.roles(self.roles).key,))
        summed = weights.operand(total.inputs[0])
        _require(band_of(summed.value, summed.roles(self.roles), 0) == self.band)
        powers = self._unmasked(weights.operand(top))
        _require(powers == self._unmasked(summed))
        scores = self._unmasked(powers.operand(powers.made_by("exp").inputs[0]))
        if (shifted := scores.value.made_by("sub")) and not shifted.inputs[1].known:
            self._for_each_query(scores, shifted.inputs[1])
            self.shift = shifted.inputs[1]
            scores = scores.operand(shifted.inputs[0])
        return scores

    def _scores(self, x: _Labelled) -> tuple[_Labelled, float, list[Any], float]:
        """The product of queries and keys, its scale, the terms added to it with theirs, and a bound on the
        constants added."""
        scale, biases, offset = 1.0, [], 0.0
        while equation := (x := self._unmasked(x)).value.made_by("add", "sub", "mul", "div"):
            swap = equation.name in ("add", "mul") and not _holds_product(equation.inputs[0])
            main, other = equation.inputs[:: -1 if swap else 1]
            number = sampling.scalar(other)
            if equation.name in ("mul", "div"):
                _require(number)
                scale *= float(number) ** (1 if equation.name == "mul" else -1)  # type: ignore[arg-type]
            elif number is None:
                _require(len(other.axes) == 2)
                if not other.known or table_of(other, x.roles(self.roles), self.band).any():
                    biases.append((x, other, scale if equation.name == "add" else -scale))
            else:
                _require(np.isfinite(number))
                offset += abs(scale * float(number))
            x = x.operand(main)
        return x, scale, biases, offset

    def _bias(self, heads: Sequence[int], x: _Labelled, term: Value, scale: float) -> Wire:
        lowering, roles = self.lowering, x.roles(self.roles)
        wire = lowering.broadcast(self.banded.wire(term, roles), self.banded.shape(x.value, roles))
        _require(wire.node.generated and not any(map(_changes_with_time, upstream([wire]))))
        order = [x.labels.index(label) for label in heads]
        rest = [axis for axis, label in enumerate(x.labels) if label is None]
        rows = lowering.grouped(wire, order + rest, [roles.key])
        row = lowering.fixed(FirstFrame(), [rows], Type(rows.type.shape, rows.type.dtype))
        return lowering.each_frame(_by_distance, [row], rows.type.shape[1:], scale)


def _changes_with_time(node: Node) -> bool:
    is_long_table = isinstance(node.op, Periodic) and node.op.table.array.shape[node.types[0].axis] > 1
    return is_long_table or isinstance(node.op, Position)


def _holds_product(x: Value) -> bool:
    seen, pending = set(), [x]
    while pending:
        x = pending.pop()
        if x not in seen and not x.known and len(x.axes) == 2 and x.equation:
            if x.equation.name == "dot_general":
                return True
            seen.add(x)
            pending += x.equation.inputs
    return False


def _by_distance(row: Any, shape: Any, scale: float) -> Any:
    return row[0, :, ::-1] * scale
