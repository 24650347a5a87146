"""The state that every stream carries from step to step."""

from typing import Any, NamedTuple

import jax

from jpulse._lanes.structure import size_in_bytes


class StreamState(NamedTuple):
    """One stream's state. Small arrays are packed together, since every leaf adds to the cost of a call.

    Attributes:
        clock: steps taken, as the low and high words of a 64-bit count.
        ending: whether the stream runs, has ended or has failed. `progress.py` has the encoding.
        packed: short histories and carries, one flat array for each dtype.
        rings: long histories, and all other state.
        owner: its one key names the stream. A key is part of the pytree's structure, so it costs nothing in a
            step, and survives `jit`, pickling and export.
    """

    clock: jax.Array
    ending: jax.Array
    packed: dict[str, jax.Array]
    rings: tuple[Any, ...]
    owner: dict[str, tuple[()]] | None = None

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not all(isinstance(x, jax.Array | jax.ShapeDtypeStruct) for x in leaves) or not leaves:
            return f"StreamState{tuple(self)}"
        lanes = "".join(f"{n} x " for n in self.clock.shape[:-1])
        return f"StreamState({lanes}{len(leaves)} arrays, {size_in_bytes(self):,} bytes in all)"


def is_state(x: Any) -> bool:
    return isinstance(x, StreamState)
