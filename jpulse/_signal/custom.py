"""Gives a function of one's own a streaming rule."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jpulse import _marks
from jpulse._lanes.arguments import Layout, split
from jpulse._ops import checks


def custom_stream(
    fn: Callable[..., jax.Array],
    *,
    init: Callable[[jax.Array], Any],
    step: Callable[..., tuple[Any, jax.Array]],
    axis: int = 0,
    delay: int = 0,
) -> Callable[..., jax.Array]:
    """Returns `fn`, with `init` and `step` standing in for it under `pulsify`.

    `pulsify` takes it on trust that they give `fn`'s result: check that with `jpulse.testing`. The signal's
    first frame starts a chunk, and the frames past its end are zero.

    Args:
        fn: `fn(x, *args)` maps a signal to a signal. Arrays that may be traced must come in `args`.
        init: `init(chunk)` gives the first state from a chunk of zeros.
        step: `step(state, chunk, *args)` gives the next state and a chunk of the result.
        axis: the time axis of the signal and of the result.
        delay: how many frames the results of `step` lag.

    >>> total = custom_stream(
    ...     jnp.cumsum,
    ...     init=lambda chunk: jnp.zeros(()),
    ...     step=lambda so_far, chunk: (so_far + chunk.sum(), so_far + jnp.cumsum(chunk)),
    ... )
    >>> total(jnp.ones(3)).tolist()
    [1.0, 2.0, 3.0]
    """
    axis = checks.integer("custom_stream", "axis", axis)
    delay = checks.integer("custom_stream", "delay", delay, 0)

    @functools.wraps(fn)
    def marked(x: Any, *args: Any) -> jax.Array:
        if _marks.converting.value is None:
            return fn(x, *args)
        layout, _, arrays = split(args, None)
        rule = Custom(fn, init, step, checks.axis_of("custom_stream", axis, jnp.asarray(x)), delay, layout)
        return _marks.call(rule, *map(jnp.asarray, (x, *arrays)))

    return marked


@dataclasses.dataclass(frozen=True)
class Custom(_marks.Marked):
    """One call of a `custom_stream`. `layout` rebuilds the arguments after the signal from their arrays."""

    fn: Callable[..., jax.Array] = dataclasses.field(repr=False)
    init: Callable[[jax.Array], Any] = dataclasses.field(repr=False)
    step: Callable[..., tuple[Any, jax.Array]] = dataclasses.field(repr=False)
    axis: int
    delay: int
    layout: Layout = dataclasses.field(repr=False)

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return self.fn(arrays[0], *self.layout.join((), arrays[1:]))

    def bodies(self, operands: Sequence[Any]) -> list[Any]:
        return [jax.make_jaxpr(self)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))]
