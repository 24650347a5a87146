"""Where each part of a converted function's state lies, and what it is called in a snapshot."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jpulse import _tuning
from jpulse._convert.emit import custom
from jpulse._convert.emit.attention import BandKeys, KeysAndValues
from jpulse._convert.emit.histories import Past
from jpulse._convert.graph import ops
from jpulse._convert.graph.nodes import Graph, Wire
from jpulse._lanes.structure import size_in_bytes
from jpulse._stream import trees
from jpulse._stream.engine import Contents, Named
from jpulse._stream.state import StreamState  # Pickles of format 1 look for it here.
from jpulse._types import from_raw_bits, is_key, raw_bits


class StateLayout:
    """A part is one node's state or one signal's history, and goes by the name that scheduling gave it.

    Attributes:
        nodes: those with state of their own.
        pasts: the histories, in the order in which they are first read.
        stores: the rings of the nodes that have one.
    """

    def __init__(self, graph: Graph, implementation: Any) -> None:
        self.nodes = {node.timing.name: node for node in graph.nodes if node.timing.name}
        pasts = [
            Past(Wire(node, output), implementation) for node in graph.nodes for output in node.histories
        ]
        self.pasts = {past.name: past for past in sorted(pasts, key=lambda past: past.number)}
        kinds = {ops.Attention: KeysAndValues, ops.BandProduct: BandKeys}
        self.stores: dict[str, Any] = {
            name: kinds[type(x.op)](x) for name, x in self.nodes.items() if type(x.op) in kinds
        }

        self._inits: dict[str, Callable[[], Any]] = {}
        self._packed: dict[str, Any] = {}
        for name, node in self.nodes.items():
            if node.timing.state:
                self._add(name, list(node.timing.state))
            else:
                self._inits[name] = (
                    self.stores[name].init
                    if name in self.stores
                    else functools.partial(custom.first_state, node)
                )
        for name, past in self.pasts.items():
            if past.is_ring:
                self._inits[name] = functools.partial(past.op.buffer, past.chunk)
            else:
                self._add(name, past.frames)

    def _add(self, name: str, types: Any) -> None:
        if any(map(is_key, jax.tree.leaves(types))) or size_in_bytes(types) > _tuning.MOST_PACKED_BYTES:
            self._inits[name] = lambda: jax.tree.map(jnp.zeros_like, types)
        else:
            self._packed[name] = types

    def type_of(self, name: str) -> Any:
        return self._packed[name] if name in self._packed else jax.eval_shape(self._inits[name])

    def init(self) -> Contents:
        sizes: dict[str, int] = collections.Counter()
        for x in jax.tree.leaves(self._packed):
            sizes[x.dtype.name] += x.size
        return {name: jnp.zeros(size, name) for name, size in sizes.items()}, tuple(
            x() for x in self._inits.values()
        )

    def unpack(self, state: StreamState) -> dict[str, Any]:
        """Each part."""
        used: dict[str, int] = collections.Counter()

        def take(x: jax.ShapeDtypeStruct) -> jax.Array:
            used[x.dtype.name] += x.size
            stop = used[x.dtype.name]
            return lax.slice_in_dim(state.packed[x.dtype.name], stop - x.size, stop).reshape(x.shape)

        packed = {name: jax.tree.map(take, types) for name, types in self._packed.items()}
        return {**dict(zip(self._inits, state.rings)), **packed}

    def pack(self, parts: Mapping[str, Any]) -> Contents:
        pieces = collections.defaultdict(list)
        for x in jax.tree.leaves([parts[name] for name in self._packed]):
            pieces[x.dtype.name].append(x.reshape(-1))
        packed = {name: lax.concatenate(listed, 0).astype(name) for name, listed in pieces.items()}
        strong = lambda x: x if is_key(x) else x.astype(x.dtype)
        return packed, tuple(jax.tree.map(strong, parts[name]) for name in self._inits)

    def to_named(self, parts: Mapping[str, Any], clock: jax.Array) -> Named:
        """Histories and rings with their oldest frame first, and a node's other arrays by number."""
        named = {name: past.oldest_first(parts[name], clock) for name, past in self.pasts.items()}
        for name, node in self.nodes.items():
            if name in self.stores:
                named |= {
                    f"{name}/{key}": x for key, x in self.stores[name].to_named(parts[name], clock).items()
                }
            elif node.timing.state:
                named |= {f"{name}/{i}": raw_bits(x) for i, x in enumerate(parts[name])}
            else:
                named |= trees.to_named(name, parts[name], custom.nested_streams(node))
        return named

    def from_named(self, named: Named, clock: jax.Array) -> dict[str, Any]:
        """The inverse of `to_named`."""
        parts: dict[str, Any] = {name: past.restored(named[name], clock) for name, past in self.pasts.items()}
        for name, node in self.nodes.items():
            if name in self.stores:
                parts[name] = self.stores[name].from_named(trees.under(name, named), clock)
            elif node.timing.state:
                parts[name] = [
                    from_raw_bits(named[f"{name}/{i}"], x) for i, x in enumerate(node.timing.state)
                ]
            else:
                parts[name] = trees.from_named(name, named, self.type_of(name), custom.nested_streams(node))
        return parts
