"""A stream's state, and where each node's share of it lies."""

import collections
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jpulse import _clock
from jpulse._convert.plan import Plan
from jpulse._lanes.structure import size_in_bytes

RUNNING = -1

# Packing costs a further pass over the bytes, which for more than these outweighs the cost of a leaf.
_MOST_PACKED_BYTES = 4096


class StreamState(NamedTuple):
    """One stream's state. Small arrays are packed together, since every leaf adds to the cost of a call.

    Attributes:
        clock: steps taken, as the low and high words of a 64-bit count.
        ending: once the input has ended, the steps taken in its last cycle and since, and its frames in that
            cycle. Before that, -1 for both.
        packed: short histories and carries, one flat array for each dtype.
        rings: long histories, and all other state.
    """

    clock: jax.Array
    ending: jax.Array
    packed: dict[str, jax.Array]
    rings: tuple[Any, ...]

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not all(isinstance(x, jax.Array | jax.ShapeDtypeStruct) for x in leaves) or not leaves:
            return f"StreamState{tuple(self)}"
        lanes = "".join(f"{n} x " for n in self.clock.shape[:-1])
        return f"StreamState({lanes}{len(leaves)} arrays, {size_in_bytes(self):,} bytes in all)"


class StateLayout:
    """Owners are nodes, and the wires that have a history."""

    def __init__(self, plan: Plan) -> None:
        self.small: dict[Hashable, list[jax.ShapeDtypeStruct]] = {}
        self.inits: dict[Hashable, Any] = {}
        for node, schedule in plan.schedules.items():
            if schedule.init:
                self.inits[node] = schedule.init
            elif schedule.state:
                self.small[node] = list(schedule.state)
        for wire, history in plan.histories.items():
            if history.op.is_ring(history.chunk):
                self.inits[wire] = lambda h=history: h.op.buffer(h.chunk)
            else:
                self.small[wire] = [wire.type.of(history.op.history)]
        for owner, types in list(self.small.items()):
            is_key = any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in types)
            if is_key or size_in_bytes(types) > _MOST_PACKED_BYTES:
                self.inits[owner] = lambda types=types: [jnp.zeros_like(x) for x in types]
                del self.small[owner]

    def init(self) -> StreamState:
        sizes: dict[str, int] = collections.Counter()
        for types in self.small.values():
            for x in types:
                sizes[x.dtype.name] += math.prod(x.shape)
        packed = {name: jnp.zeros(size, name) for name, size in sizes.items()}
        rings = tuple(init() for init in self.inits.values())
        return StreamState(_clock.start(), jnp.full(2, RUNNING, jnp.int32), packed, rings)

    def unpack(self, state: StreamState) -> dict[Hashable, Any]:
        """Each owner's state."""
        parts: dict[Hashable, Any] = dict(zip(self.inits, state.rings))
        used: dict[str, int] = collections.Counter()
        for owner, types in self.small.items():
            parts[owner] = []
            for x in types:
                start, name = used[x.dtype.name], x.dtype.name
                used[name] += math.prod(x.shape)
                parts[owner].append(lax.slice_in_dim(state.packed[name], start, used[name]).reshape(x.shape))
        return parts

    def pack(self, clock: jax.Array, ending: jax.Array, parts: dict[Hashable, Any]) -> StreamState:
        pieces = collections.defaultdict(list)
        for owner in self.small:
            for x in parts[owner]:
                pieces[x.dtype.name].append(x.reshape(-1))
        packed = {name: lax.concatenate(listed, 0).astype(name) for name, listed in pieces.items()}
        return StreamState(clock, ending, packed, tuple(parts[owner] for owner in self.inits))

    def bytes_of(self, owner: Hashable) -> int:
        """The size of one owner's state."""
        return size_in_bytes(
            jax.eval_shape(self.inits[owner]) if owner in self.inits else self.small.get(owner, ())
        )
