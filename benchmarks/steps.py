"""Microseconds for a step of each model of `kinds`, through `lanes.step` with prepared weights.

latency:  from the call to its result.
host:     until the call returns, on an idle device.
queued:   a step's share of many in a row.
weights:  the time that it takes to read them once, which no step can beat.

`error` is the last lane's distance from the whole-signal function, relative to its norm.
"""

import pathlib
import sys

import jax
import numpy as np

import jpulse
from benchmarks import common, kinds, workers

CHECKED_STEPS = 12
TOLERANCE = 0.06  # Rounding to bfloat16 gives a few hundredths.


def time_case(name, lanes, version):
    """In a worker: compiles, waits for its turn, and reports."""
    model = kinds.MODELS[name][0]()
    params = model.params()
    stream = jpulse.pulsify(model.function, params, model.pulse)
    served, prepared = stream.lanes(lanes), stream.prepare(params)
    shape = CHECKED_STEPS, lanes, *model.pulse.shape
    chunks = np.random.default_rng(1).standard_normal(shape, np.float32).astype(model.pulse.dtype)
    step, state, outputs = jax.jit(served.step, donate_argnums=0), served.init(), []
    for chunk in jax.device_put(list(chunks)):
        state, out = step(state, prepared, chunk)
        outputs.append(np.float32(out.data)[-1])
    # Tuning a program that runs once would take longer than all the timings.
    whole = jax.jit(model.function, compiler_options={"xla_gpu_autotune_level": 0})
    want = np.float32(whole(params, np.concatenate(chunks[:, -1])))
    error = np.linalg.norm(np.concatenate(outputs) - want) / np.linalg.norm(want)
    workers.wait_for_turn()
    seconds = common.times_of_step(step, state, prepared, chunk)
    workers.report(
        model=name,
        lanes=lanes,
        version=version,
        **{f"{key}_us": round(1e6 * x, 1) for key, x in seconds.items()},
        weight_bytes=sum(x.nbytes for x in jax.tree.leaves(params)),
        arrays=len(jax.tree.leaves([prepared, state])),
        error=float(error),
    )
    workers.wait_for_turn()


def main():
    parser = common.arguments(__doc__)
    parser.add_argument("--only", default="", help="time the models whose names contain this")
    parser.add_argument("--baseline", type=pathlib.Path, help="also time the jpulse in this checkout")
    options = parser.parse_args()
    workers.share_device()
    cases = [(name, n) for name, (_, counts) in kinds.MODELS.items() if options.only in name for n in counts]
    cases = [("GRUs", 1)] if options.quick else cases
    versions = {"current": None} | ({"baseline": str(options.baseline)} if options.baseline else {})
    jobs = [
        ("time_case", {"name": name, "lanes": n, "version": version, "library": library})
        for name, n in cases
        for version, library in versions.items()
    ]
    rows = []
    for row in workers.in_turn("benchmarks.steps", jobs):
        workers.show(row)
        rows.append(row)
    bandwidth = common.copy_bandwidth(2**20 if options.quick else 2**29)
    for row in rows:
        row["weights_us"] = round(1e6 * row.pop("weight_bytes") / bandwidth, 1)
    common.save(options.out, f"steps_{jax.default_backend()}", rows)
    if len(rows) < len(jobs) or not all(row["error"] < TOLERANCE for row in rows):
        sys.exit(f"a case failed, or has an error above {TOLERANCE}")


if __name__ == "__main__":
    main()
