"""Argument checks that the stream ops share. Each error begins with the op's name."""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from jpulse._types import array_type


def integer(owner: str, name: str, value: Any, least: int | None = None) -> int:
    """`value` as a Python int that is at least `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{owner}: {name} must be a static integer, not {value!r}.") from None
    if least is not None and number < least:
        raise ValueError(f"{owner}: {name} must be at least {least}, not {number}.")
    return number


def integer_fields(op: Any, **least: int | None) -> None:
    """Checks the named fields of a frozen op, and stores them as Python ints so that it hashes."""
    for name, bound in least.items():
        object.__setattr__(op, name, integer(type(op).__name__, name, getattr(op, name), bound))


def one_of(owner: str, name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Refuses a named mode that does not exist."""
    if value not in choices:
        raise ValueError(f"{owner}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def shape_of(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype that `x` has once JAX holds it."""
    if not hasattr(x, "dtype"):
        x = jnp.asarray(x)
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))


def axis_of(owner: str, axis: int, x: Any) -> int:
    """`axis` of `x`, counted from the front."""
    rank = len(x.shape)
    if not -rank <= axis < rank:
        raise ValueError(f"{owner}: axis {axis} is out of range for {array_type(x)}.")
    return axis % rank


def fits(op: Any, held: Any, needed: jax.ShapeDtypeStruct, chunk: Any) -> None:
    """Refuses a state that was not made for `chunk`."""
    if held.shape != needed.shape or held.dtype != needed.dtype:
        raise ValueError(
            f"{op}: the chunk {array_type(chunk)} does not fit this state, which holds {array_type(held)} "
            f"where the chunk needs {array_type(needed)}. Give `step` the shape and dtype that `init` got, "
            "and use jax.vmap for a batch of states."
        )
