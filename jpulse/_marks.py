"""Lets `pulsify` see a call as a whole. Anywhere else a marked call is an ordinary one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jpulse.pallas.primitive import Implementation


@dataclasses.dataclass(frozen=True)
class Converting:
    """The value of `converting` while `pulsify` traces."""

    implementation: Implementation


# Part of jit's cache key, so that marks neither leak out of a conversion nor go missing inside one.
converting = jax.make_user_context(None)


class Marked:
    """A function from arrays to one array. Subclasses are frozen dataclasses of its static settings."""

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        raise NotImplementedError

    def takes_batch_axes(self, operands: int) -> Sequence[bool]:
        """Which operands share leading batch axes with the result."""
        return (False,) * operands


@dataclasses.dataclass(frozen=True)
class Mapped(Marked):
    """A marked function under `vmap`."""

    function: Marked
    in_axes: tuple[int | None, ...]

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return jax.vmap(self.function, self.in_axes)(*arrays)


def call(function: Marked, *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`."""
    return function(*arrays) if converting.value is None else marked_p.bind(*arrays, function=function)


def _unmarked(*arrays: Any, function: Marked) -> jax.Array:
    with converting(None):
        return function(*arrays)


_shape_of = jax.jit(_unmarked, static_argnames="function").eval_shape


def _abstract_eval(*avals: Any, function: Marked) -> Any:
    result = _shape_of(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals), function=function)
    return jax.core.ShapedArray(result.shape, result.dtype)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: Marked) -> Any:
    plain = lambda *arrays: _unmarked(*arrays, function=function)
    return jax.jvp(plain, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, function: Marked) -> tuple[jax.Array, int]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes) if axis is not None)
    takes = function.takes_batch_axes(len(arrays))
    if all(axis is None or taken for axis, taken in zip(axes, takes)):
        batched = takes
    else:
        batched = [axis is not None for axis in axes]
        function = Mapped(function, tuple(0 if b else None for b in batched))
    arrays = [batching.bdim_at_front(x, axis, size) if b else x for x, axis, b in zip(arrays, axes, batched)]
    return marked_p.bind(*arrays, function=function), 0


marked_p = Primitive("jpulse_marked")
marked_p.def_impl(_unmarked)
marked_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(marked_p, mlir.lower_fun(_unmarked, multiple_results=False))
ad.primitive_jvps[marked_p] = _jvp
batching.primitive_batchers[marked_p] = _batch
