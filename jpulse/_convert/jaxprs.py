"""Compares jaxprs, and the arrays in them, across the traces of one function."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jpulse._types import array_type, raw_bits


def structure(jaxpr: Any, of_body: Callable[[Any], int] | None = None) -> int:
    """A hash of the primitives, their wiring, ranks and dtypes."""
    numbers = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
    number = lambda atom: -1 if isinstance(atom, Literal) else numbers[atom]
    parts: list[Any] = [len(jaxpr.constvars)]
    for eqn in jaxpr.eqns:
        parts += [eqn.primitive.name, *map(number, eqn.invars)]
        parts += map(of_body or structure, jaxprs_in_params(eqn.params))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
            parts += [getattr(var.aval, "ndim", None), getattr(var.aval, "dtype", None)]
    return hash((*parts, *map(number, jaxpr.outvars)))


def live_equations(jaxpr: Any) -> list[int]:
    """The places of the equations that a result needs, or that have an effect."""
    needed, live = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}, []
    for place, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            live.append(place)
            needed.update(atom for atom in eqn.invars if not isinstance(atom, Literal))
    return live[::-1]


def time_axes(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The axes whose size differs between traces."""
    if shapes.count(shapes[0]) == len(shapes):
        return ()
    return tuple(axis for axis, sizes in enumerate(zip(*shapes)) if sizes.count(sizes[0]) < len(sizes))


class Contents:
    """An array that is equal to any other with the same contents, NaN included."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Contents):
            return False
        a, b = self.array, other.array
        if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
            return a is b
        a, b = np.asarray(raw_bits(a)), np.asarray(raw_bits(b))
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        return bool((a == b).all() or ((a == b) | ((a != a) & (b != b))).all())

    def __hash__(self) -> int:
        return hash(np.shape(self.array))

    def __repr__(self) -> str:
        if isinstance(self.array, jax.core.Tracer):
            return f"traced {array_type(self.array)}"
        array = np.asarray(raw_bits(self.array))
        return (
            str(array.flat[0])
            if array.size == 1
            else f"{array_type(array)}#{zlib.crc32(array.tobytes()):08x}"
        )

    def copied(self) -> "Contents":
        """Safe from whoever owns the array. JAX's own arrays cannot change."""
        return self if isinstance(self.array, jax.Array) else Contents(np.array(self.array))
