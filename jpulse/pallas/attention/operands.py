"""What ring attention's kernel and twin share: their operands, and which keys each query sees.

A lane's ring is `[kv_heads, 2, slots, dim]`: keys, then values. If their widths differ, it is
`[kv_heads, 1, slots, dim + value_dim]`. It holds history only: a step reads it, then puts the new frames over
the oldest. Keys are numbered by their offset from the first new one.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax


class Rows(NamedTuple):
    """The operands that each seat has. Keys count if their offset is in `[first, stop)`."""

    oldest: Any  # The slot that the new frames start at.
    first: Any
    stop: Any
    q: Any
    k: Any
    v: Any
    position_queries: Any = None


class Tables(NamedTuple):
    """The operands that all seats share."""

    bias: Any
    position_keys: Any

    @classmethod
    def of(cls, shared: tuple[Any, ...]) -> "Tables":
        """Tells apart, by rank, whichever of them were given."""
        by_rank = {len(table.shape): table for table in shared}
        return cls(by_rank.get(2), by_rank.get(3))


@dataclasses.dataclass(frozen=True)
class Window:
    """The geometry of one step. `RingAttention` describes the fields."""

    pulse: int
    left: int
    right: int
    block: int
    lag: int
    phase: int

    @property
    def slots(self) -> int:
        """Frames in the ring: the history, in whole pulses so that no write wraps."""
        history = max(-self.reach(0)[0], 1)
        return -(-history // self.pulse) * self.pulse

    @property
    def table_rows(self) -> int:
        """Rows of the bias and of the position keys."""
        return (self.left + self.right + 2) * self.block - 1

    def reach(self, query: Any) -> tuple[Any, Any]:
        """The offsets `[start, stop)` that the pulse's query number `query` sees."""
        blocks, frames = divmod(self.phase - self.lag, self.block)
        index = query + frames
        within = index % self.block if isinstance(index, int) else lax.rem(index, jnp.int32(self.block))
        own = index - within + blocks * self.block - self.phase
        return own - self.left * self.block, own + (self.right + 1) * self.block

    def offset(self, slot: Any, oldest: Any) -> Any:
        """The offset of the key in a slot of the ring."""
        return jnp.where(slot < oldest, slot - oldest, slot - oldest - self.slots)

    def table_row(self, query: Any, offset: Any) -> Any:
        """The row of the tables for a query and a key. It is in range if the query sees the key."""
        return query - offset + ((self.right + 1) * self.block - 1 - self.lag)

    def counts(self, offset: Any, first: Any, stop: Any) -> Any:
        """Whether a key is real and some query sees it. The others may hold anything."""
        first = jnp.maximum(first, self.reach(0)[0])
        return (offset >= first) & (offset < jnp.minimum(stop, self.reach(self.pulse - 1)[1]))
