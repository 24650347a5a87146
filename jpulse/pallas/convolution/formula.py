"""Elementwise work as data, which XLA and the kernel both apply to whole tiles in float32."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse.pallas.fused.region import COMPARISONS


def _expm1(x: jax.Array) -> jax.Array:
    """To the accuracy of 16 bits. Pallas has none."""
    return jnp.where(jnp.abs(x) < 2**-7, x + x * x * np.float32(0.5), jnp.exp(x) - np.float32(1))


# Finite, with finite derivatives, on all finite input.
SMOOTH: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(lax, name)
        for name in (*"abs add erf logistic max min mul neg sub tanh".split(), *COMPARISONS)
    },
    "select_n": lambda which, otherwise, then: jnp.where(which, then, otherwise),
    "relu": lambda x: jnp.where(x <= 0, np.float32(0), x),
}
FUNCTIONS = SMOOTH | {"expm1": _expm1}


class Formula(NamedTuple):
    """Its values are its operands, and then the result of each line. It gives the last.

    A line names a function, and has the place of each value that it takes, or a constant. That is text,
    since 1.0 would equal place 1 in a cache.
    """

    lines: tuple[tuple[str, tuple[int | str, ...]], ...] = ()

    def __call__(self, *operands: jax.Array) -> jax.Array:
        values = [x.astype(jnp.float32) for x in operands]
        for name, given in self.lines:
            constant = lambda text: lax.full_like(values[0], float(text))
            values.append(FUNCTIONS[name](*(values[x] if isinstance(x, int) else constant(x) for x in given)))
        return values[-1].astype(operands[0].dtype)

    def __repr__(self) -> str:
        return f"{{{' '.join(name for name, _ in self.lines)}}}"


def per_channel(vectors: Sequence[jax.Array], shape: Sequence[int]) -> list[jax.Array]:
    """Each vector along the last axis of a shape."""
    return [lax.broadcast_in_dim(x, shape, (len(shape) - 1,)) for x in vectors]
