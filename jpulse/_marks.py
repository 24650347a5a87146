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
    """The value of `converting` while `pulsify` or `from_step` traces.

    Attributes:
        implementation: the caller's choice.
        nested: under `from_step`, a set that gathers the streams whose steps are called.
    """

    implementation: Implementation
    nested: Any = None


# Part of jit's cache key, so that marks neither leak out of a conversion nor go missing inside one.
converting = jax.make_user_context(None)


class Marked:
    """A function from arrays to one array. Subclasses are frozen dataclasses of its static settings."""

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        raise NotImplementedError

    def takes_batch_axes(self, operands: int) -> Sequence[bool]:
        """Which operands share leading batch axes with the result."""
        return (False,) * operands

    def is_batch_axis(self, axis: int, rank: int) -> bool:
        """Whether it treats each entry along this axis of its result by itself."""
        return False

    def leaves_alone(self, operands: Sequence[tuple[int, ...]], axis: int, rank: int) -> bool:
        """Whether it treats each frame by itself, given the time axes of its operands and of its result."""
        takes = self.takes_batch_axes(len(operands))
        return self.is_batch_axis(axis, rank) and not any(
            axes for axes, taken in zip(operands, takes) if not taken
        )

    def bodies(self, operands: Sequence[Any]) -> list[Any]:
        """Jaxprs of the user's code in it, for operands of these types."""
        return []


@dataclasses.dataclass(frozen=True)
class Mapped(Marked):
    """A marked function under `vmap`."""

    function: Marked
    in_axes: tuple[int | None, ...]

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return jax.vmap(self.function, self.in_axes)(*arrays)

    def leaves_alone(self, operands: Sequence[tuple[int, ...]], axis: int, rank: int) -> bool:
        if axis == 0:
            return all(
                axes == (() if mapped is None else (0,)) for axes, mapped in zip(operands, self.in_axes)
            )
        inner = [
            tuple(a - (mapped is not None) for a in axes) for axes, mapped in zip(operands, self.in_axes)
        ]
        return self.function.leaves_alone(inner, axis - 1, rank - 1)

    def bodies(self, operands: Sequence[Any]) -> list[Any]:
        one = lambda x, axis: jax.ShapeDtypeStruct(x.shape if axis is None else x.shape[1:], x.dtype)
        return self.function.bodies(list(map(one, operands, self.in_axes)))


@dataclasses.dataclass(frozen=True)
class Opaque(Marked):
    """Stands in a fingerprint for a result that its label says all about."""

    label: str
    shape: tuple[int, ...]
    dtype: Any

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return jax.numpy.zeros(self.shape, self.dtype)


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
