"""Runs a benchmark's functions as processes that get ready side by side, and then take turns.

Threads would not do: tracing holds Python's lock, and XLA's autotuner stalls when they share a device.
"""

import atexit
import functools
import importlib
import itertools
import json
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

FULL_SIZE = {"layers": 24, "width": 1024}
QUICK_SIZE = {"layers": 2, "width": 64}
_MARK = "worker says: "


class Worker:
    """`function(**arguments)` of a module, in a new process. It imports jpulse from `library`, if given."""

    def __init__(self, module, function, python=sys.executable, library=None, **arguments):
        self.name = f"{module}.{function}({arguments})"
        self.process = subprocess.Popen(
            [python, *["-P"] * bool(library), "-m", __name__, module, function, json.dumps(arguments)],
            env=os.environ | ({"PYTHONPATH": _with_library(library)} if library else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def rows(self):
        """What it reports, until it waits for its turn or ends."""
        for line in self.process.stdout:
            if not line.startswith(_MARK):
                print(line, end="", flush=True)
            elif (row := json.loads(line.removeprefix(_MARK))) is None:
                return
            else:
                yield row
        if self.process.wait():
            print(f"FAILED: {self.name}", flush=True)

    def go(self):
        if self.process.poll() is None:
            print(file=self.process.stdin, flush=True)

    @property
    def failed(self):
        return bool(self.process.poll())


@functools.cache
def _with_library(checkout):
    """A path on which these benchmarks lie beside another checkout's jpulse."""
    folder = pathlib.Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    for package in (pathlib.Path(checkout, "jpulse"), pathlib.Path(__file__).parent):
        (folder / package.name).symlink_to(package.resolve(strict=True))
    return str(folder)


def in_turn(module, jobs):
    """The rows of `(function, arguments)` jobs, of which about one for each core gets ready at a time.

    A job waits for its turn twice: to be timed, and to end, since a process that ends disturbs a timing.
    """
    for batch in itertools.batched(jobs, len(os.sched_getaffinity(0)) * 5 // 4):
        team = [Worker(module, function, **arguments) for function, arguments in batch]
        for worker in team:
            yield from worker.rows()
        for worker in team:
            worker.go()
            yield from worker.rows()
        for worker in team:
            worker.go()
        for worker in team:
            worker.process.wait()


def share_device():
    """Keeps JAX, here and in the workers, from taking most of the GPU's memory when it starts."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def has_transformers(python):
    """Whether `python` can run the peer. Says so if it cannot."""
    probe = "import importlib.util as u; exit(not (u.find_spec('torch') and u.find_spec('transformers')))"
    found = subprocess.run([python, "-c", probe]).returncode == 0
    if not found:
        print(f"skipping transformers: not installed in {python}", flush=True)
    return found


def report(**row):
    """In a worker: sends one row."""
    print(_MARK + json.dumps(row), flush=True)


def wait_for_turn():
    """In a worker: says that it is ready, and blocks until `go`."""
    print(_MARK + "null", flush=True)
    if not sys.stdin.readline():
        sys.exit("the benchmark has ended")


def show(row):
    cells = (
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in row.items()
    )
    print(", ".join(cells), flush=True)


if __name__ == "__main__":
    module, function, arguments = sys.argv[1:]
    getattr(importlib.import_module(module), function)(**json.loads(arguments))
