"""Microseconds for Silero to advance every stream by one 32 ms frame on the CPU, beside onnxruntime.

Both sides take NumPy audio and return NumPy probabilities, and onnxruntime gets all streams as one batch.
Both use as many threads as the process has cores, so `taskset -c 0` compares them on one.
"""

import importlib.metadata
import importlib.resources
import itertools
import os

import jax
import numpy as np
import soundfile

import jpulse
from benchmarks import common
from jpulse.models import silero

FRAMES = 8
CORES = len(os.sched_getaffinity(0))


def with_lanes(stream, params, count):
    lanes, prepared = stream.lanes(count), stream.prepare(params)
    state, step = lanes.init(), jax.jit(lanes.step, donate_argnums=0)

    def turn(frames):
        nonlocal state
        state, out = step(state, prepared, frames)
        return np.asarray(out.data)[:, 0]

    return turn


def with_pool(stream, params, count):
    """Includes the buffering of each stream, which the other two leave to their caller."""
    turn = common.through_pool(jpulse.Pool(stream, params, lanes=count))
    return lambda frames: np.ravel(turn(frames))


def with_onnxruntime(count):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    path = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    state, context = np.zeros((2, count, 128), np.float32), np.zeros((count, 64), np.float32)
    rate = np.array(silero.SAMPLE_RATE)

    def turn(frames):
        nonlocal state, context
        inputs = {"input": np.concatenate([context, frames], 1), "state": state, "sr": rate}
        (probabilities, state), context = session.run(None, inputs), frames[:, -64:]
        return probabilities[:, 0]

    return turn


def measure(turn, audio, **timing):
    """The probabilities of `audio[frames, streams, FRAME]`, and then the seconds that a turn takes."""
    probabilities, frames = np.stack([turn(frame) for frame in audio]), itertools.cycle(audio)
    return probabilities, common.seconds_per_call(lambda: turn(next(frames)), lambda _: None, **timing)


def main():
    options = common.arguments(__doc__).parse_args()
    jax.config.update("jax_platforms", "cpu")
    params = silero.load()
    stream = jpulse.pulsify(silero.speech_probability, params, jpulse.Pulse((silero.FRAME,)))
    speech, _ = soundfile.read(
        importlib.resources.files("jpulse") / "recordings/austen.flac", dtype="float32"
    )
    peers = ["onnxruntime"] if common.installed("onnxruntime") else []

    rows = []
    for count in (3,) if options.quick else (1, 1000):
        starts = np.random.default_rng(0).integers(len(speech) - FRAMES * silero.FRAME, size=count)
        signals = speech[starts[:, None] + np.arange(FRAMES * silero.FRAME)]
        expected = jax.vmap(silero.speech_probability, (None, 0))(params, signals).T
        audio = signals.reshape(count, FRAMES, silero.FRAME).swapaxes(0, 1).copy()
        sides = {"jpulse": with_lanes(stream, params, count), "jpulse_pool": with_pool(stream, params, count)}
        sides |= {peer: with_onnxruntime(count) for peer in peers}
        row = {"streams": count}
        for side, turn in sides.items():
            probabilities, seconds = measure(
                turn, audio, calls=1 if options.quick else max(2000 // count, 16)
            )
            np.testing.assert_allclose(probabilities, expected, rtol=0, atol=1e-4, err_msg=side)
            row[f"{side}_us"] = round(seconds * 1e6, 1)
        print(row, flush=True)
        rows.append(row)
    common.save(options.out, "silero", rows, packages=["silero-vad", *peers], cores=CORES)


if __name__ == "__main__":
    main()
