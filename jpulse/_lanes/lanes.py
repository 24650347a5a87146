"""Many streams' states in one pytree, stepped a few seats at a time."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jpulse._lanes import ids as lane_ids
from jpulse._lanes.arguments import Layout, split
from jpulse._lanes.seating import select_rows, step_seats
from jpulse._lanes.shards import Shards
from jpulse._lanes.structure import require_fit, size_in_bytes
from jpulse.pallas.primitive import read_lanes, write_lanes


class Lanes:
    """`n` independent streams of one step. A lane is one stream's state; a seat is a row of a turn's batch.

    The state is that of one stream with an axis of lanes in front of each leaf. Every method is pure and
    jitted inside, and none donates: `step`, `reset` and `put` cost only the lanes that they touch once they
    are wrapped in `jax.jit(..., donate_argnums=0)`.

    Args:
        init: `init()` gives one stream's first state.
        step: `state, out = step(state, *args)` advances one stream.
        n: how many lanes.
        in_axes: the seat axis of each argument after the state, as in `jax.vmap`. None marks an argument that
            all seats share. Leaves other than arrays and floats are static.
        done: `done(state)` says whether one stream has ended and drained.
        failed: `failed(state)` says whether one stream has stopped early.
        pulse: the frames in a chunk. If given, a concrete `length` outside 0 to `pulse` is refused.
        mesh: spreads the lanes, and each turn's seats, over its devices in equal consecutive blocks.

    >>> lanes = Lanes(lambda: jnp.zeros(()), lambda total, x: (total + x, total + x), 4)
    >>> state, totals = lanes.step(lanes.init(), jnp.array([5.0, 6.0, 7.0]), seats=[2, -1, 0])
    >>> print(state, totals)
    [7. 0. 5. 0.] [5. 0. 7.]
    """

    def __init__(
        self,
        init: Callable[[], Any],
        step: Callable[..., tuple[Any, Any]],
        n: int,
        *,
        in_axes: Any = 0,
        done: Callable[[Any], Any] | None = None,
        failed: Callable[[Any], Any] | None = None,
        pulse: int | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.n, self.mesh = operator.index(n), mesh
        self._shards, self._pulse = Shards(mesh), pulse
        if not callable(init):
            raise TypeError("init must be a function of no arguments, such as `lambda: op.init(x)`.")
        if self.n < 1:
            raise ValueError(f"The number of lanes must be at least 1, not {n}.")
        if self.n % self._shards.count:
            raise ValueError(f"{n} lanes do not divide among {self._shards.count} devices.")
        self._init_one, self._step_one = init, step
        self._in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._one = jax.eval_shape(lambda: init())
        self._init = jax.jit(lambda: self._fresh(self.n), out_shardings=self.sharding)
        self._step = jax.jit(self._trace_step, static_argnums=0)
        self._reset = jax.jit(self._trace_reset)
        self._take = jax.jit(self._trace_take)
        self._put = jax.jit(self._trace_put)
        self._done = jax.jit(jax.vmap(done)) if done else None
        self._failed = jax.jit(jax.vmap(failed)) if failed else None

    def __repr__(self) -> str:
        devices = "" if self.mesh is None else f", on {self.mesh.size} devices"
        return f"Lanes({self.n} lanes of {size_in_bytes(self._one):,} bytes{devices})"

    @property
    def sharding(self) -> jax.sharding.NamedSharding | None:
        """How the state, the seats and per-seat arrays lie on the mesh. None without one."""
        return self._shards.sharding()

    def init(self) -> Any:
        """The state of `n` streams that have not begun."""
        return self._init()

    def step(self, state: Any, *args: Any, seats: Any = None, **per_seat: Any) -> tuple[Any, Any]:
        """Advances the seated lanes by one step, and leaves the others bit-identical.

        Args:
            state: all lanes.
            *args: the step's arguments, with a row for each seat unless `in_axes` shares them.
            seats: `seats[i]` is row `i`'s lane, or -1 for an empty seat, whose output is zero and not valid.
                None seats every lane in order. Duplicate or out-of-range lanes raise `ValueError` when
                concrete. When traced they count as empty, and the first of the duplicates is served.
            **per_seat: the step's keywords, such as `length`: a value for each seat, or one for all.

        Returns:
            The new state, and the step's output with a row for each seat.
        """
        count = self._count(state)
        if isinstance(self._in_axes, tuple) and len(args) != len(self._in_axes):
            raise TypeError(f"step takes {len(self._in_axes)} arguments after the state, not {len(args)}.")
        if seats is not None:
            if np.ndim(seats := lane_ids.as_array(seats)) == 0:
                raise ValueError("seats must be a vector with one lane for each row, not a scalar.")
            seats = lane_ids.checked(seats, count, "seats")
            self._shards.require_local(seats, count)
        keywords = {name: x for name, x in per_seat.items() if x is not None}
        keywords |= {
            name: lane_ids.as_array(x) for name, x in keywords.items() if type(x) in (int, list, tuple)
        }
        self._check_keywords(args, keywords)
        keyword_axes = jax.tree.map(lambda x: 0 if np.ndim(x) else None, keywords)
        layout, rows, shared = split((args, keywords), (self._in_axes, keyword_axes))
        expected = count if seats is None else len(seats)
        for i, row in enumerate(rows):
            if np.shape(row)[:1] != (expected,):
                hint = (
                    "Pass seats= to step fewer lanes"
                    if seats is None
                    else "Mark a shared argument in in_axes"
                )
                raise ValueError(
                    f"Argument {layout.row_names()[i]} has shape {np.shape(row)}, but needs a row for "
                    f"each of {expected} seats. {hint}."
                )
        return self._step(layout, state, seats, rows, shared)

    def done(self, state: Any) -> jax.Array:
        """A bool for each lane: whether its stream has ended and drained."""
        if self._done is None:
            raise TypeError("These lanes cannot tell when a stream has ended. Give Lanes a `done` function.")
        self._count(state)
        return self._done(state)

    def failed(self, state: Any) -> jax.Array:
        """A bool for each lane: whether its stream has stopped rather than give a wrong frame."""
        count = self._count(state)
        return self._failed(state) if self._failed else jnp.zeros(count, bool)

    def reset(self, state: Any, ids: Any) -> Any:
        """Starts lanes afresh. `ids` is a lane, a vector of lanes (-1 is ignored), or a bool per lane."""
        count, ids = self._count(state), lane_ids.as_array(ids)
        if ids.dtype != bool or ids.shape != (count,):
            ids = lane_ids.checked(ids.reshape(ids.shape or 1), count, "reset", repeats=True)
        return self._reset(state, ids)

    def take(self, state: Any, lane: Any) -> Any:
        """One lane's state, as the one-stream step takes it. A vector of lanes gives their states stacked."""
        return self._take(state, lane_ids.checked(lane, self._count(state), "take", repeats=True))

    def put(self, state: Any, lane: Any, one: Any) -> Any:
        """Replaces a lane's state with `one`, from `take` here or on other lanes of the same step."""
        lane = lane_ids.checked(lane, self._count(state), "put")
        require_fit(one, self._one, "put: this is not the state of a lane of this stream.", *lane.shape)
        return self._put(state, lane, jax.tree.map(self._beside, one, state))

    def _check_keywords(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """The step sees each seat's value traced, so only here can a concrete one be checked."""
        if self._pulse is not None:
            require_within(
                "length", keywords.get("length"), self._pulse, f"the pulse of {self._pulse} frames"
            )

    def _count(self, state: Any) -> int:
        """Checks `state` and counts its lanes: fewer than `n` inside the caller's own `shard_map`."""
        leaves = jax.tree.leaves(state)
        count = next(iter(np.shape(leaves[0])), self.n) if leaves else self.n
        require_fit(state, self._one, "This is not a state of these lanes, as `init()` gives it.", count)
        return count

    def _beside(self, value: Any, pool: Any) -> Any:
        """Brings a leaf that was taken on other devices to those of `pool`."""
        concrete = all(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in (value, pool))
        if not concrete or value.sharding.device_set == pool.sharding.device_set:
            return value
        if isinstance(pool.sharding, jax.NamedSharding):
            return jax.device_put(value, jax.NamedSharding(pool.sharding.mesh, jax.P()))
        return jax.device_put(value, pool.sharding)

    def _fresh(self, count: int) -> Any:
        stack = lambda x, like: jnp.broadcast_to(jnp.asarray(x, like.dtype), (count, *like.shape))
        return jax.tree.map(stack, self._init_one(), self._one)

    def _trace_step(self, layout: Layout, state: Any, seats: Any, rows: Any, shared: Any) -> tuple[Any, Any]:
        count = self._count(state) // self._shards.count

        def block(number: Any, mine: Any, shared: Any) -> tuple[Any, Any]:
            def step(state: Any, row: Any) -> tuple[Any, Any]:
                args, keywords = layout.join(row, shared)
                state, out = self._step_one(state, *args, **keywords)
                require_fit(state, self._one, "The step must return a state like the one that it was given.")
                return state, out

            state, seats, rows = mine
            if seats is None:
                return jax.vmap(step, axis_size=count)(state, rows)
            lanes = lane_ids.without_repeats(lane_ids.local(seats, number * count, count))
            return step_seats(step, state, lanes, rows)

        return self._shards.run(block, (state, seats, rows), shared)

    def _trace_reset(self, state: Any, ids: jax.Array) -> Any:
        if ids.dtype != bool:
            return self._trace_put(state, ids, self._fresh(len(ids)))

        def block(_: Any, mine: Any, __: Any) -> Any:
            state, chosen = mine
            return jax.tree.map(lambda *ab: select_rows(chosen, *ab), self._fresh(len(chosen)), state)

        return self._shards.run(block, (state, ids), ())

    def _trace_take(self, state: Any, ids: jax.Array) -> Any:
        total = self._count(state)
        count = total // self._shards.count

        def block(_: Any, state: Any, ids: jax.Array) -> Any:
            lanes = lane_ids.local(ids.reshape(-1), 0, total)

            def take(pool: jax.Array, fresh: jax.Array) -> jax.Array:
                rows = self._shards.from_block(read_lanes(pool, lanes % count), lanes // count)
                return select_rows(lanes >= 0, rows, fresh).reshape(*ids.shape, *pool.shape[1:])

            return jax.tree.map(take, state, self._fresh(ids.size))

        return self._shards.run(block, state, ids, joined=False)

    def _trace_put(self, state: Any, ids: jax.Array, values: Any) -> Any:
        count = self._count(state) // self._shards.count

        def block(number: Any, state: Any, whole: Any) -> Any:
            ids, values = whole
            lanes = lane_ids.without_repeats(lane_ids.local(ids.reshape(-1), number * count, count))
            put = lambda pool, rows: write_lanes(pool, lanes, rows.reshape(ids.size, *pool.shape[1:]))
            return jax.tree.map(put, state, values)

        return self._shards.run(block, state, (ids, values))


def require_within(name: str, counts: Any, most: int, limit: str) -> None:
    """Raises if any of some concrete counts is negative or above `most`, which `limit` spells out."""
    counts = None if counts is None else lane_ids.as_array(counts)
    if isinstance(counts, np.ndarray) and (wrong := counts[(counts < 0) | (counts > most)]).size:
        raise ValueError(f"{name} must be from 0 to {limit}, not {wrong[0]}.")
