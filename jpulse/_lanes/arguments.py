"""Splits a step's arguments into per-seat arrays, shared arrays and static leaves."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_PER_SEAT, _SHARED = "per seat", "shared"


@dataclasses.dataclass(frozen=True)
class _Static:
    """A leaf that is no array. It is compared by value if it can be hashed, else by identity."""

    key: Any
    value: Any = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "_Static":
        try:
            hash(value)
        except TypeError:
            return cls(id(value), value)
        return cls((type(value), value), value)


@dataclasses.dataclass(frozen=True)
class Layout:
    """What it takes to rebuild the arguments from their arrays. Hashable, so a jit can be keyed by it."""

    tree: Any
    slots: tuple[str | _Static, ...]

    def join(self, rows: Sequence[Any], shared: Sequence[Any]) -> Any:
        """The arguments, with these arrays in them."""
        arrays = {_PER_SEAT: iter(rows), _SHARED: iter(shared)}
        leaves = [slot.value if isinstance(slot, _Static) else next(arrays[slot]) for slot in self.slots]
        return self.tree.unflatten(leaves)

    def row_names(self) -> list[str]:
        """The path of each per-seat array."""
        paths = jax.tree.leaves_with_path(self.tree.unflatten(range(len(self.slots))))
        return [jax.tree_util.keystr(path[1:]) for path, i in paths if self.slots[i] == _PER_SEAT]


def is_array(leaf: Any) -> bool:
    """Whether a leaf stays an argument of the compiled step: arrays and floats do."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | float | complex)


def split(arguments: Any, axes: Any) -> tuple[Layout, list[Any], list[Any]]:
    """Gives the layout, the per-seat arrays with seats first, and the shared arrays.

    `axes` is a prefix of `arguments`, like `vmap`'s `in_axes`.
    """
    prefix: Any
    axis_leaves, prefix = jax.tree.flatten(axes, is_leaf=lambda axis: axis is None)
    slots: list[str | _Static] = []
    rows, shared = [], []
    for axis, subtree in zip(axis_leaves, prefix.flatten_up_to(arguments)):
        for leaf in jax.tree.leaves(subtree):
            if not is_array(leaf):
                slots.append(_Static.of(leaf))
            elif axis is None:
                slots.append(_SHARED)
                shared.append(leaf)
            else:
                slots.append(_PER_SEAT)
                rows.append(jnp.moveaxis(leaf, axis, 0) if axis else leaf)
    return Layout(jax.tree.structure(arguments), tuple(slots)), rows, shared
