"""Milliseconds for Mimi to encode and decode one 80 ms frame in every lane, beside Kyutai's `moshi`.

Both sides get the same random weights, 8 codebooks and audio that is already on the device, and are timed
with full attention windows. Each side's first frames are checked against the whole-signal functions.

Precisions:
    f32: full float32 products in jpulse. moshi has its defaults, under which its convolutions use TF32.
        XLA takes minutes to tune these products, so it is run only on request.
    tf32: float32 storage and TF32 products on both sides, which is JAX's default.
    bf16: bfloat16 weights and activations.
"""

import contextlib
import itertools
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
from benchmarks.mimi_moshi import replier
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


def serve(job, precision, count):
    """jpulse's side of one cell, in a process of its own. It replies as `benchmarks.mimi_moshi` does."""
    reply = replier()
    params, audio, _, warm_up, timing, _ = pickle.loads(pathlib.Path(job).read_bytes())
    dtype, products, *_ = PRECISIONS[precision]
    jax.config.update("jax_default_matmul_precision", products)
    params = jax.device_put(jax.tree.map(lambda x: x.astype(dtype), params))
    stream = jpulse.pulsify(codec, params, jpulse.Pulse((mimi.FRAME,), dtype))
    lanes, prepared = stream.lanes(int(count)), stream.prepare(params)
    state, step, outputs = lanes.init(), jax.jit(lanes.step, donate_argnums=0), []
    for frame in jax.device_put(list(audio[:, : lanes.n].astype(dtype))):
        state, chunks = step(state, prepared, frame)
        outputs.append([np.asarray(chunk.data)[-1] for chunk in chunks])
    reply("warm")
    sys.stdin.readline()
    for _ in range(warm_up):
        state, _ = step(state, prepared, frame)
    reply(
        (common.seconds_per_step(step, state, prepared, frame, **timing), *map(np.concatenate, zip(*outputs)))
    )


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


class Side:
    """A module's `serve`, in a process that warms up at once and then waits to be asked."""

    def __init__(self, python, module, *arguments):
        program = f"import sys, benchmarks.{module} as side; side.serve(*sys.argv[1:])"
        self.name = f"{module}{arguments[1:]}"
        self.process = subprocess.Popen(
            [python, "-c", program, *map(str, arguments)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def reply(self):
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            print(f"skipping {self.name}: its process failed", flush=True)

    def measure(self, count):
        self.process.stdin.write(b"%d\n" % count)
        self.process.stdin.flush()
        return self.reply()


def main():
    parser = common.arguments(__doc__)
    parser.add_argument("--lanes", type=int, nargs="+", help="default: 1 64 256")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, help="default: tf32 bf16")
    parser.add_argument("--peer-python", help="an interpreter that has moshi, if this one does not")
    options = parser.parse_args()
    counts = options.lanes or ([2] if options.quick else [1, 64, 256])
    precisions = options.precisions or (["f32"] if options.quick else ["tf32", "bf16"])
    warm_up = 0 if options.quick else FRAMES_TO_FILL_WINDOW
    timing = {"calls": 1, "rounds": 1} if options.quick else {"calls": 10, "rounds": 5}

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need room on the card.
    params = jax.device_get(mimi.random_params(jax.random.key(0)))
    shape = CHECKED_FRAMES, max(counts), mimi.FRAME
    audio = np.random.default_rng(0).standard_normal(shape, np.float32)

    with contextlib.ExitStack() as stack:
        job = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory())) / "job"
        job.write_bytes(pickle.dumps((params, audio, counts, warm_up, timing, jax.default_backend())))
        cells = {
            cell: Side(sys.executable, "mimi", job, *cell) for cell in itertools.product(precisions, counts)
        }
        peers = {}
        if options.peer_python or common.installed("moshi"):
            peers = {p: Side(options.peer_python or sys.executable, "mimi_moshi", job, p) for p in precisions}
        for side in (*cells.values(), *peers.values()):
            stack.enter_context(side.process)

        # Everything compiles at once. Timing starts when all of it is done, so the device is otherwise idle.
        blank = np.zeros((CHECKED_FRAMES, 8), np.int32), np.ones(CHECKED_FRAMES * mimi.FRAME)
        check(params, audio[:, 0].ravel(), *blank)
        warm = {side: side.reply() for side in (*cells.values(), *peers.values())}

        rows = []
        for (precision, count), cell in cells.items():
            row = {"precision": precision, "lanes": count}
            *_, most_error, least_equal = PRECISIONS[precision]
            for side, process in (("jpulse", cell), ("moshi", peers.get(precision))):
                if warm.get(process) and (result := process.measure(count)):
                    equal, error = check(params, audio[:, count - 1].ravel(), *result[1:])
                    row[f"{side}_ms"] = round(result[0] * 1e3, 3)
                    row[f"{side}_codes_equal"], row[f"{side}_audio_error"] = equal, float(f"{error:.2g}")
                    row[f"{side}_correct"] = equal >= least_equal and error <= most_error
            print(row, flush=True)
            rows.append(row)
            common.save(options.out, "mimi", rows, peer=warm.get(peers.get(precision)))

    if not all(value for row in rows for name, value in row.items() if name.endswith("correct")):
        sys.exit("some outputs differ from the whole-signal result")


if __name__ == "__main__":
    main()
