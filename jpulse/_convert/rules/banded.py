"""Rebuilds a value with two time axes as an ordinary signal, with a band's width in place of one of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jpulse._convert.graph.guard import hazard
from jpulse._convert.graph.nodes import Type, Wire
from jpulse._convert.graph.operations import operation
from jpulse._convert.graph.ops import Band, BandProduct, Framewise, GuardKeys, Periodic
from jpulse._convert.graph.pieces import TIME
from jpulse._convert.graph.primitives import ELEMENTWISE, REDUCTIONS
from jpulse._convert.graph.windows import Frames
from jpulse._convert.jaxprs import Contents
from jpulse._convert.refusal import Refusal
from jpulse._convert.rules.builder import replaced, shape_of
from jpulse._convert.rules.control import underivable
from jpulse._convert.rules.lowering import Lowering
from jpulse._convert.rules.memo import memoized
from jpulse._convert.rules.operands import Operand, arranged
from jpulse._convert.rules.reach import Roles, table_of
from jpulse._convert.rules.values import Equation, Value

REPAIR = "mask it to a band and sum over one of them, or use jpulse.attention"


class Banded:
    """Rebuilds values with two time axes as signals over one band."""

    def __init__(self, lowering: Lowering, band: Band) -> None:
        self.lowering, self.band = lowering, band

    def shape(self, value: Value, roles: Roles) -> tuple[int, ...]:
        return replaced(replaced(value.shape, roles.query, TIME), roles.key, self.band.width)

    def wire(self, value: Value, roles: Roles) -> Wire:
        """The value within the band. Keys outside the signal hold anything."""
        found = memoized(value.facts, ("banded", roles, self.band), lambda: self._attempt(value, roles))
        if isinstance(found, Refusal):
            raise found.with_traceback(None)
        return found

    def _attempt(self, value: Value, roles: Roles) -> Wire | Refusal:
        lowering, outer = self.lowering, self.lowering.site
        lowering.site = value.equation.site if value.equation else outer
        try:
            wire = self._build(value, roles)
            return underivable(lowering, wire) if "underivable" in value.facts else wire
        except Refusal as refusal:
            return refusal.at(lowering.site)
        finally:
            lowering.site = outer

    def within_signal(self, value: Value, roles: Roles, neutral: np.ndarray) -> Wire:
        """The same, with `neutral` for keys outside the signal."""
        lowering = self.lowering
        exists = self._keys(self._each_key(value, roles), roles, value.sizes(roles.query), False)
        operands = [self.wire(value, roles), exists, lowering.constant(neutral)]
        return lowering.each_frame(_where, operands, self.shape(value, roles))

    def _each_key(self, value: Value, roles: Roles) -> Wire:
        """True for every key in the signal."""
        shape = replaced((1,) * len(value.shape), roles.key, TIME)
        return self.lowering.broadcast(
            self.lowering.constant(np.ones((), bool)), shape, value.sizes(roles.key)
        )

    def _guarded(self, wire: Wire, value: Value, roles: Roles) -> Wire:
        if not wire.node.fed or wire.type.shape[roles.key] != self.band.width:
            return wire
        inputs = [wire, self.lowering.stream(self._each_key(value, roles))]
        return self.lowering.signal(
            GuardKeys(self.band, roles.key), inputs, wire.type, value.sizes(roles.query)
        )

    def _build(self, value: Value, roles: Roles) -> Wire:
        lowering, equation, shape = self.lowering, value.equation, self.shape(value, roles)
        sizes, kind = value.sizes(roles.query), Type(tuple(map(abs, shape)), value.dtype, roles.query)
        if value.known:
            try:
                table = np.moveaxis(table_of(value, roles, self.band), (-2, -1), roles)
                return lowering.signal(Periodic(Contents(table)), [], kind, sizes)
            except Refusal:
                if equation is None:
                    raise
        if equation is None or len(value.axes) > 2:
            raise Refusal("a value with two time axes passes through a loop", REPAIR)
        name, x = equation.name, equation.inputs[0] if equation.inputs else None
        if name == "dot_general" and all(len(x.axes) == 1 for x in equation.inputs):
            return self._scores(equation, roles)
        if name == "broadcast_in_dim" and x and len(x.axes) < 2:
            spread = [1] * len(shape)
            for size, axis in zip(shape_of(lowering.wire(x)), equation.params["broadcast_dimensions"]):
                spread[axis] = size
            return lowering.broadcast(
                self._side(lowering.reshape(lowering.wire(x), spread), roles, sizes), shape, sizes
            )
        if not _keeps_time_axes(equation):
            why = "it moves entries along one of two time axes"
            raise Refusal(why, "use the `bias` and position terms of jpulse.attention")
        operands = [
            self.wire(x, roles.of_operand(equation, x))
            if len(x.axes) == 2
            else self._side(lowering.wire(x), roles, sizes)
            for x in equation.inputs
        ]
        if name == "reshape":
            return lowering.reshape(operands[0], shape)
        if name == "broadcast_in_dim":
            dimensions = tuple(map(int, equation.params["broadcast_dimensions"]))
            return lowering.each_frame(lax.broadcast_in_dim, operands, shape, dimensions)
        applied = operation(equation.eqns)
        if name in ELEMENTWISE and hazard(applied):
            risky = 1 if name == "div" else 0
            operands[risky:] = [self._guarded(wire, value, roles) for wire in operands[risky:]]
        return lowering.signal(Framewise(applied), operands, kind, sizes)

    def _side(self, wire: Wire, roles: Roles, sizes: Sequence[int]) -> Wire:
        """An operand that has at most one of the two axes."""
        is_key = wire.node.is_signal and wire.axis == roles.key
        # Ones, since a norm taken over the keys may be divided by.
        return self._keys(wire, roles, sizes, 1) if is_key else wire

    def _keys(self, wire: Wire, roles: Roles, sizes: Sequence[int], outside: Any) -> Wire:
        lowering, band = self.lowering, self.band
        others = [axis for axis in range(len(wire.type.shape)) if axis not in roles]
        flat = lowering.stream(lowering.grouped(wire, [*others, roles.query]))
        rows = np.tile(band.offset + np.arange(band.width), (band.queries, 1))
        kind = Type((1, band.width, flat.type.shape[1]), wire.type.dtype, 0)
        frames = lowering.signal(Frames(Contents(rows), band.keys, 1, outside), [flat], kind, sizes)
        shaped = lowering.reshape(frames, [TIME, band.width, *(wire.type.shape[axis] for axis in others)])
        return lowering.transpose(shaped, np.argsort([*roles, *others]).tolist())

    def _scores(self, equation: Equation, roles: Roles) -> Wire:
        (out,), left = equation.outputs, Operand(equation, 0)
        queries = left if roles.query in left.places(left.free) else left.other()
        keys, lowering = queries.other(), self.lowering
        wires = [
            side.grouped(lowering, side.batch, side.features, side.contracted) for side in (queries, keys)
        ]
        batch, m, n = wires[0].type.shape[1], *(wire.type.shape[2] for wire in wires)
        kind = Type((1, batch, m, n, self.band.width), queries.dtype, 0)
        op = BandProduct(self.band, "rows", queries.precision)
        scores = lowering.cast(lowering.signal(op, wires, kind, out.sizes(roles.query)), out.dtype)
        order = [
            roles.query,
            *range(len(left.batch)),
            *queries.places(queries.features),
            *keys.places(keys.features),
            roles.key,
        ]
        return arranged(lowering, scores, order, self.shape(out, roles))

    def weighted_sum(self, product: Operand, roles: Roles) -> Wire:
        """A product of a value with two time axes and a signal."""
        lowering, values, (out,) = self.lowering, product.other(), product.equation.outputs
        weights = lowering.cast(
            self.within_signal(product.value, roles, np.zeros((), product.value.dtype)), product.dtype
        )
        wires = [
            lowering.grouped(weights, product.batch, product.features, product.contracted),
            values.grouped(lowering, values.batch, values.features),
        ]
        kind = Type((*wires[0].type.shape[:3], wires[1].type.shape[2]), product.dtype, 0)
        result = lowering.signal(
            BandProduct(self.band, "contracted", product.precision), wires, kind, out.sizes(out.axis)
        )
        order = [
            out.axis,
            *range(len(product.batch)),
            *product.places(product.features),
            *values.places(values.features),
        ]
        return arranged(
            lowering, lowering.cast(result, out.dtype), order, replaced(out.shape, out.axis, TIME)
        )


def _keeps_time_axes(equation: Equation) -> bool:
    name, inputs, (out, *more) = equation.name, equation.inputs, equation.outputs
    if more or name == "iota":
        return False
    if name == "reshape":
        between = lambda x: [
            math.prod(part) for part in np.split(np.array(x.shape), np.add.outer(x.axes, (0, 1)).ravel())
        ]
        return (
            len(inputs[0].axes) == 2
            and between(inputs[0]) == between(out)
            and equation.params["dimensions"] is None
        )
    if name == "gather":
        return not inputs[0].axes and len(inputs[1].axes) == 2
    if name in ("concatenate", "stack"):
        return all(len(x.axes) == 2 for x in inputs) and equation.params.get("dimension") not in out.axes
    return name in ELEMENTWISE or name in REDUCTIONS or name in ("transpose", "squeeze", "broadcast_in_dim")


def _where(x: Any, keep: Any, other: Any, shape: Any) -> Any:
    spread = lambda y: lax.broadcast_in_dim(y, shape, range(y.ndim))
    return lax.select(spread(keep), x, spread(other))
