"""Milliseconds for one turn of Nemotron in bfloat16, with seeded weights and inputs on the device.

layers:           the conformer alone: jpulse, compiled PyTorch, steps by hand in JAX, and the products alone.
encoder:          from log-mel frames: jpulse and transformers.
audio to tokens:  jpulse's whole step, when no frame emits a token and when every frame emits the most.

`ms` is a turn's share of many in a row, `latency_ms` the time from a call to its result, and `host_ms` until
the call returns. `error` is a stream's distance from the whole-signal function, relative to its norm, in the
last lane. For tokens it is the share of frames that emit another number of them.
All programs are compiled at once; then they are timed one by one.
"""

import dataclasses
import functools
import pathlib
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import common, workers
from benchmarks.nemotron_by_hand import ByHand, products_alone
from jpulse.models import nemotron

PEER = "compiled PyTorch"
CASES = [(1, 2), (64, 2), (1024, 2), (256, 14)]  # Lanes, and frames in a chunk.
GROUPS = [  # Each has a process of its own for each case.
    [("layers", "jpulse"), ("layers", "weight products alone")],
    [("layers", "JAX shift"), ("layers", "JAX ring")],
    [("encoder", "jpulse")],
    [("layers", PEER)],
]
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


def compiled(stepper, shapes, x):
    state, prepared = jax.eval_shape(stepper.init), jax.eval_shape(stepper.prepare, shapes)
    return Stepper(
        jax.jit(stepper.init).lower().compile(),
        jax.jit(stepper.prepare).lower(shapes).compile(),
        jax.jit(stepper.step, donate_argnums=0).lower(state, prepared, x).compile(),
    )


def noise(steps, lanes, pulse):
    """Each step's input, and the whole signal of the last lane."""
    shape = (steps, lanes, *pulse.shape)
    signal = np.random.default_rng(0).standard_normal(shape, np.float32).astype(pulse.dtype)
    return jax.device_put(list(signal)), np.concatenate(signal[:, -1])


def run(stepper, params, pieces):
    """The times of a turn once the windows are full, and the last lane's output while they filled."""
    state, prepared, outputs = stepper.init(), stepper.prepare(params), []
    for piece in pieces:
        state, y = stepper.step(state, prepared, piece)
        outputs.append(np.asarray(y)[-1].astype(np.float32))
    return in_ms(common.times_of_step(stepper.step, state, prepared, pieces[-1])), np.concatenate(outputs)


def run_peer(peer, params, pieces):
    """The same in PyTorch."""
    outputs = []
    for piece in pieces:
        peer.x.copy_(peer.tensor(piece))
        peer.step()
        outputs.append(peer.y[-1].float().cpu().numpy())
    return in_ms(common.times_of_call(peer.step, peer.wait)), np.concatenate(outputs)


def in_ms(seconds):
    return {"ms" if key == "queued" else f"{key}_ms": 1e3 * x for key, x in seconds.items()}


def time_case(sizes, lanes, chunk, methods):
    """In a worker: compiles some methods for one case, waits for its turn, and times them."""
    config = nemotron.Config(**sizes, hidden=4 * sizes["width"])
    draw = functools.partial(nemotron.random_params, jax.random.key(0), config, dtype=DTYPE)
    shapes = jax.eval_shape(draw)
    samples = chunk * config.samples_per_frame
    pulses = {
        "layers": jpulse.Pulse((chunk, config.width), DTYPE),
        "encoder": jpulse.Pulse((samples // config.hop, config.mel_bins), DTYPE),
        "audio to tokens": jpulse.Pulse((samples,)),
    }
    functions = {
        "layers": lambda params, x: nemotron.conformer(params, x, chunk - 1),
        "encoder": lambda params, x: nemotron.conformer(params, nemotron.subsample(params, x), chunk - 1),
        "audio to tokens": lambda params, x: nemotron.transcribe(params, x, chunk - 1),
    }

    def get_ready(work, method):
        if method == PEER:
            from benchmarks.nemotron_compiled import Compiled

            return Compiled(params, lanes, chunk)
        if method == "jpulse":
            stepper = converted(functions[work], shapes, pulses[work], lanes)
        elif method == "weight products alone":
            stepper = Stepper(tuple, lambda params: params.layers, lambda s, w, x: (s, products_alone(w, x)))
        else:
            stepper = by_hand(method.removeprefix("JAX "), config, lanes, chunk)
        return compiled(
            stepper, shapes, jax.ShapeDtypeStruct((lanes, *pulses[work].shape), pulses[work].dtype)
        )

    def whole(work):
        # Tuning a program that runs once would take longer than all the timings.
        function = jax.jit(functions[work], compiler_options={"xla_gpu_autotune_level": 0})
        return np.float32(function(params, inputs[work][1]))

    def measure(work, method, stepper):
        report = functools.partial(workers.report, lanes=lanes, chunk=chunk, work=work)
        if work == "audio to tokens":
            for count, bias in ((0, 1e4), (config.max_symbols, -1e4)):
                times, tokens = run(stepper, with_blank_bias(params, bias), inputs[work][0])
                wrong = np.mean(np.sum(tokens != config.blank, axis=1) != count)
                report(method=f"{method}, {count} tokens a frame", **times, error=float(wrong))
        elif method == "weight products alone":
            report(method=method, **run(stepper, params, inputs[work][0])[0])
        else:
            times, got = (run_peer if method == PEER else run)(stepper, params, inputs[work][0])
            want = wanted[work][: len(got)]
            report(method=method, **times, error=float(np.linalg.norm(got - want) / np.linalg.norm(want)))

    params = draw()
    steppers = [get_ready(*pair) for pair in methods]
    inputs = {work: noise(config.context // chunk + 2, lanes, pulses[work]) for work, _ in methods}
    wanted = {work: whole(work) for work in inputs if work != "audio to tokens"}
    workers.wait_for_turn()
    for pair, stepper in zip(methods, steppers):
        measure(*pair, stepper)


def main():
    parser = common.arguments(__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with torch and transformers")
    parser.add_argument("--wait-for", type=pathlib.Path, help="start timing only once this file exists")
    parser.add_argument("--tokens", action="store_true", help="also time audio to tokens")
    parser.add_argument(
        "--peer-only", action="store_true", help="time the layers beside compiled PyTorch alone"
    )
    options = parser.parse_args()
    sizes, cases = (workers.QUICK_SIZE, [(2, 14)]) if options.quick else (workers.FULL_SIZE, CASES)
    workers.share_device()

    start = time.perf_counter()
    groups = [
        *GROUPS[: None if common.installed("torch") else -1],
        *[[("audio to tokens", "jpulse")]] * options.tokens,
    ]
    groups = [group for group in groups if not options.peer_only or group in (GROUPS[0], GROUPS[-1])]
    team = [
        workers.Worker("benchmarks.nemotron", "time_case", sizes=sizes, lanes=n, chunk=t, methods=methods)
        for n, t in cases
        for methods in groups
    ]
    if not options.peer_only and workers.has_transformers(options.peer_python):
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
            is_layers = row["work"] == "layers"
            alike = [x for x in rows if (x["work"] == "layers") == is_layers]
            common.save(options.out, "nemotron" + "_layers" * is_layers, alike, dtype="bfloat16", **sizes)
    if any(worker.failed for worker in team) or not all(row.get("error", 0) < TOLERANCE for row in rows):
        sys.exit(f"a method failed, or has an error above {TOLERANCE}")


if __name__ == "__main__":
    main()
