"""Spreads lanes over the devices of a mesh, in equal consecutive blocks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


@dataclasses.dataclass(frozen=True)
class Shards:
    """The blocks of a mesh. With no mesh there is one block, wherever JAX puts it."""

    mesh: Mesh | None

    @property
    def count(self) -> int:
        """How many blocks."""
        return 1 if self.mesh is None else self.mesh.size

    def sharding(self, split: bool = True) -> NamedSharding | None:
        """A block of axis 0 on each device, or else a whole copy on each."""
        return (
            None if self.mesh is None else NamedSharding(self.mesh, P(self.mesh.axis_names) if split else P())
        )

    def run(self, function: Callable[..., Any], split: Any, whole: Any, *, joined: bool = True) -> Any:
        """Calls `function(block number, its block of split, whole)` on each device.

        The results are joined along axis 0, or else are the same on all devices.
        """
        if self.mesh is None:
            return function(0, split, whole)
        names = self.mesh.axis_names
        if AxisType.Explicit in self.mesh.axis_types:
            split, whole = jax.reshard(split, self.sharding()), jax.reshard(whole, self.sharding(split=False))
        results = jax.shard_map(
            lambda split, whole: function(lax.axis_index(names), split, whole),
            mesh=self.mesh,
            in_specs=(P(names), P()),
            out_specs=P(names) if joined else P(),
            check_vma=False,  # A step written for one stream knows nothing of mesh axes.
        )(split, whole)
        # In jax 0.11.2, an empty array that comes out of `shard_map` crashes XLA's partitioner.
        return jax.tree.map(lambda y: y if y.size else jnp.zeros_like(y), results)

    def from_block(self, rows: Any, block: jax.Array) -> jax.Array:
        """Inside `run`: row `i` as device `block[i]` has it."""
        if self.mesh is None:
            return rows
        if jax.dtypes.issubdtype(rows.dtype, jax.dtypes.prng_key):  # all_gather cannot lower typed keys.
            return jax.random.wrap_key_data(
                self.from_block(jax.random.key_data(rows), block), dtype=rows.dtype
            )
        return lax.all_gather(rows, self.mesh.axis_names)[block, np.arange(len(rows))]

    def require_local(self, seats: Any, lanes: int) -> None:
        """Raises unless each block of seats holds lanes of the same block."""
        if len(seats) % self.count:
            raise ValueError(
                f"{len(seats)} seats do not divide among {self.count} devices. Pad them with -1."
            )
        if self.count == 1 or not isinstance(seats, np.ndarray):
            return
        lanes_each, seats_each = lanes // self.count, len(seats) // self.count
        strays = np.flatnonzero((seats >= 0) & (seats // lanes_each != np.arange(len(seats)) // seats_each))
        if strays.size:
            seat, block = strays[0], seats[strays[0]] // lanes_each
            raise ValueError(
                f"Seat {seat} is on device {seat // seats_each} of the mesh, but its lane {seats[seat]} is "
                f"on device {block}, which has seats {block * seats_each} to {(block + 1) * seats_each - 1}."
            )
