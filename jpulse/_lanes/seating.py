"""One turn: a vmap over seats that reads and writes only those seats' lanes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse._lanes.in_place import SEAT_AXIS, Resident, evaluate, stays_in_place
from jpulse.pallas.primitive import read_lanes, write_lanes


def step_seats(step: Callable[..., Any], state: Any, lanes: jax.Array, rows: Any) -> tuple[Any, Any]:
    """Runs `state, out = step(state, row)` for each row, on its lane of `state`.

    `lanes` are distinct and in range, or -1 for an empty seat, which changes nothing and gives zeros.
    """
    pools, row_leaves = jax.tree.leaves(state), jax.tree.leaves(rows)
    one = jax.tree.map(lambda x: lax.full_like(x, 0, shape=x.shape[1:]), (state, rows))
    jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(*one)
    unchanged = {i for i in range(len(pools)) if jaxpr.outvars[i] is jaxpr.invars[i]}
    resident = {i for i in range(len(pools)) if i not in unchanged and stays_in_place(jaxpr, i)}

    gathered = {i: read_lanes(pool, lanes) for i, pool in enumerate(pools) if i not in resident}
    for i in gathered.keys() - unchanged:
        # Without this XLA may fuse the read into work that follows the write, and copy the pool to allow it.
        pools[i], gathered[i] = lax.optimization_barrier((pools[i], gathered[i]))

    gathered, row_leaves = _harmless_when_empty(lanes, (gathered, row_leaves), list(jaxpr.consts))

    def seat(lane: jax.Array, own: dict[int, Any], row: list[Any]) -> tuple[Any, Any]:
        leaves = [own[i] if i in own else Resident(pool, lane) for i, pool in enumerate(pools)]
        results = dict(enumerate(evaluate(jaxpr, leaves + row)))
        return {i: results.pop(i).pool for i in resident}, results

    written, results = jax.vmap(seat, out_axes=(None, 0), axis_name=SEAT_AXIS)(lanes, gathered, row_leaves)
    written |= {i: write_lanes(pools[i], lanes, results[i]) for i in gathered.keys() - unchanged}
    leaves = [written.get(i, pool) for i, pool in enumerate(pools)]
    outs = [results[i] for i in range(len(pools), len(jaxpr.outvars))]
    outs = [select_rows(lanes >= 0, y, jnp.zeros_like(y)) for y in outs]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves + outs)


@jax.custom_jvp
def _harmless_when_empty(lanes: jax.Array, per_seat: Any, shared: Any) -> Any:
    """`per_seat` itself, at no cost. Under differentiation an empty seat takes the values of an occupied one.

    A NaN in its row would otherwise reach the gradients of `shared`, as zero times NaN.
    """
    return per_seat


@functools.partial(_harmless_when_empty.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    lanes, per_seat, _ = primals
    source = jnp.where(lanes < 0, jnp.argmax(lanes), jnp.arange(len(lanes))) if len(lanes) else lanes
    borrow = lambda x: x if isinstance(x, jax.custom_derivatives.SymbolicZero) else x[source]
    return jax.tree.map(borrow, (per_seat, tangents[1]))


def select_rows(chosen: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """`a[i] if chosen[i] else b[i]`."""
    return lax.select(lax.broadcast_in_dim(chosen, a.shape, (0,)), a, b)
