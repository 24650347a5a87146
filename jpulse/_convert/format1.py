"""Reads a converted function's state as release 0.1.0 laid it out, which snapshots of format 1 hold.

That state was a clock, an end, one flat array for each dtype, and a tuple of all else. The tuple had the
nodes' rings and custom states, then the long histories, then the small parts that were too large to pack. The
flat arrays had the nodes' other state, then the short histories. Rings were as the stream ops still have
them.
"""

import collections
from typing import Any

import jax
import numpy as np

from jpulse._convert.emit import custom
from jpulse._convert.graph import ops
from jpulse._convert.state import StateLayout
from jpulse._lanes.structure import size_in_bytes
from jpulse._stream import trees
from jpulse._stream.engine import Named
from jpulse._stream.progress import RUNNING
from jpulse._types import array_type, is_key, raw_bits

_MOST_PACKED_BYTES = 4096


def migrated(layout: StateLayout, old: Named, frames: int) -> Named:
    """The named state, from arrays under their paths in the pickle. A step has `frames` frames."""
    small: dict[str, list[Any]] = {}
    for name, node in layout.nodes.items():
        if isinstance(node.op, ops.Recurrence):
            small[name] = [wire.type.of(0) for wire in node.fixed[len(node.fixed) - node.op.carries :]]
        elif node.timing.state and not isinstance(node.op, ops.Assume):
            small[name] = list(node.timing.state)
    small |= {name: [past.frames] for name, past in layout.pasts.items() if not past.is_ring}
    large = [
        name for name, x in small.items() if any(map(is_key, x)) or size_in_bytes(x) > _MOST_PACKED_BYTES
    ]
    rings = [name for name, node in layout.nodes.items() if node.timing.ring]
    rings += [name for name, past in layout.pasts.items() if past.is_ring]
    paths = {name: f"3/{place}" for place, name in enumerate([*rings, *large])}
    used: dict[str, int] = collections.Counter()
    unread = {path for path in old if path.startswith("3/")}

    def whole(path: str, like: Any) -> Any:
        like = jax.eval_shape(raw_bits, like)
        if array_type(old[path]) != array_type(like):
            raise ValueError(f"it has {array_type(old[path])} where the stream has {array_type(like)}")
        unread.remove(path)
        return old[path]

    def packed(like: Any) -> Any:
        used[like.dtype.name] += like.size
        return old[f"2/{like.dtype.name}"][used[like.dtype.name] - like.size :][: like.size].reshape(
            like.shape
        )

    clock = old["0"]
    named: Named = {}
    arrays = {
        name: [whole(f"{paths[name]}/{i}", x) if name in paths else packed(x) for i, x in enumerate(types)]
        for name, types in small.items()
    }
    for name, past in layout.pasts.items():
        named[name] = past.oldest_first(
            whole(paths[name], layout.type_of(name)) if past.is_ring else arrays[name][0], clock
        )
    for name, node in layout.nodes.items():
        if name in layout.stores:
            ring = layout.stores[name].to_named(whole(paths[name], layout.type_of(name)), clock)
            named |= {f"{name}/{key}": x for key, x in ring.items()}
        elif node.timing.ring:
            own = trees.under(paths[name], old)
            named |= trees.from_format_1(name, own, layout.type_of(name), custom.nested_streams(node))
            unread -= {f"{paths[name]}/{path}".rstrip("/") for path in own}
        # What that release did not keep starts from zero: rounding errors, and the bounds of a mask's check.
        for i, kind in enumerate(node.timing.state):
            kept = arrays[name][i] if i < len(arrays.get(name, ())) else np.zeros(kind.shape)
            named[f"{name}/{i}"] = kept if is_key(kind) else kept.astype(kind.dtype)
    if unread or used != {dtype: x.size for dtype, x in trees.under("2", old).items()}:
        raise ValueError("it has more arrays than the stream has")
    # The end was counted from the start of a cycle of steps, and not from the step in which it came.
    steps, tail = old["1"].tolist()
    end = (0, RUNNING) if tail == RUNNING else (steps - tail // frames, tail % frames)
    return {"steps": clock, "end": np.array(end, np.int32), **named}
