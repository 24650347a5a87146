"""Checks Nemotron against transformers at full size, in float32 with seeded weights, through `load`.

At each chunk size, recordings of ragged lengths are run as whole signals, and as the lanes of one stream.
Encoder frames must be within 1e-4, and tokens equal. Nothing is timed, so the device may be shared.
"""

import concurrent.futures
import functools
import pathlib
import sys
import tempfile

import jax
import numpy as np

import jpulse
from benchmarks import common, workers
from jpulse.models import nemotron

LOOKAHEADS = (0, 1, 6, 13)
LENGTHS = (41_599, 160_037)  # The longer one wraps the 70-frame window.
TOLERANCE = 1e-4


def frames_and_tokens(params, audio, lookahead):
    frames = nemotron.encode(params, audio, lookahead)
    return frames, nemotron.decode(params, frames)


def compile_stream(function, shapes, pulse, count):
    """A function that runs `count` recordings side by side, and gives each one's outputs."""
    stream = jpulse.pulsify(function, shapes, jpulse.Pulse((pulse,)))
    lanes = stream.lanes(count)
    step = jax.jit(lambda state, w, x, length: lanes.step(state, w, x, length=length), donate_argnums=0)
    example = jax.eval_shape(lanes.init), jax.eval_shape(stream.prepare, shapes)
    step = step.lower(*example, np.zeros((count, pulse), np.float32), np.zeros(count, np.int32)).compile()

    def run(params, recordings):
        state, prepared, turns = lanes.init(), stream.prepare(params), []
        while not np.all(lanes.done(state)):
            pieces = [audio[len(turns) * pulse :][:pulse] for audio in recordings]
            x = np.stack([np.pad(piece, (0, pulse - len(piece))) for piece in pieces])
            state, out = step(state, prepared, x, np.int32([len(piece) for piece in pieces]))
            turns.append(jax.device_get(out))
        return [
            [np.concatenate([c.data[lane][c.valid[lane]] for c in chunks]) for chunks in zip(*turns)]
            for lane in range(count)
        ]

    return run


def check(folder, sizes, lookahead):
    """In a worker: compiles while transformers makes the checkpoint, then compares."""
    jax.config.update("jax_default_matmul_precision", "highest")
    config = nemotron.Config(**sizes, hidden=4 * sizes["width"])
    shapes = jax.eval_shape(functools.partial(nemotron.random_params, config=config), jax.random.key(0))
    function = functools.partial(frames_and_tokens, lookahead=lookahead)
    threads = concurrent.futures.ThreadPoolExecutor()
    pulse = (lookahead + 1) * config.samples_per_frame
    streamed = threads.submit(compile_stream, function, shapes, pulse, len(LENGTHS))
    workers.wait_for_turn()

    params, reference = nemotron.load(folder), dict(np.load(pathlib.Path(folder) / "reference.npz"))
    recordings = [reference[f"audio/{length}"] for length in LENGTHS]

    def compare(mode, results):
        for length, (frames, tokens) in zip(LENGTHS, results):
            want_frames, want_tokens = (reference[f"{x}/{length}/{lookahead}"] for x in ("frames", "tokens"))
            assert frames.shape == want_frames.shape, (mode, length, frames.shape, want_frames.shape)
            workers.report(
                chunk=lookahead + 1,
                mode=mode,
                samples=length,
                frames=len(frames),
                blank_frames=int(np.sum(want_tokens[:, 0] == config.blank)),
                tokens=int(np.sum(want_tokens != config.blank)),
                error=float(np.abs(np.asarray(frames) - want_frames).max()),
                tokens_equal=np.array_equal(tokens, want_tokens),
            )

    compare("whole", threads.map(functools.partial(function, params), recordings))
    compare("streamed", streamed.result()(params, recordings))


def main():
    parser = common.arguments(__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with torch and transformers")
    options = parser.parse_args()
    if not workers.has_transformers(options.peer_python):
        return
    sizes, lookaheads = (workers.QUICK_SIZE, (6,)) if options.quick else (workers.FULL_SIZE, LOOKAHEADS)
    workers.share_device()

    with tempfile.TemporaryDirectory() as folder:
        job = {"folder": folder, "sizes": sizes}
        cases = {"lengths": LENGTHS, "lookaheads": lookaheads}
        peer = workers.Worker(
            "benchmarks.nemotron_peer", "write_references", options.peer_python, **job, **cases
        )
        team = [workers.Worker("benchmarks.nemotron_parity", "check", **job, lookahead=n) for n in lookaheads]
        (versions,) = peer.rows()
        rows = [row for worker in team for row in worker.rows()]
        for worker in team:
            worker.go()
        for row in (row for worker in team for row in worker.rows()):
            workers.show(row)
            rows.append(row)
            common.save(options.out, "nemotron_parity", rows, dtype="float32", peer=versions, **sizes)
    if any(worker.failed for worker in team):
        sys.exit("a check could not be run")
    if not all(row["error"] <= TOLERANCE and row["tokens_equal"] for row in rows):
        sys.exit(f"tokens differ, or frames differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
