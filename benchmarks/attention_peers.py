"""Windowed attention as it is written without jpulse: shifted and ring caches in XLA, and a ring in PyTorch.

Each peer has its favourite layout, heads before time, and is not charged for getting there. Queries are
`[seats, kv_heads, group * pulse, dim]`. All lanes are in mid-stream, so no peer masks a stream's start.
A step gives the results of its first layer, to be checked, and of its last.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.common import seconds_per_call


def heads_first(shape, x):
    """`[..., pulse, heads, dim]` in the peers' layout."""
    return x.swapaxes(-3, -2).reshape(*x.shape[:-3], shape.kv_heads, -1, shape.dim)


def ring_length(shape):
    return -(-shape.history // shape.pulse) * shape.pulse + shape.pulse


def turned(frames, position):
    """`[lanes, time, ...]` as rings in which the oldest frame is at each lane's `position`."""
    return jax.vmap(lambda x, at: x[(jnp.arange(len(x)) - at) % len(x)])(frames, position)


def pairs(shape, offsets, query):
    """Which keys each query sees, or None for all, and the row of the position keys for each pair."""
    distance = query[:, None] - offsets[..., None, :]
    behind = query[:, None] % shape.block
    seen = (distance > behind - shape.block) & (distance <= behind + shape.history)
    whole = shape.block == shape.pulse and offsets.shape[-1] == shape.history + shape.pulse
    return None if whole else seen, (distance + shape.block - 1).clip(0, shape.table_rows - 1)


def ring_offsets(shape, slots, position):
    """Each slot's distance from the first new frame, which is at `position`."""
    return shape.pulse - 1 - (position[:, None] + shape.pulse - 1 - slots) % len(slots)


def attend(shape, q, keys, values, offsets, asking, position_keys):
    seen, rows = pairs(shape, offsets, np.arange(q.shape[2]) % shape.pulse)
    scores = jnp.einsum("shtd,shwd->shtw", q, keys, preferred_element_type=jnp.float32)
    if shape.positions:
        by_row = jnp.einsum("shtd,rhd->shtr", asking, position_keys, preferred_element_type=jnp.float32)
        scores += jnp.take_along_axis(by_row, rows[:, None], axis=-1, mode="promise_in_bounds")
    if seen is not None:
        scores = jnp.where(seen[:, None], scores, -jnp.inf)
    return jnp.einsum("shtw,shwd->shtd", jax.nn.softmax(scores * shape.dim**-0.5).astype(q.dtype), values)


def attend_cudnn(shape, q, keys, values, *_):
    operands = (x.swapaxes(1, 2) for x in (q, keys, values))
    return jax.nn.dot_product_attention(*operands, implementation="cudnn").swapaxes(1, 2)


class XlaShift:
    """Keeps the history in order, and moves all of it on every step."""

    def __init__(self, shape):
        self.shape = shape

    def layout(self, x):
        return heads_first(self.shape, x)

    def start(self, keys, values, steps):
        return tuple(x[:, -self.shape.history :].swapaxes(1, 2) for x in (keys, values)), steps

    def step(self, state, seats, q, k, v, asking, position_keys):
        shape, (layers, steps), kept, results = self.shape, state, [], [q]
        offsets = np.arange(-shape.history, shape.pulse)[None]
        for layer, table in zip(layers, position_keys):
            past = layer if seats is None else [x[seats] for x in layer]
            window = [jnp.concatenate(pair, axis=2) for pair in zip(past, (k, v))]
            results.append(attend(shape, results[-1], *window, offsets, asking, table))
            past = [x[:, :, shape.pulse :] for x in window]
            if seats is not None:
                past = [old.at[seats].set(new, unique_indices=True) for old, new in zip(layer, past)]
            kept.append(tuple(past))
        return (kept, steps), (results[1], results[-1])


class XlaRing(XlaShift):
    """Scatters the new frames into a ring, then attends to the ring as it lies."""

    attend = staticmethod(attend)

    def start(self, keys, values, steps):
        position = steps * self.shape.pulse % ring_length(self.shape)
        padding = ((0, 0), (self.shape.pulse, 0), (0, 0), (0, 0))
        return tuple(turned(jnp.pad(x, padding), position).swapaxes(1, 2) for x in (keys, values)), position

    def step(self, state, seats, q, k, v, asking, position_keys):
        shape, (layers, positions), kept, results = self.shape, state, [], [q]
        lanes = jnp.arange(len(q)) if seats is None else seats
        offsets = ring_offsets(shape, jnp.arange(ring_length(shape)), positions[lanes])
        at, axes = (
            jnp.stack([lanes, positions[lanes]], 1),
            lax.ScatterDimensionNumbers((1, 2, 3), (0,), (0, 2)),
        )
        write = lambda ring, x: lax.scatter(ring, at, x, axes, unique_indices=True, mode="promise_in_bounds")
        for layer, table in zip(layers, position_keys):
            kept.append(tuple(map(write, layer, (k, v))))
            window = kept[-1] if seats is None else [x[seats] for x in kept[-1]]
            results.append(self.attend(shape, results[-1], *window, offsets, asking, table))
        return (kept, positions.at[lanes].add(shape.pulse) % ring_length(shape)), (results[1], results[-1])


class CudnnRing(XlaRing):
    """The same ring under cuDNN's attention, for windows with no mask."""

    attend = staticmethod(attend_cudnn)


def torch_ring(shape, layer, positions, seats, q, k, v, asking, position_keys):
    """Seconds per turn of SDPA in a CUDA graph, and one layer's result, from `XlaRing`'s arrays."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True  # As JAX does by default.
    given = layer, positions, seats, q, k, v, asking, position_keys
    layer, positions, seats, q, k, v, asking, position_keys = jax.tree.map(
        lambda x: torch.from_dlpack(x).clone(), jax.block_until_ready(given)
    )
    count = lambda n: torch.arange(n, device=q.device)
    lanes, slots = count(len(q)) if seats is None else seats.long(), count(ring_length(shape))
    query, positions = count(q.shape[2]) % shape.pulse, positions.long()

    def turn(layers):
        x, at = q, positions[lanes][:, None] + slots[: shape.pulse]
        seen, rows = pairs(shape, ring_offsets(shape, slots, positions[lanes]), query)
        mask = None if seen is None else torch.where(seen, 0.0, -torch.inf).to(q.dtype)[:, None]
        for rings, table in zip(layers, position_keys):
            for ring, new in zip(rings, (k, v)):
                ring[lanes[:, None], :, at] = new.transpose(1, 2)
            window, added = rings if seats is None else [ring[lanes] for ring in rings], mask
            if shape.positions:
                by_row = torch.einsum("shtd,rhd->shtr", asking, table) * shape.dim**-0.5
                added = by_row.gather(-1, rows[:, None].expand(-1, shape.kv_heads, -1, -1))
                added = added if mask is None else added + mask
            x = torch.nn.functional.scaled_dot_product_attention(x, *window, attn_mask=added)
        positions[lanes] = (positions[lanes] + shape.pulse) % len(slots)
        return x

    result = turn([layer]).float().cpu().numpy()
    layers = [[ring.clone() for ring in layer] for _ in position_keys]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        turn(layers)
    seconds = seconds_per_call(graph.replay, lambda _: torch.cuda.synchronize(), calls=10, rounds=3)
    del graph, layers
    torch.cuda.empty_cache()
    return seconds, result
