"""Wide steps, on the models of `untuned` converted at a pulse of one frame.

run:      ms for `stream.run` and its gradient, beside the whole-signal function's, and `run`'s working
    memory.
backlog:  ms for a `Pool` to clear 1,000 pulses of one stream, by single steps and with `pulse_counts=(1,
    64)`.

`error` is the worst distance from the whole-signal function, relative to its norm.
"""

import dataclasses
import functools
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import common, untuned, workers
from benchmarks.interfaces import TOLERANCE, clocked, distance, microseconds

BACKLOG = 1000


def converted(name, frames):
    model = untuned.MODELS[name][0]()
    params, pulse = (
        jax.device_put(model.params),
        dataclasses.replace(model.pulse, shape=(1, model.pulse.shape[1])),
    )
    signal = np.random.default_rng(1).standard_normal((frames, pulse.shape[1])).astype(pulse.dtype)
    return jax.jit(model.function), jpulse.pulsify(model.function, params, pulse), params, signal


def run(name, frames, gradient):
    """In a worker: waits for its turn, and reports."""
    whole, stream, params, signal = converted(name, frames)
    functions, signal = {"run": stream.run, "whole": whole}, jax.device_put(signal)
    if gradient:
        loss = lambda f, params, x: jnp.square(f(params, x).astype("float32")).mean(1).sum()
        functions = {key: jax.jit(jax.grad(functools.partial(loss, f))) for key, f in functions.items()}
    flat = lambda tree: np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])
    row = {"error": distance(*(flat(function(params, signal)) for function in functions.values()))}
    if not gradient:
        row["scratch_mb"] = (
            jax.jit(stream.run).lower(params, signal).compile().memory_analysis().temp_size_in_bytes / 1e6
        )
    workers.wait_for_turn()
    row |= {
        f"{key}_ms": microseconds(functools.partial(f, params, signal)) / 1e3 for key, f in functions.items()
    }
    work = "gradient" if gradient else "run"
    workers.report(model=name, work=work, frames=frames, **row, ratio=row["run_ms"] / row["whole_ms"])
    workers.wait_for_turn()


def backlog(name):
    """The same for a pool."""
    whole, stream, params, signal = converted(name, BACKLOG)
    pools = {"single": (1,), "wide": (1, 64)}
    pools = {key: jpulse.Pool(stream, params, lanes=1, pulse_counts=counts) for key, counts in pools.items()}
    want, errors = np.asarray(whole(params, signal)), []

    def clear(pool):
        with pool.open() as handle:
            handle.write(signal)
            _, seconds = clocked(lambda: sum(iter(pool.turn, 0)))
            errors.append(distance(handle.read(), want))
        return 1e3 * seconds

    workers.wait_for_turn()
    row = {f"{key}_ms": statistics.median(clear(pool) for _ in range(3)) for key, pool in pools.items()}
    workers.report(
        model=name, work="backlog", error=max(errors), **row, lead=row["single_ms"] / row["wide_ms"]
    )
    workers.wait_for_turn()


def main():
    parser = common.arguments(__doc__)
    parser.add_argument("--only", default="", help="time the models whose names contain this")
    options = parser.parse_args()
    workers.share_device()
    names = [name for name in untuned.MODELS if options.only in name][: 1 if options.quick else None]
    lengths = (64,) if options.quick else (2048, 8192) if jax.default_backend() == "cpu" else (2048, 65536)
    jobs = [
        ("run", {"name": name, "frames": frames, "gradient": False}) for name in names for frames in lengths
    ]
    jobs += [("run", {"name": name, "frames": lengths[0], "gradient": True}) for name in names]
    jobs += [("backlog", {"name": name}) for name in names]
    rows = []
    for row in workers.in_turn("benchmarks.wide", jobs):
        workers.show(row)
        rows.append(row)
        common.save(options.out, f"wide_{jax.default_backend()}", rows)
    if len(rows) < len(jobs) or not all(row["error"] < TOLERANCE for row in rows):
        sys.exit(f"a case failed, or has an error above {TOLERANCE}")


if __name__ == "__main__":
    main()
