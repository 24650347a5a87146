"""The conformer layers as a streaming step written by hand in plain JAX, on the same weights as jpulse's.

"shift" moves its key and value caches along each turn, and "ring" overwrites their oldest frames.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def dense(layer, x):
    return x @ layer["weight"] + layer["bias"]


def normalise(layer, x):
    unit = jax.nn.standardize(x.astype(jnp.float32), algorithm="stable", epsilon=1e-5)
    return (unit * layer["weight"] + layer["bias"]).astype(x.dtype)


def half_feed_forward(weights, x):
    return 0.5 * dense(weights["down"], jax.nn.silu(dense(weights["up"], normalise(weights["norm"], x))))


def products_alone(layers, x):
    """Only the products with the weights, which no way of streaming can avoid."""
    for layer in layers:
        for block, first, second in (
            ("first", "up", "down"),
            ("attention", "qkv", "out"),
            ("convolution", "gated", "out"),
            ("second", "up", "down"),
        ):
            widen, narrow = layer[block][first]["weight"], layer[block][second]["weight"]
            # The barrier keeps XLA from dropping the columns that the slice leaves out.
            x = lax.optimization_barrier(x @ widen)[..., : len(narrow)] @ narrow
    return x


@dataclasses.dataclass(frozen=True)
class ByHand:
    config: object
    cache: str
    lanes: int
    chunk: int

    @property
    def window(self):
        return (self.config.context // self.chunk + 1) * self.chunk

    def prepare(self, params):
        """Each layer's weights, and its projected positions `[heads, distance, dim]`."""
        width, heads = self.config.width, self.config.heads
        angles = np.outer(np.arange(1 - self.chunk, self.window), 1e4 ** -(np.arange(0, width, 2) / width))
        table = np.exp(1j * (np.pi / 2 - angles)).view(np.float64)  # sin, cos, sin, cos, ...

        def keys(weight):
            return (jnp.asarray(table, weight.dtype) @ weight).reshape(len(table), heads, -1).swapaxes(0, 1)

        return [(layer, keys(layer["attention"]["position"]["weight"])) for layer in params.layers]

    def init(self, dtype):
        config = self.config
        cache = (self.lanes, config.heads, self.window, config.width // config.heads)
        shapes = (cache, cache, (self.lanes, config.taps - 1, config.width))
        layers = [tuple(jnp.zeros(shape, dtype) for shape in shapes) for _ in range(config.layers)]
        return jnp.zeros(self.lanes, jnp.int32), layers

    def step(self, state, prepared, x):
        """`x` is `[lanes, chunk, width]`. Each lane counts its own frames, as a server's would."""
        (seen, caches), updated = state, []
        for (weights, position_keys), cache in zip(prepared, caches):
            cache, x = self._layer(weights, position_keys, cache, seen, x)
            updated.append(cache)
        return (seen + self.chunk, updated), x

    @functools.partial(jax.jit, static_argnums=0)
    def _layer(self, weights, position_keys, cache, seen, x):
        keys, values, taps = cache
        x += half_feed_forward(weights["first"], x)
        keys, values, y = self._attend(weights["attention"], position_keys, keys, values, seen, x)
        x += y
        taps, y = self._convolve(weights["convolution"], taps, x)
        x += y
        x += half_feed_forward(weights["second"], x)
        return (keys, values, taps), normalise(weights["norm"], x)

    def _attend(self, weights, position_keys, keys, values, seen, x):
        qkv = dense(weights["qkv"], normalise(weights["norm"], x))
        q, k, v = jnp.einsum("ntphd->pnhtd", qkv.reshape(self.lanes, self.chunk, 3, self.config.heads, -1))
        keys, values = self._write(keys, k, seen), self._write(values, v, seen)
        newest = self.window - 1 if self.cache == "shift" else seen[:, None] + self.chunk - 1
        age = jnp.broadcast_to((newest - jnp.arange(self.window)) % self.window, (self.lanes, self.window))

        by_distance = jnp.einsum("nhtd,hrd->nhtr", q + weights["position_bias"][:, None], position_keys)
        distance = age[:, None, None] + jnp.arange(self.chunk)[:, None]
        scores = jnp.take_along_axis(by_distance, distance, -1, mode="promise_in_bounds") + jnp.einsum(
            "nhtd,nhwd->nhtw", q + weights["content_bias"][:, None], keys, preferred_element_type=jnp.float32
        )
        exists = (age < seen[:, None] + self.chunk)[:, None, None]
        shares = jax.nn.softmax(jnp.where(exists, scores * q.shape[-1] ** -0.5, -jnp.inf))
        y = jnp.einsum("nhtw,nhwd->nthd", shares.astype(x.dtype), values)
        return keys, values, dense(weights["out"], y.reshape(x.shape))

    def _write(self, cache, new, seen):
        if self.cache == "shift":
            return jnp.concatenate([cache[:, :, self.chunk :], new], axis=2)
        corners = jnp.stack([jnp.arange(self.lanes), seen % self.window], axis=1)
        axes = lax.ScatterDimensionNumbers((1, 2, 3), (0,), (0, 2))
        return lax.scatter(cache, corners, new, axes, unique_indices=True, mode="promise_in_bounds")

    def _convolve(self, weights, taps, x):
        taps = jnp.concatenate([taps, jax.nn.glu(dense(weights["gated"], normalise(weights["norm"], x)))], 1)
        kernel = weights["depthwise"]["weight"]
        y = sum((taps[:, i : i + self.chunk] * w for i, w in enumerate(kernel)), weights["depthwise"]["bias"])
        return taps[:, self.chunk :], dense(weights["out"], jax.nn.silu(normalise(weights["inner_norm"], y)))
