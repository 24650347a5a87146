"""`jpulse codec`: a file through Mimi's encoder and decoder, 80 ms at a time."""

import argparse
import contextlib
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jpulse
from jpulse._cli import audio, output, report
from jpulse._cli.bad_file import BadFile
from jpulse.models import mimi

# The whole-signal functions need memory in proportion to length, so only this much is compared with them.
# Mimi is causal, so the start of a result does not depend on what follows.
_COMPARED_SAMPLES = 250 * mimi.FRAME


class _Stages(NamedTuple):
    latents: Any
    codes: Any
    decoded: Any


def run(options: argparse.Namespace) -> int:
    if all(map(os.path.exists, paths := (options.input, options.output))) and os.path.samefile(*paths):
        raise BadFile(f"cannot write {options.output}: it is the input")
    with jax.default_matmul_precision("highest"):
        with (
            # First, so that a bad OUT does not use up a pipe.
            output.writer(options.output, mimi.SAMPLE_RATE) as write,
            contextlib.closing(audio.Recording(options.input)) as recording,
        ):
            source = mimi.DEFAULT_SOURCE if options.model is None else options.model
            params = mimi.load(source, revision=options.revision)
            pool = _pool(params, options.codebooks)
            opening, samples, start = [], 0, time.perf_counter()
            with report.progress(recording.seconds, "s", options.progress) as bar:
                for frame, stages in _stream(pool, recording.blocks(mimi.SAMPLE_RATE)):
                    write(stages.decoded[: len(frame)])
                    if samples < _COMPARED_SAMPLES:
                        opening.append((frame, stages))
                    samples += len(frame)
                    bar.update(min(samples / mimi.SAMPLE_RATE, recording.seconds) - bar.n)
            seconds, elapsed = samples / mimi.SAMPLE_RATE, time.perf_counter() - start
        print(f"Wrote {report.printable(options.output)}: {seconds:.2f} s, streamed in chunks of 80 ms.")
        print(f"Real-time factor: {elapsed / seconds:.2f} ({seconds / elapsed:.1f}x real time)", flush=True)
        _compare(params, *jax.tree.map(lambda *parts: np.concatenate(parts), *opening))
    return 0


def _pool(params: mimi.Params, codebooks: int) -> Any:
    def codec(params: mimi.Params, audio: jax.Array) -> _Stages:
        latents = mimi.latents(params, audio)
        codes = mimi.quantize(params, latents, codebooks)
        return _Stages(latents, codes, mimi.decode(params, codes))

    return jpulse.Pool(jpulse.pulsify(codec, params, jpulse.Pulse((mimi.FRAME,))), params, lanes=1)


def _stream(pool: Any, blocks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, _Stages]]:
    """Each frame of the input, of which the last may be short, with what Mimi made of it."""
    handle, unanswered = pool.open(), np.zeros(0, np.float32)
    for block in itertools.chain(blocks, [None]):
        if block is None:
            handle.end()
        else:
            handle.write(block)
            unanswered = np.concatenate([unanswered, block])
        while pool.turn():
            stages = handle.read()
            frame, unanswered = np.split(unanswered, [len(stages.decoded)])
            yield frame, stages
    handle.close()


def _compare(params: mimi.Params, signal: np.ndarray, streamed: _Stages) -> None:
    """A rounding error can flip a code at a near-tie, so both decoders are given the stream's codes."""
    latents, codes = mimi.latents(params, signal), streamed.codes
    equal = np.sum(np.asarray(mimi.quantize(params, latents, codes.shape[1])) == codes)
    largest = lambda whole, stream: f"{np.abs(np.asarray(whole) - stream).max():.1e}"
    print(f"Difference from the whole-signal result, over the first {len(signal) / mimi.SAMPLE_RATE:.2f} s:")
    print(f"  latents  {largest(latents, streamed.latents)} at most")
    print(f"  codes    {codes.size - equal} of {codes.size} differ")
    print(f"  audio    {largest(mimi.decode(params, codes), streamed.decoded)} at most")
