"""Runs one stream's traced step on rings that stay in the pool.

A state leaf that only kernels touch needs no gathering: the kernel is given the whole pool and the lane.
`stays_in_place` finds such leaves, and `evaluate` runs the step with a `Resident` for each.
"""

import collections
import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jpulse._jax_internals import CALLS, bind, scan_counts
from jpulse.pallas.primitive import Call, nested_lanes

SEAT_AXIS = "jpulse_seat"
_USES: weakref.WeakKeyDictionary[Jaxpr, Any] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Resident:
    """Stands for entry `lane` of `pool`, counted over its first `lane_axes` axes. -1 is an empty seat."""

    pool: jax.Array
    lane: jax.Array
    lane_axes: int = 1


def stays_in_place(jaxpr: Jaxpr, leaf: int) -> bool:
    """Whether input `leaf` becomes output `leaf`, and no other, with only kernels touching it on the way."""
    return _exits(jaxpr, leaf) == [leaf]


def evaluate(jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """Runs `jaxpr` under a vmap named `SEAT_AXIS`. Operands that stay in place may be `Resident`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *operands]))
    read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
    for eqn in jaxpr.eqns:
        with eqn.ctx.manager:
            values.update(zip(eqn.outvars, _apply(eqn, [read(atom) for atom in eqn.invars])))
    return [read(atom) for atom in jaxpr.outvars]


def _uses(jaxpr: Jaxpr) -> dict[Any, list[tuple[JaxprEqn | None, int]]]:
    """For each variable, the equations that take it and where. The jaxpr's own outputs are equation None."""
    if jaxpr not in _USES:
        uses = _USES[jaxpr] = collections.defaultdict(list)
        for eqn in (*jaxpr.eqns, None):
            for position, atom in enumerate(jaxpr.outvars if eqn is None else eqn.invars):
                if not isinstance(atom, Literal):
                    uses[atom].append((eqn, position))
    return _USES[jaxpr]


def _exits(jaxpr: Jaxpr, operand: int) -> list[int] | None:
    """The outputs that an input turns into, or None if it cannot be a `Resident`."""
    uses, exits, pending = _uses(jaxpr), [], [jaxpr.invars[operand]]
    while pending:
        for eqn, position in uses[pending.pop()]:
            if eqn is None:
                exits.append(position)
                continue
            onward = _passes_through(eqn, position)
            # A write that is thrown away needs a copy, and the seats' rings are less to copy than the pool.
            if onward is None or not all(uses[eqn.outvars[i]] for i in onward):
                return None
            pending += [eqn.outvars[i] for i in onward]
    return exits


def _passes_through(eqn: JaxprEqn, position: int) -> list[int] | None:
    """`_exits` for one equation."""
    if isinstance(call := eqn.params.get("call"), Call):
        return [0] if position == 0 and call.kernel.writes else None
    if eqn.primitive.name in CALLS:
        return _exits(eqn.params[CALLS[eqn.primitive.name]], position)
    if eqn.primitive.name == "scan":
        consts, carries = scan_counts(eqn)
        exits = _exits(eqn.params["jaxpr"], position)
        if position >= consts and exits is not None and len(exits) == 1:
            carried = position < consts + carries
            return exits if (exits[0] == position - consts if carried else exits[0] >= carries) else None
    return None


def _apply(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    if not any(isinstance(x, Resident) for x in operands):
        return bind(eqn.primitive, eqn.params, operands)
    if eqn.primitive.name in CALLS:
        return evaluate(eqn.params[CALLS[eqn.primitive.name]], operands)
    if eqn.primitive.name == "scan":
        return _scan(eqn, operands)
    return _kernel(eqn.params["call"], *operands)


def _kernel(call: Call, ring: Resident, lanes: Any, *rest: Any) -> list[Any]:
    own_lanes = math.prod(ring.pool.shape[ring.lane_axes :][: call.lane_axes])  # From vmaps inside the step.
    lanes = nested_lanes(ring.lane, lanes, own_lanes) if call.lane_axes or np.ndim(lanes) else ring.lane
    lane_axes = ring.lane_axes + call.lane_axes
    seated = dataclasses.replace(call, lane_axes=lane_axes, in_order=False, seat_axis=SEAT_AXIS)
    pool, out = seated.bind(ring.pool, lanes, *rest)
    return call.listed(dataclasses.replace(ring, pool=pool), out)


def _scan(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """Carries each pool through the loop. A stack of layers' rings is indexed and never sliced."""
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    consts, carries = scan_counts(eqn)
    residents = {i: x for i, x in enumerate(operands) if isinstance(x, Resident)}
    exits = {i: j for i in residents for j in _exits(body, i) or ()}
    plain = [None if i in residents else x for i, x in enumerate(operands)]

    def iteration(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (pools, carried), (layer, xs) = carry, inputs
        values = [*plain[:consts], *carried, *xs]
        for i, ring in residents.items():
            values[i] = dataclasses.replace(ring, pool=pools[i])
            if i >= consts + carries:
                values[i] = Resident(pools[i], nested_lanes(ring.lane, layer, length), ring.lane_axes + 1)
        results = evaluate(body, values)
        pools = {i: results[j].pool for i, j in exits.items()}
        results = [None if isinstance(x, Resident) else x for x in results]
        return (pools, results[:carries]), results[carries:]

    (pools, carried), ys = lax.scan(
        iteration,
        ({i: ring.pool for i, ring in residents.items()}, plain[consts : consts + carries]),
        (np.arange(length, dtype=np.int32), plain[consts + carries :]),
        reverse=eqn.params["reverse"],
        unroll=eqn.params["unroll"],
    )
    results = [*carried, *ys]
    for i, j in exits.items():
        results[j] = dataclasses.replace(residents[i], pool=pools[i])
    return results
