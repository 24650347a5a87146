"""Milliseconds for one turn of Nemotron in bfloat16, with seeded weights and inputs on the device.

layers:           the conformer alone: jpulse, steps written by hand in JAX, and the weight products alone.
encoder:          from log-mel frames: jpulse and transformers.
audio to tokens:  jpulse's whole step, when no frame emits a token and when every frame emits the most.

`error` is a stream's distance from the whole-signal function, relative to its norm, in the last lane.
All programs are compiled at once; then they are timed one by one.
"""

import concurrent.futures
import dataclasses
import functools
import pathlib
import sys
import time
import traceback
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import common
from benchmarks import nemotron_workers as workers
from benchmarks.nemotron_by_hand import ByHand, products_alone
from jpulse.models import nemotron

CASES = [(1, 2), (64, 2), (1024, 2), (256, 14)]  # Lanes, and frames in a chunk.
DTYPE = jnp.bfloat16
TOLERANCE = 0.1  # Rounding to bfloat16 gives a few hundredths, and a lost history about a half.


@dataclasses.dataclass
class Stepper:
    """One way to take a turn: `state, y = step(state, prepare(params), x)`, for all lanes."""

    init: Callable
    prepare: Callable
    step: Callable


def converted(function, shapes, pulse, lanes):
    stream = jpulse.pulsify(function, shapes, pulse)
    assert stream.outputs.delay == 0, stream.outputs
    served = stream.lanes(lanes)

    def step(state, prepared, x):
        state, out = served.step(state, prepared, x)
        return state, out.data

    return Stepper(served.init, stream.prepare, step)


def by_hand(cache, config, lanes, chunk):
    hand = ByHand(config, cache, lanes, chunk)
    return Stepper(lambda: hand.init(DTYPE), hand.prepare, hand.step)


def with_blank_bias(params, bias):
    head = params.decoder["head"]
    head = head | {"bias": head["bias"].at[params.config.blank].set(bias)}
    return dataclasses.replace(params, decoder=params.decoder | {"head": head})


def time_case(sizes, lanes, chunk):
    """In a worker: compiles every method for one case, waits for its turn, and times them."""
    config = nemotron.Config(**sizes, hidden=4 * sizes["width"])
    draw = functools.partial(nemotron.random_params, jax.random.key(0), config, dtype=DTYPE)
    shapes, steps = jax.eval_shape(draw), config.context // chunk + 2
    threads = concurrent.futures.ThreadPoolExecutor(max_workers=16)
    params = threads.submit(draw)

    def layers(params, x):
        return nemotron.conformer(params, x, chunk - 1)

    def encoder(params, features):
        return layers(params, nemotron.subsample(params, features))

    def tokens(params, audio):
        return nemotron.transcribe(params, audio, chunk - 1)

    def get_ready(work, function, pulse, method, stepper=None):
        """Compiles one method, and returns a function that times it."""
        start = time.perf_counter()
        stepper = stepper or converted(function, shapes, pulse, lanes)
        x = jax.ShapeDtypeStruct((lanes, *pulse.shape), pulse.dtype)
        example = jax.eval_shape(stepper.init), jax.eval_shape(stepper.prepare, shapes), x
        step = jax.jit(stepper.step, donate_argnums=0).lower(*example).compile()
        init = jax.jit(stepper.init).lower().compile()
        row = {"lanes": lanes, "chunk": chunk, "work": work, "method": method}
        ready_s = time.perf_counter() - start

        signal = jax.random.normal(jax.random.key(1), (steps * x.size,), x.dtype).reshape(steps, *x.shape)
        pieces, last_lane = list(signal), jnp.concatenate(signal[:, -1])
        variants = {method: params.result()}
        if function is tokens:
            biases = {"no tokens": 1e4, "most tokens": -1e4}
            variants = {
                f"{method}, {name}": with_blank_bias(params.result(), b) for name, b in biases.items()
            }
        runs = [
            (name, stepper.prepare(weights), np.float32(function(weights, last_lane)) if function else None)
            for name, weights in variants.items()
        ]
        jax.block_until_ready((runs, pieces))

        def measure():
            for name, prepared, want in runs:
                # Filling the windows doubles as the check.
                state, outputs = init(), []
                for piece in pieces:
                    state, y = step(state, prepared, piece)
                    outputs.append(np.asarray(y)[-1].astype(np.float32))
                got, facts = np.concatenate(outputs), {}
                if function is tokens:
                    # Near ties make the tokens themselves differ in bfloat16, so compare where they are.
                    got, want = got != config.blank, want[: len(got)] != config.blank
                    facts = {
                        "tokens_per_frame": float(got.sum(1).mean()),
                        "error": float(np.mean(got != want)),
                    }
                elif function:
                    facts = {"error": float(np.linalg.norm(got - want[: len(got)]) / np.linalg.norm(got))}
                seconds = common.seconds_per_step(step, state, prepared, pieces[-1], calls=5)
                workers.report(**row | {"method": name}, ms=1e3 * seconds, **facts, ready_s=ready_s)

        return measure

    frames = jpulse.Pulse((chunk, config.width), DTYPE)
    features = jpulse.Pulse((chunk * config.samples_per_frame // config.hop, config.mel_bins), DTYPE)
    products = Stepper(tuple, lambda params: params.layers, lambda state, w, x: (state, products_alone(w, x)))
    pending = [
        threads.submit(get_ready, *method)
        for method in (
            ("layers", layers, frames, "jpulse"),
            ("layers", layers, frames, "JAX shift", by_hand("shift", config, lanes, chunk)),
            ("layers", layers, frames, "JAX ring", by_hand("ring", config, lanes, chunk)),
            ("layers", None, frames, "weight products alone", products),
            ("encoder", encoder, features, "jpulse"),
            ("audio to tokens", tokens, jpulse.Pulse((chunk * config.samples_per_frame,)), "jpulse"),
        )
    ]
    concurrent.futures.wait(pending)
    workers.wait_for_turn()
    failures = [future.exception() for future in pending if future.exception()]
    for failure in failures:
        traceback.print_exception(failure)
    for future in pending:
        if not future.exception():
            future.result()()
    sys.exit(bool(failures))


def main():
    parser = common.arguments(__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with torch and transformers")
    parser.add_argument("--wait-for", type=pathlib.Path, help="start timing only once this file exists")
    options = parser.parse_args()
    sizes, cases = (workers.QUICK_SIZE, [(2, 14)]) if options.quick else (workers.FULL_SIZE, CASES)
    workers.share_device()

    start = time.perf_counter()
    team = [
        workers.Worker("benchmarks.nemotron", "time_case", sizes=sizes, lanes=n, chunk=t) for n, t in cases
    ]
    if workers.has_transformers(options.peer_python):
        peer = "benchmarks.nemotron_peer"
        team.append(workers.Worker(peer, "time_turns", options.peer_python, sizes=sizes, cases=cases))
    jax.devices()  # `common.save` needs the backend, and starting it later would disturb a timing.
    rows = [row for worker in team for row in worker.rows()]
    print(f"compiled in {time.perf_counter() - start:.0f} s", flush=True)
    while options.wait_for and not options.wait_for.exists():
        time.sleep(0.2)

    for worker in team:
        worker.go()
        for row in worker.rows():
            workers.show(row)
            rows.append(row)
            common.save(options.out, "nemotron", rows, dtype="bfloat16", **sizes)
    if any(worker.failed for worker in team) or not all(row.get("error", 0) < TOLERANCE for row in rows):
        sys.exit(f"a method failed, or has an error above {TOLERANCE}")


if __name__ == "__main__":
    main()
