"""Names the arrays of a state that the user has defined, by their paths in it.

Such a state may hold the states of other streams, which are named as those streams name them.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jpulse._stream import pickles
from jpulse._stream.engine import Named
from jpulse._stream.state import StreamState, is_state
from jpulse._types import from_raw_bits, raw_bits


class Nested:
    """The streams whose steps a step written by hand calls."""

    def __init__(self) -> None:
        self._streams: list[Any] = []

    def add(self, stream: Any) -> None:
        self._streams.append(stream)

    def owner(self, x: Any) -> Any:
        """The one of them whose state `x` is, if any."""
        return next((stream for stream in self._streams if is_state(x) and stream.owns(x)), None)

    def holds(self, x: Any) -> bool:
        return self.owner(x) is not None


def under(prefix: str, named: Named) -> Named:
    """The entries at a path or below it, with their paths from there on."""
    below = {name[len(prefix) + 1 :]: x for name, x in named.items() if f"{name}/".startswith(f"{prefix}/")}
    return below if prefix else named


def leaf_names(tree: Any) -> list[str | None]:
    """The path of each leaf, or None for one inside a stream's state."""
    names: list[str | None] = []
    for path, part in jax.tree.leaves_with_path(tree, is_leaf=is_state):
        names += [None] * len(jax.tree.leaves(part)) if is_state(part) else [_name("state", path)]
    return names


def to_named(prefix: str, tree: Any, nested: Nested) -> Named:
    named: Named = {}
    for name, part in _parts(prefix, tree, nested):
        if stream := nested.owner(part):
            named |= {f"{name}/{key}": x for key, x in _for_each(stream.to_named, part)(part).items()}
        else:
            named[name] = raw_bits(part)
    return named


def from_named(prefix: str, named: Named, like: Any, nested: Nested) -> Any:
    parts = [
        _for_each(stream.from_named, part)(under(name, named))
        if (stream := nested.owner(part))
        else from_raw_bits(named[name], part)
        for name, part in _parts(prefix, like, nested)
    ]
    return jax.tree.unflatten(jax.tree.structure(like, is_leaf=nested.holds), parts)


def from_format_1(prefix: str, old: Named, like: Any, nested: Nested) -> Named:
    """A pickle has paths of its own. Pickling a numbered copy of the state shows which is which."""
    parts = _parts(prefix, like, nested)
    numbered = jax.tree.unflatten(
        jax.tree.structure(like, is_leaf=nested.holds), map(np.array, range(len(parts)))
    )
    named: Named = {}
    for path, number in pickles.arrays_in(pickles.read(pickle.dumps(numbered))).items():
        if number.ndim or number.dtype.kind != "i":
            continue  # An array among a node's static fields.
        name, part = parts[int(number)]
        if stream := nested.owner(part):
            named |= {f"{name}/{key}": x for key, x in _migrated(stream, under(path, old)).items()}
        else:
            named[name] = old[path]
    return named


def _migrated(stream: Any, old: Named) -> Named:
    if old["0"].ndim == 1:
        return stream.engine.from_format_1(old, 0, None)
    rows = [_migrated(stream, {name: x[i] for name, x in old.items()}) for i in range(len(old["0"]))]
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _parts(prefix: str, tree: Any, nested: Nested) -> list[tuple[str, Any]]:
    return [(_name(prefix, path), x) for path, x in jax.tree.leaves_with_path(tree, is_leaf=nested.holds)]


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}".rstrip("/")


def _for_each(function: Callable[[Any], Any], state: StreamState) -> Callable[[Any], Any]:
    """`function` of one stream, for a batch like `state`."""
    return functools.reduce(lambda f, _: jax.vmap(f), state.clock.shape[:-1], function)
