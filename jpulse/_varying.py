"""Keeps primitives that jpulse binds itself usable inside `shard_map`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax


def vary_alike(arrays: Sequence[Any], like: Sequence[Any] = ()) -> list[Any]:
    """Inside `shard_map` a primitive's operands must vary over the same mesh axes."""
    if jax.sharding.get_abstract_mesh().empty:
        return list(arrays)
    varying = lambda x: jax.typeof(x).manual_axis_type.varying
    union = frozenset().union(*map(varying, (*arrays, *like)))
    return [
        lax.pcast(x, tuple(union - varying(x)), to="varying") if union - varying(x) else x for x in arrays
    ]
