"""Windowed attention over keys and values that are never moved."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jpulse import _clock
from jpulse._ops import checks
from jpulse._types import array_type
from jpulse.pallas.attention import RING_ATTENTION
from jpulse.pallas.attention.operands import Window
from jpulse.pallas.primitive import Implementation, check_implementation

_LONGEST_WINDOW = 2**29  # Keeps sums of positions inside an int32.


class RingAttentionState(NamedTuple):
    """What `RingAttention` carries between steps.

    Attributes:
        buffer: the ring, `[kv_heads, 2, slots, dim]`. Leading axes of `k` join its heads.
        clock: steps taken, as the low and high words of a 64-bit count.
    """

    buffer: jax.Array
    clock: jax.Array


@dataclasses.dataclass(frozen=True)
class RingAttention:
    """`jpulse.attention`, one pulse at a time.

    `q` is `[..., pulse, heads, dim]`, `k` is `[..., pulse, kv_heads, dim]`, `v` is
    `[..., pulse, kv_heads, value_dim]`, and the pulse is a multiple of `block`. Sums are float32 or wider,
    and float32 products follow `jax.default_matmul_precision`. A query that sees nothing gives zeros.

    Attributes:
        left: blocks seen before a query's own.
        right: blocks seen after it.
        block: frames in a block.
        scale: `dim ** -0.5` by default.
        lag: frames by which the caller has delayed `q`, so that every key it sees has arrived.
        phase: how far into a block each pulse of keys begins.
        implementation: None for the faster one, or "xla", "pallas" or "interpret".

    >>> op, zero = RingAttention(left=1), jnp.zeros((1, 1, 1))
    >>> state = op.init(zero, zero)
    >>> for value in (1.0, 2.0, 4.0):
    ...     state, y = op.step(state, zero, zero, zero + value)
    ...     print(y.item())
    1.0
    1.5
    3.0
    """

    left: int
    right: int = 0
    block: int = 1
    scale: float | None = None
    lag: int = 0
    phase: int = 0
    implementation: Implementation = None

    def __post_init__(self) -> None:
        checks.integer_fields(self, left=None, right=None, block=1, lag=None, phase=None)
        check_implementation(self.implementation)
        if self.scale is not None:
            object.__setattr__(self, "scale", float(self.scale))
        if self.left + self.right < 0:
            raise ValueError(f"RingAttention: left={self.left} and right={self.right} leave no key to see.")
        if (abs(self.left) + abs(self.right) + 2) * self.block + abs(self.lag) > _LONGEST_WINDOW:
            raise ValueError(f"RingAttention: a window has at most {_LONGEST_WINDOW} frames.")

    def init(self, k: Any, v: Any) -> RingAttentionState:
        """The first state, for keys and values with the shapes and dtypes of `k` and `v`."""
        return RingAttentionState(self.buffer(k, v), _clock.start())

    def step(
        self,
        state: RingAttentionState,
        q: ArrayLike,
        k: ArrayLike,
        v: ArrayLike,
        *,
        stop: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        position_queries: ArrayLike | None = None,
        position_keys: ArrayLike | None = None,
    ) -> tuple[RingAttentionState, jax.Array]:
        """Returns the next state and `[..., pulse, heads, value_dim]`.

        `stop` is where the signal ends, counted from this pulse's first key: later keys are not seen.
        The other options are those of `jpulse.attention`.
        """
        window = self.window(checks.shape_of(k), checks.shape_of(v))
        first = -window.pulse * _clock.at_most(state.clock, window.slots // window.pulse)
        stop = window.pulse if stop is None else stop
        tables = {"bias": bias, "position_queries": position_queries, "position_keys": position_keys}
        buffer, y = self.advance(state.buffer, state.clock, q, k, v, first, stop, **tables)
        return RingAttentionState(buffer, _clock.tick(state.clock)), y

    def buffer(self, k: Any, v: Any) -> jax.Array:
        """The empty ring, for a caller that keeps one clock for many ops."""
        needed = self._buffer_type(checks.shape_of(k), checks.shape_of(v))
        return jnp.zeros(needed.shape, needed.dtype)

    def advance(
        self,
        buffer: jax.Array,
        clock: jax.Array,
        q: ArrayLike,
        k: ArrayLike,
        v: ArrayLike,
        first: ArrayLike,
        stop: ArrayLike,
        *,
        bias: ArrayLike | None = None,
        position_queries: ArrayLike | None = None,
        position_keys: ArrayLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """`step` on a bare buffer. `clock` counts the steps before this one.

        Only keys whose offset from this pulse's first is in `[first, stop)` are seen. The rest may be NaN.
        """
        q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
        checks.fits(self, buffer, self._buffer_type(k, v), k)
        rows, shared = self._operands(clock, first, stop, q, k, v, bias, position_queries, position_keys)
        *batch, pulse, heads, _ = q.shape
        if not q.size or not v.size:
            return buffer, jnp.zeros((*batch, pulse, heads, v.shape[-1]), jnp.result_type(q, k, v))
        buffer, y = RING_ATTENTION(buffer, rows, shared, **self._settings(k, v))
        return buffer, jnp.moveaxis(y.reshape(pulse, *batch, heads, v.shape[-1]), 0, -3)

    def explain(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        bias: Any = None,
        position_queries: Any = None,
        position_keys: Any = None,
    ) -> str:
        """What runs on the default device: "pallas", or "xla" and why."""
        given = (q, k, v, bias, position_queries, position_keys)
        q, k, v, *tables = (None if x is None else checks.shape_of(x) for x in given)
        rows, shared = jax.eval_shape(lambda *xs: self._operands(_clock.start(), 0, 0, *xs), q, k, v, *tables)
        return RING_ATTENTION.explain(self._buffer_type(k, v), rows, shared, **self._settings(k, v))

    def _settings(self, k: Any, v: Any) -> dict[str, Any]:
        return {
            "implementation": self.implementation,
            "window": self.window(k, v),
            "scale": k.shape[-1] ** -0.5 if self.scale is None else self.scale,
            "precision": jax.config.jax_default_matmul_precision,
        }

    def _operands(
        self, clock: jax.Array, first: ArrayLike, stop: ArrayLike, q: Any, k: Any, v: Any, *tables: Any
    ) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
        """The kernel's rows and tables. Leading axes join the heads."""
        bias, position_queries, position_keys = (None if x is None else jnp.asarray(x) for x in tables)
        window = self.window(k, v)
        self._check_queries(q, k, window.table_rows, bias, position_queries, position_keys)
        limits = [jnp.asarray(x) for x in (first, stop)]
        if any(x.ndim or not jnp.issubdtype(x.dtype, jnp.integer) for x in limits):
            given = " and ".join(map(array_type, limits))
            raise TypeError(f"RingAttention: first and stop must be integer scalars, not {given}.")
        copies = math.prod(q.shape[:-3])
        merged = lambda x: jnp.moveaxis(x, -3, 0).reshape(window.pulse, copies * x.shape[-2], x.shape[-1])
        rows = (
            _clock.modulo(clock, window.slots, times=window.pulse),
            *(x.astype(jnp.int32) for x in limits),
            *(merged(x) for x in (q, k, v, position_queries) if x is not None),
        )
        repeats = ((bias, (copies, 1)), (position_keys, (1, copies, 1)))
        return rows, tuple(jnp.tile(table, times) for table, times in repeats if table is not None)

    def _buffer_type(self, k: Any, v: Any) -> jax.ShapeDtypeStruct:
        slots = self.window(k, v).slots
        *batch, _, kv_heads, dim = k.shape
        halves = 2 if v.shape[-1] == dim else 1
        shape = (math.prod(batch) * kv_heads, halves, slots, (dim + v.shape[-1]) // halves)
        return jax.ShapeDtypeStruct(shape, jnp.promote_types(k.dtype, v.dtype))

    def window(self, k: Any, v: Any) -> Window:
        """The geometry of a step with such keys and values."""
        given = f"{array_type(k)} and {array_type(v)}"
        if len(k.shape) < 3 or k.shape[:-1] != v.shape[:-1] or 0 in k.shape[-3:]:
            raise ValueError(
                f"RingAttention: k and v must agree in [..., pulse, kv_heads], before their dim, not {given}."
            )
        if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (k, v)):
            raise TypeError(f"RingAttention: k and v must be real floats, not {given}.")
        pulse = k.shape[-3]
        if pulse % self.block:
            raise ValueError(f"RingAttention: the pulse, {pulse}, is not a multiple of block={self.block}.")
        window = Window(pulse, self.left, self.right, self.block, self.lag, self.phase % self.block)
        if window.reach(pulse - 1)[1] > pulse:
            least = self.right * self.block + window.phase
            raise ValueError(
                f"{self}: the last query sees keys that have not arrived. "
                f"Delay q by {least} frames and pass lag={least}."
            )
        return window

    def _check_queries(
        self, q: Any, k: Any, rows: int, bias: Any, position_queries: Any, position_keys: Any
    ) -> None:
        if q.shape[:-2] != k.shape[:-2] or q.shape[-1] != k.shape[-1] or q.shape[-2] % k.shape[-2]:
            raise ValueError(
                f"RingAttention: q is {array_type(q)} and k is {array_type(k)}. They must agree, except that "
                "q may have a multiple of k's heads."
            )
        if position_queries is not None and position_keys is None:
            raise ValueError("RingAttention: position_queries needs position_keys.")
        heads, dim = q.shape[-2:]
        for name, x, shape in (
            ("q", q, q.shape),
            ("bias", bias, (heads, rows)),
            ("position_queries", position_queries, q.shape),
            ("position_keys", position_keys, (rows, heads, dim)),
        ):
            if x is not None and x.shape != shape:
                raise ValueError(f"RingAttention: {name} is {array_type(x)} but must have shape {shape}.")
            if x is not None and jnp.issubdtype(x.dtype, jnp.complexfloating):
                raise TypeError(f"RingAttention: {name} must be real, not {array_type(x)}.")
