"""Seconds and peak memory that `pulsify` takes on the CPU, for conformers of width 1024 and growing depth.

attention:  plain layers in a Python loop, with `jpulse.attention`.
chunk mask: the same, with attention spelled as a softmax under a mask of time by time.
nemotron:   `nemotron.transcribe`, from audio to tokens.

Each row has a process of its own, whose peak includes importing JAX. Weights are given as shapes.
`trace_s` is the further time to trace one step, before XLA compiles it.
"""

import concurrent.futures
import functools
import multiprocessing
import os
import resource
import time

import jax
import jax.numpy as jnp
from jax import lax

import jpulse
from benchmarks import common
from jpulse.models import nemotron

WIDTH, HEADS, TAPS, CHUNK, LEFT = 1024, 8, 9, 14, 5


def by_op(q, k, v):
    return jpulse.attention(q, k, v, left=LEFT, block=CHUNK)


def by_mask(q, k, v):
    chunks = jnp.arange(len(q)) // CHUNK
    back = chunks[:, None] - chunks[None]
    scores = jnp.einsum("thd,shd->hts", q, k) * q.shape[-1] ** -0.5
    shares = jax.nn.softmax(jnp.where((back >= 0) & (back <= LEFT), scores, -jnp.inf))
    return jnp.einsum("hts,shd->thd", shares, v)


def conformer(attend, layers, x):
    def norm(x, affine):
        return jax.nn.standardize(x) * affine[0] + affine[1]

    for w in layers:
        x += 0.5 * jax.nn.silu(norm(x, w["norms"][0]) @ w["up1"]) @ w["down1"]
        qkv = (norm(x, w["norms"][1]) @ w["qkv"]).reshape(len(x), 3, HEADS, -1)
        x += attend(qkv[:, 0], qkv[:, 1], qkv[:, 2]).reshape(x.shape) @ w["attended"]
        gated = jax.nn.glu(norm(x, w["norms"][2]) @ w["gated"])
        mixed = lax.conv_general_dilated(
            gated[None], w["taps"], (1,), [(TAPS - 1, 0)], None, None, ("NTC", "TIO", "NTC"), WIDTH
        )
        x += jax.nn.silu(norm(mixed[0], w["norms"][3])) @ w["mixed"]
        x += 0.5 * jax.nn.silu(norm(x, w["norms"][4]) @ w["up2"]) @ w["down2"]
        x = norm(x, w["norms"][5])
    return x


def plain_case(attend, layers):
    shapes = {
        "norms": (6, 2, WIDTH),
        "qkv": (WIDTH, 3 * WIDTH),
        "gated": (WIDTH, 2 * WIDTH),
        "taps": (TAPS, 1, WIDTH),
        **dict.fromkeys(("up1", "up2"), (WIDTH, 4 * WIDTH)),
        **dict.fromkeys(("down1", "down2"), (4 * WIDTH, WIDTH)),
        **dict.fromkeys(("attended", "mixed"), (WIDTH, WIDTH)),
    }
    weights = [{k: jax.ShapeDtypeStruct(s, jnp.float32) for k, s in shapes.items()} for _ in range(layers)]
    return functools.partial(conformer, attend), weights, jpulse.Pulse((CHUNK, WIDTH))


def nemotron_case(layers):
    config = nemotron.Config(layers=layers)
    weights = jax.eval_shape(functools.partial(nemotron.random_params, config=config), jax.random.key(0))
    return nemotron.transcribe, weights, jpulse.Pulse((CHUNK * config.samples_per_frame,))


MODELS = {
    "attention": functools.partial(plain_case, by_op),
    "chunk mask": functools.partial(plain_case, by_mask),
    "nemotron": nemotron_case,
}


def measure(model, layers):
    function, weights, pulse = MODELS[model](layers)
    start = time.perf_counter()
    stream = jpulse.pulsify(function, weights, pulse)
    converted = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB.
    chunk = jax.ShapeDtypeStruct(pulse.shape, pulse.dtype)
    _, out = jax.eval_shape(stream.step, jax.eval_shape(stream.init), weights, chunk)
    assert len(out.data) == CHUNK and stream.outputs.delay == 0, stream.outputs
    return {
        "model": model,
        "layers": layers,
        "pulsify_s": round(converted - start, 2),
        "peak_gb": round(peak / 1e9, 2),
        "trace_s": round(time.perf_counter() - converted, 2),
    }


def main():
    options = common.arguments(__doc__).parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    rows = []
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for model in MODELS:
            for layers in (1,) if options.quick else (6, 12, 24, 48):
                rows.append(fresh.submit(measure, model, layers).result())
                print(", ".join(f"{key} {value}" for key, value in rows[-1].items()), flush=True)
                common.save(options.out, "conversion", rows)


if __name__ == "__main__":
    main()
