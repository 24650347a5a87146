"""Runs files side by side through a pool, and prints their results in the order given."""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

import jpulse
from jpulse._cli import audio, report
from jpulse._cli.bad_file import BadFile


class Listener(Protocol):
    """Gathers the model's output for one file."""

    def hear(self, frames: np.ndarray) -> None: ...

    def finish(self, seconds: float) -> tuple[dict[str, Any], list[str]]:
        """The file's result, as JSON fields and as lines of text."""


class Model(NamedTuple):
    """A whole-signal `function(params, audio)`, and how to feed it and listen to it."""

    function: Callable[..., Any]
    params: Any
    sample_rate: int
    pulse: int
    listener: Callable[[], Listener]


@dataclasses.dataclass
class _Job:
    """One file on its way through one lane."""

    recording: audio.Recording
    blocks: Iterator[np.ndarray]
    handle: Any
    listener: Listener
    buffered: int = 0
    ended: bool = False

    def supply(self, pulse: int) -> None:
        """Reads no further than the next turn needs, which bounds memory."""
        while self.buffered < pulse and not self.ended:
            block = next(self.blocks, None)
            if block is None:
                self._end()
            else:
                self.handle.write(block)
                self.buffered += len(block)
        self.buffered -= pulse

    def _end(self) -> None:
        try:
            self.handle.end()
        except ValueError as error:
            raise BadFile(f"{self.recording.path} is too short for the model. {error}") from error
        self.ended = True


def run(options: argparse.Namespace, load: Callable[[], Model]) -> int:
    """Returns the exit status: 1 if any file was bad."""
    with report.progress(len(options.files), "files", options.progress) as bar:
        finished: dict[int, list[str]] = {}
        printed, status = 0, 0
        for index, result in _results(options, load, lambda done: bar.update(done - bar.n)):
            with bar.external_write_mode():
                if isinstance(result, BadFile):
                    report.failure(result)
                    finished[index], status = [], 1
                else:
                    finished[index] = _lines(options.files[index], *result, as_json=options.json)
                while printed in finished:
                    for line in finished.pop(printed):
                        print(line, flush=True)
                    printed += 1
    return status


def _lines(path: str, fields: dict[str, Any], lines: list[str], *, as_json: bool) -> list[str]:
    if as_json:
        return [json.dumps({"file": path, **fields})]
    return [f"{report.printable(path)}\t{line}" for line in lines]


def _results(
    options: argparse.Namespace, load: Callable[[], Model], show: Callable[[float], None]
) -> Iterator[tuple[int, Any]]:
    """Each file's index with its result or its `BadFile`, as soon as that is known."""
    waiting, count = enumerate(options.files), len(options.files)
    lanes, jobs, admitted = min(options.lanes, count), dict[int, _Job](), 0
    model: Any = None
    while jobs or admitted < count:
        for index, path in itertools.islice(waiting, lanes - len(jobs)):
            admitted += 1
            try:
                recording = audio.Recording(path)
            except BadFile as error:
                yield index, error
                continue
            if model is None:  # Not before, so that a mistyped name costs no download.
                model = load()
                stream = jpulse.pulsify(model.function, model.params, jpulse.Pulse((model.pulse,)))
                pool = jpulse.Pool(stream, model.params, lanes=lanes)
            jobs[index] = _Job(recording, recording.blocks(model.sample_rate), pool.open(), model.listener())
        if jobs:
            for index, result in _turn(pool, jobs, model.pulse):
                job = jobs.pop(index)
                job.handle.close()
                job.recording.close()
                yield index, result
        unread = sum(max(1 - job.recording.seconds_read / job.recording.seconds, 0) for job in jobs.values())
        show(admitted - unread)


def _turn(pool: Any, jobs: dict[int, _Job], pulse: int) -> list[tuple[int, Any]]:
    """Advances every file by a pulse, and returns those that are over."""
    over: dict[int, Any] = {}
    for index, job in jobs.items():
        try:
            job.supply(pulse)
        except BadFile as error:
            over[index] = error
    pool.turn()
    for index, job in jobs.items():
        job.listener.hear(job.handle.read())
        if job.handle.done:
            over[index] = job.listener.finish(job.recording.seconds_read)
    return list(over.items())
