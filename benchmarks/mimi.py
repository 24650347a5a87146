"""Milliseconds for Mimi to encode and decode one 80 ms frame in every lane, beside Kyutai's `moshi`.

Both sides get the same random weights, 8 codebooks and audio that is already on the device, and are timed
with full attention windows. Each side's first frames are checked against the whole-signal functions.

Precisions:
    f32: full float32 products in jpulse. moshi has its defaults, under which its convolutions use TF32.
    tf32: float32 storage and TF32 products on both sides, which is JAX's default.
    bf16: bfloat16 weights and activations.
"""

import concurrent.futures
import contextlib
import functools
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import common
from jpulse.models import mimi

# Storage, JAX's matmul precision, and the check's limits: the audio's relative error, and the share of equal
# codes (chance gives 1 in 2048).
PRECISIONS = {
    "f32": (jnp.float32, "highest", 0.01, 0.5),
    "tf32": (jnp.float32, "default", 0.01, 0.5),
    "bf16": (jnp.bfloat16, "default", 0.1, 0.1),
}
CHECKED_FRAMES = 4
FRAMES_TO_FILL_WINDOW = 125


def codec(params, audio):
    codes = mimi.encode(params, audio)
    return codes, mimi.decode(params, codes)


def convert(params, precision):
    dtype, products, *_ = PRECISIONS[precision]
    params = jax.device_put(jax.tree.map(lambda x: x.astype(dtype), params))
    with jax.default_matmul_precision(products):
        stream = jpulse.pulsify(codec, params, jpulse.Pulse((mimi.FRAME,), dtype))
        return stream, stream.prepare(params)


def compile_step(conversion, precision, count):
    """A function that runs the compiled step on `audio[frames, lanes, FRAME]` and then times it."""
    dtype, products, *_ = PRECISIONS[precision]
    stream, prepared = conversion.result()
    lanes, chunks = stream.lanes(count), jax.ShapeDtypeStruct((count, mimi.FRAME), dtype)
    with jax.default_matmul_precision(products):
        state = jax.jit(lanes.init)()
        step = jax.jit(lanes.step, donate_argnums=0).lower(state, prepared, chunks).compile()

    def measure(audio, warm_up, timing):
        nonlocal state
        frames, outputs = [jax.device_put(frame[:count].astype(dtype)) for frame in audio], []
        for frame in frames:
            state, chunks = step(state, prepared, frame)
            outputs.append([np.asarray(chunk.data)[-1] for chunk in chunks])
        for _ in range(warm_up):
            state, _ = step(state, prepared, frames[0])
        seconds = common.seconds_per_step(step, state, prepared, frames[0], **timing)
        return seconds, *map(np.concatenate, zip(*outputs))

    return measure


def check(params, audio, codes, decoded):
    """Compares a lane's results with the whole-signal functions, in float32 on the CPU.

    Codes flip at near-ties, so the decoder is checked on the codes that it was given.
    """
    with jax.default_device(jax.devices("cpu")[0]):
        expected_codes, expected = (
            np.asarray(mimi.encode(params, audio)),
            np.asarray(mimi.decode(params, codes)),
        )
    error = np.linalg.norm(decoded.astype(np.float32) - expected) / np.linalg.norm(expected)
    return float(np.mean(codes == expected_codes)), float(error)


class Peer:
    """moshi at one precision, in a process that warms up at once and then waits to be asked."""

    def __init__(self, python, job, precision):
        command = [python, "-m", "benchmarks.mimi_moshi", job, precision]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def reply(self):
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            print("skipping moshi: its process failed", flush=True)

    def measure(self, count):
        self.process.stdin.write(b"%d\n" % count)
        self.process.stdin.flush()
        return self.reply()


def main():
    parser = common.arguments(__doc__)
    parser.add_argument("--lanes", type=int, nargs="+", help="default: 1 64 256")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, help="default: all")
    parser.add_argument("--peer-python", help="an interpreter that has moshi, if this one does not")
    options = parser.parse_args()
    counts = options.lanes or ([2] if options.quick else [1, 64, 256])
    precisions = options.precisions or (["f32"] if options.quick else list(PRECISIONS))
    warm_up = 0 if options.quick else FRAMES_TO_FILL_WINDOW
    timing = {"calls": 1, "rounds": 1} if options.quick else {"calls": 10, "rounds": 5}

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need room on the card.
    params = jax.device_get(mimi.random_params(jax.random.key(0)))
    shape = CHECKED_FRAMES, max(counts), mimi.FRAME
    audio = np.random.default_rng(0).standard_normal(shape, np.float32)

    with contextlib.ExitStack() as stack:
        peers = {}
        if options.peer_python or common.installed("moshi"):
            job = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory())) / "job"
            job.write_bytes(pickle.dumps((params, audio, counts, warm_up, timing, jax.default_backend())))
            for precision in precisions:
                peers[precision] = Peer(options.peer_python or sys.executable, job, precision)
                stack.enter_context(peers[precision].process)

        # Everything compiles at once. Timing starts when all of it is done, so the device is otherwise idle.
        with concurrent.futures.ThreadPoolExecutor(len(precisions) * (len(counts) + 1) + 1) as threads:
            conversions = {precision: threads.submit(convert, params, precision) for precision in precisions}
            cells = {
                (precision, count): threads.submit(compile_step, conversions[precision], precision, count)
                for precision in precisions
                for count in counts
            }
            blank = np.zeros((CHECKED_FRAMES, 8), np.int32), np.zeros(CHECKED_FRAMES * mimi.FRAME)
            threads.submit(check, params, audio[:, 0].ravel(), *blank)
        versions = {precision: peer.reply() for precision, peer in peers.items()}

        rows = []
        for (precision, count), cell in cells.items():
            row = {"precision": precision, "lanes": count}
            *_, most_error, least_equal = PRECISIONS[precision]
            sides = {"jpulse": functools.partial(cell.result(), audio, warm_up, timing)}
            if versions.get(precision):
                sides["moshi"] = functools.partial(peers[precision].measure, count)
            for side, measure in sides.items():
                if result := measure():
                    equal, error = check(params, audio[:, count - 1].ravel(), *result[1:])
                    row[f"{side}_ms"] = round(result[0] * 1e3, 3)
                    row[f"{side}_codes_equal"], row[f"{side}_audio_error"] = equal, float(f"{error:.2g}")
                    row[f"{side}_correct"] = equal >= least_equal and error <= most_error
            print(row, flush=True)
            rows.append(row)

    common.save(options.out, "mimi", rows, peer=next(filter(None, versions.values()), None))
    if not all(value for row in rows for name, value in row.items() if name.endswith("correct")):
        sys.exit("some outputs differ from the whole-signal result")


if __name__ == "__main__":
    main()
