"""Checks that a state has the structure, shapes and dtypes that it should."""

from typing import Any

import jax
import numpy as np

from jpulse._types import array_type


def shapes_of(tree: Any, *leading: int) -> Any:
    """`tree` as `ShapeDtypeStruct`s, with `leading` axes in front."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), tree)


def size_in_bytes(tree: Any) -> int:
    """The total over all leaves."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def require_fit(given: Any, expected: Any, problem: str, *leading: int) -> None:
    """Raises `problem`, with both structures, unless `given` is like `expected` behind `leading` axes."""
    tree: Any
    (leaves, tree), (wanted, wanted_tree) = jax.tree.flatten(given), jax.tree.flatten(expected)
    fits = lambda x, want: x.shape == (*leading, *want.shape) and x.dtype == want.dtype
    if tree != wanted_tree or not all(map(fits, map(_typed, leaves), wanted)):
        expected = shapes_of(expected, *leading)
        raise ValueError(f"{problem}\n  expected: {_spell(expected)}\n  given:    {_spell(given)}")


def _typed(leaf: Any) -> Any:
    if hasattr(leaf, "dtype"):
        return leaf
    return jax.typeof(leaf) if isinstance(leaf, int | float | complex) else np.asarray(leaf)


class _Text(str):
    __repr__ = str.__str__


def _spell(tree: Any) -> str:
    return repr(jax.tree.map(lambda x: _Text(array_type(_typed(x))), tree))
