"""How many Mimi streams one `Pool` holds in real time: float32 NumPy audio in, codes and audio out.

Every 80 ms of audio, each stream writes a frame, the pool turns and each stream reads. Streams end, drain and
are replaced at a rate that makes them last 20 s on average. A load is held if the 99th percentile is under
80 ms: `turn` is the pool's turn, and `cycle` adds `Pool.write`, `Pool.read`, opens and closes, in the same
thread. A turn is several overlapping batches of one compiled size. The greatest load that holds is found
by bisection. At each load, one stream that joins in a used lane is checked against the whole-signal
functions. The weights are random.
"""

import bisect
import concurrent.futures
import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import common
from benchmarks.mimi import CHECKED_FRAMES, FRAMES_TO_FILL_WINDOW, PRECISIONS, check
from jpulse.models import mimi

BUDGET_MS, MEAN_LIFE = 80, 250
LANES = {"bf16": 5632, "tf32": 2560, "f32": 2560}  # What fits in the share of an H100 that JAX takes.


def build(params, precision, lanes, batch):
    dtype, products, *_ = PRECISIONS[precision]

    def codec(params, audio):
        codes = mimi.encode(params, audio.astype(dtype))
        return codes, mimi.decode(params, codes).astype(jnp.float32)

    params = jax.device_put(jax.tree.map(lambda x: x.astype(dtype), params))
    with jax.default_matmul_precision(products):
        stream = jpulse.pulsify(codec, params, jpulse.Pulse((mimi.FRAME,)))
        return jpulse.Pool(stream, params, lanes=lanes, seat_counts=[batch])


class Crowd:
    """The clients of a pool."""

    def __init__(self, pool):
        self.pool, self.talking, self.leaving, self.departures = pool, [], [], 0
        self.rng = np.random.default_rng(0)
        self.frames = self.rng.standard_normal((pool.lanes, mimi.FRAME), np.float32)

    def shrink(self, size):
        while len(self.talking) + len(self.leaving) > size:
            (self.leaving or self.talking).pop().close()

    def cycle(self, size):
        """One frame for `size` streams. Gives the milliseconds of the turn and of the whole."""
        start = time.perf_counter()
        self.talking += [self.pool.open() for _ in range(size - len(self.talking) - len(self.leaving))]
        self.pool.write(self.talking, self.frames[: len(self.talking)])
        for _ in range(self.rng.binomial(len(self.talking), 1 / MEAN_LIFE)):
            self.leaving.append(self.talking.pop(self.rng.integers(len(self.talking))))
            self.leaving[-1].end()
        before = time.perf_counter()
        stepped = self.pool.turn()
        after = time.perf_counter()
        assert stepped >= size
        self.pool.read(self.talking + self.leaving)
        for handle in [handle for handle in self.leaving if handle.done]:
            self.leaving.remove(handle)
            handle.close()
            self.departures += 1
        return 1e3 * (after - before), 1e3 * (time.perf_counter() - start)

    def visit(self, size, audio):
        """The codes and audio of a stream that takes another's lane in a crowd of `size`."""
        self.shrink(size - 1)
        with self.pool.open() as guest:
            guest.write(audio)
            for _ in range(len(audio) // mimi.FRAME):
                self.cycle(size - 1)
            return guest.read()


def main():
    parser = common.arguments(__doc__)
    parser.add_argument("--precision", choices=PRECISIONS, help="default: bf16")
    parser.add_argument("--lanes", type=int, help="the greatest load to try")
    parser.add_argument(
        "--batch", type=int, help="seats in a batch, and the step between loads (default: 512)"
    )
    parser.add_argument("--turns", type=int, help="timed turns at a load (default: 200)")
    options = parser.parse_args()
    precision = options.precision or ("f32" if options.quick else "bf16")
    batch = options.batch or (1 if options.quick else 512)
    lanes = options.lanes or (2 if options.quick else LANES[precision])
    turns = options.turns or (2 if options.quick else 200)
    *_, most_error, least_equal = PRECISIONS[precision]

    params = jax.device_get(mimi.random_params(jax.random.key(0)))
    audio = np.random.default_rng(1).standard_normal(CHECKED_FRAMES * mimi.FRAME, np.float32)
    start = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(1) as threads:  # The reference compiles meanwhile.
        threads.submit(check, params, audio, np.zeros((CHECKED_FRAMES, 8), np.int32), audio)
        crowd = Crowd(build(params, precision, lanes, batch))
    facts = {"lanes": lanes, "batch": batch, "start_up_seconds": round(time.perf_counter() - start, 1)}
    print(facts, flush=True)

    rows, held = [], {}
    for _ in range(0 if options.quick else FRAMES_TO_FILL_WINDOW):
        crowd.cycle(lanes)

    def measure(size, name):
        """Times a load, for only as long as it may yet hold."""
        guest, crowd.departures = crowd.visit(size, audio), 0
        times = {"turn": [], "cycle": []}
        while len(times[name]) < turns and np.sum(np.array(times[name]) >= BUDGET_MS) <= turns // 100 + 1:
            for listed, ms in zip(times.values(), crowd.cycle(size)):
                listed.append(ms)
        row = {"precision": precision, "streams": size, "turns": len(times[name])}
        for part, listed in times.items():
            row[f"{part}_median_ms"], row[f"{part}_p99_ms"] = (
                np.percentile(listed, [50, 99]).round(2).tolist()
            )
        equal, error = check(params, audio, *guest)
        row |= {"departures": crowd.departures, "codes_equal": equal, "audio_error": float(f"{error:.2g}")}
        rows.append(row | {"correct": equal >= least_equal and error <= most_error})
        print(rows[-1], flush=True)
        return row

    def misses(size, name):
        row = next((x for x in rows if x["streams"] == size and x["turns"] == turns), None) or measure(
            size, name
        )
        if row[f"{name}_p99_ms"] < BUDGET_MS:
            held[name] = size
        common.save(options.out, f"pool_{precision}", rows, **facts, streams_held=held)
        return held.get(name) != size

    for name in ("turn", "cycle"):
        loads = range(batch, held.get("turn", lanes) + 1, batch)
        bisect.bisect_left(loads, True, key=functools.partial(misses, name=name))
    print("streams held:", held)
    if not all(row["correct"] for row in rows):
        sys.exit("a stream differs from the whole-signal result")


if __name__ == "__main__":
    main()
