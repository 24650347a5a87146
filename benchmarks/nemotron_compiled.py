"""The conformer layers as a step in PyTorch, with static rings, `torch.compile` and one CUDA graph."""

import jax
import numpy as np
import torch
from torch.nn import functional

from benchmarks.nemotron_by_hand import ByHand


def dense(layer, x):
    return functional.linear(x, layer["weight"], layer["bias"])


def normalise(layer, x):
    return functional.layer_norm(x, x.shape[-1:], layer["weight"], layer["bias"])


def half_feed_forward(weights, x):
    return 0.5 * dense(weights["down"], functional.silu(dense(weights["up"], normalise(weights["norm"], x))))


def attend(weights, position_keys, keys, values, seen, x):
    (lanes, heads, window, dim), frames = keys.shape, x.shape[1]
    count = lambda n: torch.arange(n, device=x.device)
    q, k, v = (
        dense(weights["qkv"], normalise(weights["norm"], x)).view(lanes, frames, 3, heads, dim).unbind(2)
    )
    places = count(lanes)[:, None], slice(None), (seen[:, None] + count(frames)) % window
    keys[places], values[places] = k, v
    age = (seen[:, None] + frames - 1 - count(window)).remainder(window).view(lanes, 1, 1, window)
    by_content = torch.einsum("nthd,nhwd->nhtw", q + weights["content_bias"], keys)
    by_distance = torch.einsum("nthd,hrd->nhtr", q + weights["position_bias"], position_keys)
    scores = by_content + by_distance.gather(3, (age + count(frames)[:, None]).expand_as(by_content))
    exists = age < (seen + frames).view(lanes, 1, 1, 1)
    shares = torch.where(exists, scores.float() * dim**-0.5, -torch.inf).softmax(3).to(x.dtype)
    return dense(weights["out"], torch.einsum("nhtw,nhwd->nthd", shares, values).reshape(x.shape))


def convolve(weights, past, x):
    window = torch.cat([past, functional.glu(dense(weights["gated"], normalise(weights["norm"], x)))], 1)
    past.copy_(window[:, x.shape[1] :])
    terms = (window[:, i : i + x.shape[1]] * tap for i, tap in enumerate(weights["depthwise"]["weight"]))
    y = sum(terms, weights["depthwise"]["bias"])
    return dense(weights["out"], functional.silu(normalise(weights["inner_norm"], y)))


def layer(weights, position_keys, keys, values, past, seen, x):
    x = x + half_feed_forward(weights["first"], x)
    x = x + attend(weights["attention"], position_keys, keys, values, seen, x)
    x = x + convolve(weights["convolution"], past, x)
    return normalise(weights["norm"], x + half_feed_forward(weights["second"], x))


class Compiled:
    """Holds its state. `step` reads the tensor `x`, and leaves its result in `y`."""

    def __init__(self, params, lanes, chunk):
        device, hand = (
            "cuda" if torch.cuda.is_available() else "cpu",
            ByHand(params.config, "ring", lanes, chunk),
        )
        self.tensor = lambda x: torch.from_numpy(np.float32(x)).to(device, torch.bfloat16)

        def moved(path, x):
            is_matrix = x.ndim == 2 and getattr(path[-1], "key", None) == "weight"
            return self.tensor(x).T.contiguous() if is_matrix else self.tensor(x)

        caches = jax.eval_shape(lambda: hand.init("bfloat16"))[1]
        zeros = lambda x: torch.zeros(x.shape, dtype=torch.bfloat16, device=device)
        self._weights, self._caches = (
            jax.tree.map_with_path(moved, hand.prepare(params)),
            jax.tree.map(zeros, caches),
        )
        self._seen = torch.zeros(lanes, dtype=torch.long, device=device)
        self.x = self.tensor(np.zeros((lanes, chunk, params.config.width)))
        self._layer, self.step, self.wait = layer, self._advance, lambda *_: None
        if device == "cuda":
            self._layer, graph = torch.compile(layer, fullgraph=True), torch.cuda.CUDAGraph()
            for _ in range(2):
                self._advance()
            with torch.cuda.graph(graph):
                self._advance()
            self.step, self.wait = graph.replay, lambda *_: torch.cuda.synchronize()
            for state in (self._seen, *jax.tree.leaves(self._caches)):
                state.zero_()

    @torch.no_grad()
    def _advance(self):
        self.y = self.x
        for weights, cache in zip(self._weights, self._caches):
            self.y = self._layer(*weights, *cache, self._seen, self.y)
        self._seen += self.x.shape[1]
