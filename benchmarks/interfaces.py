"""Every way to call a stream, on the models of `untuned`, at JAX's default precision.

Times are µs for a step, with prepared weights. State is donated, except in "plain".

one stream:  `step` under jit, and plain.
lanes:       `vmap(step)`; `lanes.step` with half of the lanes seated, by default and with the XLA twins;
             a `Pool`'s turn, alone and with the writes and reads: together, and handle by handle.
first call:  seconds for `pulsify`, and to compile a step, with no cache and the machine to itself.

`error` is the worst interface's distance from the whole-signal function, relative to its norm. `state_share`
is a lane's bytes over those of the history that the model needs and one pulse. `scratch_share` is a donated
turn's temporary memory over the state of its lanes.
"""

import functools
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import common, untuned, workers
from jpulse._lanes.structure import size_in_bytes

FEW_LANES, CHECKED_STEPS = 3, 24
TOLERANCE = 0.02


def clocked(function, *args, **options):
    start = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start


def distance(got, want):
    got, want = np.float32(got), np.float32(want)
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def microseconds(call):
    """Takes as many calls as fit in about 20 ms for a round."""
    once = common.seconds_per_call(call, jax.block_until_ready, calls=1, rounds=1)
    calls = int(np.clip(0.02 / once, 1, 100))
    return round(1e6 * common.seconds_per_call(call, jax.block_until_ready, calls=calls), 1)


class Case:
    """A model's stream, a signal, and the whole-signal result."""

    def __init__(self, name):
        self.model = model = untuned.MODELS[name][0]()
        self.params = jax.device_put(model.params)
        self.stream = jpulse.pulsify(model.function, self.params, model.pulse)
        self.prepared = self.stream.prepare(self.params)
        shape = (CHECKED_STEPS, *model.pulse.shape)
        self.chunks = np.random.default_rng(1).standard_normal(shape).astype(model.pulse.dtype)
        self.want, self.errors = (
            np.asarray(jax.jit(model.function)(self.params, np.concatenate(self.chunks))),
            [],
        )

    def check(self, advance):
        """`advance` takes a stream's next chunk and gives its output."""
        got = np.concatenate([advance(chunk) for chunk in self.chunks])
        self.errors.append(distance(got, self.want[: len(got)]))

    def stepper(self, step, init, rows=(), **options):
        """Compiles a step, and returns what checks and times it. Each of `rows` gets the same signal."""
        spread = lambda chunk: jax.device_put(np.broadcast_to(chunk, (*rows, *chunk.shape)))
        jax.block_until_ready(step(init(), self.prepared, spread(self.chunks[0]), **options))

        def measure():
            state, piece = init(), None

            def call():
                nonlocal state
                state, out = step(state, self.prepared, piece, **options)
                return out.data

            def advance(chunk):
                nonlocal piece
                piece = spread(chunk)
                return np.asarray(call())[(-1,) * len(rows)]

            self.check(advance)
            return microseconds(call)

        return measure


def first_call(name):
    """In a worker: waits for its turn, and reports."""
    model, uncached = untuned.MODELS[name][0](), {"xla_gpu_per_fusion_autotune_cache_dir": ""}
    params = jax.device_put(model.params)
    workers.wait_for_turn()
    stream, converting = clocked(jpulse.pulsify, model.function, params, model.pulse)
    step, x = jax.jit(stream.step, compiler_options=uncached), np.zeros(model.pulse.shape, model.pulse.dtype)
    _, compiling = clocked(lambda: jax.block_until_ready(step(stream.init(), params, x)))
    workers.report(model=name, pulsify_s=round(converting, 2), compile_s=round(compiling, 2))
    workers.wait_for_turn()


def one_stream(name):
    """The same for the ways to run one stream."""
    case = Case(name)
    model, stream = case.model, case.stream
    step = jax.jit(stream.step, donate_argnums=0)
    steps = {"step": case.stepper(step, stream.init), "plain": case.stepper(stream.step, stream.init)}
    workers.wait_for_turn()
    row = {f"{key}_us": measure() for key, measure in steps.items()}
    needed = (model.history + model.fresh) * model.pulse.dtype.itemsize
    row |= {"state_share": round(size_in_bytes(stream.init()) / needed, 3), "error": max(case.errors)}
    workers.report(model=name, lanes=1, **row)
    workers.wait_for_turn()


def many_streams(name, n):
    """The same for `n` lanes."""
    case = Case(name)
    model, stream = case.model, case.stream
    twin = jpulse.pulsify(model.function, case.params, model.pulse, implementation="xla")
    donating = functools.partial(jax.jit, donate_argnums=0)
    seats = jnp.asarray(np.random.default_rng(0).permutation(2 * n)[:n], jnp.int32)
    lanes, pieces = stream.lanes(2 * n), jax.ShapeDtypeStruct((n, *model.pulse.shape), model.pulse.dtype)
    state = jax.eval_shape(lanes.init)
    seated = donating(lanes.step).lower(state, case.prepared, pieces, seats=seats).compile()
    steps = {
        "vmap": case.stepper(donating(jax.vmap(stream.step, (0, None, 0))), stream.lanes(n).init, (n,)),
        "seated": case.stepper(seated, lanes.init, (n,), seats=seats),
        "twin": case.stepper(donating(twin.lanes(2 * n).step), lanes.init, (n,), seats=seats),
    }
    pool, batch = jpulse.Pool(stream, case.params, lanes=n, seat_counts=[n]), np.stack([case.chunks[0]] * n)
    handles, turns = [pool.open() for _ in range(n)], []

    def together(chunks):
        pool.write(handles, chunks)
        turns.append(clocked(pool.turn)[1])
        return pool.read(handles).data

    def by_handle():
        for handle, chunk in zip(handles, batch):
            handle.write(chunk)
        pool.turn()
        for handle in handles:
            handle.read()

    case.check(lambda chunk: together(np.broadcast_to(chunk, batch.shape))[-1])
    workers.wait_for_turn()
    row = {f"{key}_us": measure() for key, measure in steps.items()}
    turns.clear()
    row["pool_together_us"] = microseconds(lambda: together(batch))
    row["pool_turn_us"] = round(1e6 * statistics.median(turns), 1)
    row["pool_by_handle_us"] = microseconds(by_handle)
    row["scratch_share"] = round(seated.memory_analysis().temp_size_in_bytes / size_in_bytes(state), 3)
    workers.report(model=name, lanes=n, **row, error=max(case.errors))
    workers.wait_for_turn()


def main():
    parser = common.arguments(__doc__)
    parser.add_argument("--only", default="", help="time the models whose names contain this")
    options = parser.parse_args()
    workers.share_device()
    names = [name for name in untuned.MODELS if options.only in name][: 1 if options.quick else None]
    on_cpu, jobs = jax.default_backend() == "cpu", [("first_call", {"name": name}) for name in names[1::3]]
    for name in names:
        many = untuned.MODELS[name][1] // (10 if on_cpu else 1)
        jobs += [("one_stream", {"name": name})]
        jobs += [("many_streams", {"name": name, "n": n}) for n in (FEW_LANES, many)[: 2 - options.quick]]
    rows, name = [], f"interfaces_{jax.default_backend()}"
    for row in workers.in_turn("benchmarks.interfaces", jobs):
        workers.show(row)
        rows.append(row)
        common.save(options.out, name, rows)
    if len(rows) < len(jobs) or not all(row.get("error", 0) < TOLERANCE for row in rows):
        sys.exit(f"a case failed, or has an error above {TOLERANCE}")


if __name__ == "__main__":
    main()
