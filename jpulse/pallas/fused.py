"""The work between two matrix products, as one op: sums, norms, activations and a depthwise convolution.

XLA gives such a run a launch for each result, and makes a convolution's window before it reads it. Here a
`Program` says what to do with one frame, which is a flat row. The op's rows are `[seats, frames, width]`, its
shared operands are flat, and its ring is the convolution's history, oldest frame first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jpulse.pallas.primitive import Kernel, is_one_stream, read_lanes, write_lanes

THREADS = 128  # Each takes an equal part of a row.
WIDEST = 8192
LONGEST_PULSE = 32  # Of a convolution, whose frames are unrolled.
LARGEST_FILTER = 96 * THREADS  # It stays in registers, with as much of its window.

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    name: getattr(lax, name)
    for name in (
        *"abs add div erf exp logistic max min mul neg rsqrt sqrt square sub tanh".split(),
        *COMPARISONS,
    )
}
REDUCTIONS: dict[str, Callable[..., Any]] = {"reduce_sum": lax.reduce_sum, "reduce_max": lax.reduce_max}


class Instruction(NamedTuple):
    """Gives `width` values for a frame. An operand of width 1 is broadcast.

    | name | operands | setting |
    |---|---|---|
    | in `ELEMENTWISE` or `REDUCTIONS`, "select_n", "convert" | as in `lax` | |
    | "row", "shared" | | which of the op's operands |
    | "literal" | | its `float.hex()`, which tells -0 from 0 |
    | "slice" | x | where it starts |
    | "integer_pow" | x | the exponent |
    | "guard" | x, valid | a function of them that is `x` itself, except under differentiation |
    | "depthwise" | x, taps, which frames of the window count | the dilation |
    """

    name: str
    operands: tuple[int, ...]
    width: int
    dtype: Any
    setting: Any = None


class Program(NamedTuple):
    """Instructions, which refer to earlier ones by their places, and the places of the results."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    def __repr__(self) -> str:
        return f"Program({len(self.instructions)} instructions, {len(self.results)} results)"

    def uses(self, *names: str) -> bool:
        """Whether it has an instruction of one of these names."""
        return any(instruction.name in names for instruction in self.instructions)


def twin(
    ring: jax.Array, lanes: jax.Array, rows: Any, shared: Any, *, program: Program, frames: int
) -> tuple[jax.Array, list[jax.Array]]:
    """The op in plain JAX."""
    seats = jax.vmap(functools.partial(_one_seat, program, frames, shared))
    if not program.uses("depthwise"):
        return ring, seats(None, rows)[1]
    if is_one_stream(lanes):
        return seats(ring, rows)
    seated = jnp.expand_dims(lanes >= 0, range(1, ring.ndim))
    # Without the barrier, XLA may copy the ring so as to read it after the write.
    ring, history = lax.optimization_barrier((ring, read_lanes(ring, lanes)))
    history, results = seats(jnp.where(seated, history, 0), rows)
    return write_lanes(ring, lanes, history), results


def _one_seat(program: Program, frames: int, shared: Any, history: Any, rows: Any) -> tuple[Any, list[Any]]:
    values: list[jax.Array] = []
    for name, places, width, dtype, setting in program.instructions:
        x, *others = operands = [values[place] for place in places] or [jnp.zeros(())]
        if name in ELEMENTWISE:
            y = ELEMENTWISE[name](*operands)
        elif name in REDUCTIONS:
            y = REDUCTIONS[name](x, (1,))[:, None]
        elif name == "select_n":
            y = jnp.where(x, *others[::-1])
        elif name == "convert":
            y = x.astype(dtype)
        elif name == "row":
            y = rows[setting]
        elif name == "shared":
            y = shared[setting][None]
        elif name == "literal":
            y = jnp.full((1, 1), float.fromhex(setting), dtype)
        elif name == "slice":
            y = x[:, setting : setting + width]
        elif name == "integer_pow":
            y = lax.integer_pow(x, setting)
        elif name == "guard":
            y = setting(jnp.broadcast_to(x, (frames, width)), others[0][:, 0])
        else:
            window = jnp.concatenate([history.reshape(-1, width), jnp.broadcast_to(x, (frames, width))])
            window = jnp.where(others[1], window, 0)
            history = window[frames:].reshape(history.shape)
            y = _filtered(window, others[0].reshape(-1, 1, width), setting, frames)
        values.append(jnp.broadcast_to(y.astype(dtype), (len(y), width)))
    return history, [jnp.broadcast_to(values[i], (frames, values[i].shape[1])) for i in program.results]


def _filtered(window: jax.Array, taps: jax.Array, dilation: int, frames: int) -> jax.Array:
    wide = lambda x: x.astype(jnp.float32)
    terms = [wide(window[i * dilation :][:frames]) * wide(tap) for i, tap in enumerate(taps)]
    return sum(terms[1:], terms[0])


def pallas(
    ring: jax.Array, lanes: jax.Array, rows: Any, shared: Any, *, interpret: bool, **static: Any
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """The op as one launch."""
    from jpulse.pallas import fused_kernel  # Pallas is slow to import, and a CPU never needs it.

    return fused_kernel.launch(ring, lanes, rows, shared, interpret=interpret, **static)


def unsupported(
    ring: Any, lanes: Any, rows: Any, shared: Any, *, program: Program, frames: int
) -> str | None:
    """Why the kernel cannot serve these shapes. Programs are made to fit, so only the batch may not."""
    widest = max(instruction.width for instruction in program.instructions)
    return "the kernel takes under 2**31 elements" if lanes.size * frames * widest >= 2**31 else None


def slower(ring: Any, lanes: Any, rows: Any, shared: Any, *, program: Program, frames: int) -> str | None:
    """Why the twin is the better default. The limits are where the two cross on an H100."""
    first = program.instructions[program.results[0]]
    if program.uses("depthwise"):
        is_long = frames > 4 and frames * first.width > 6000
        return "XLA spreads a few long chunks over more of the GPU" if is_long and lanes.size < 32 else None
    if not program.uses(*REDUCTIONS) and first.width * first.dtype.itemsize < 2048:
        return "XLA is as fast at elementwise work on narrow frames"
    return None


FUSED = Kernel("fused", twin, pallas, unsupported, slower, writes=False, many_results=True)
FUSED_WITH_HISTORY = Kernel("fused_with_history", twin, pallas, unsupported, slower, many_results=True)
