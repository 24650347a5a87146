"""Times jpulse.tensor and jpulse.pointwise beside PyTorch, `jnp.einsum` and the device's copy bandwidth.

A forward row times the op under `jax.jit` (and, at the small size, called bare). A backward row times
the gradients of all operands for a given cotangent: JAX starts from the operands, while PyTorch starts
from what its forward pass saved. Results are checked against PyTorch in float64.
"""

import concurrent.futures
import functools
import json
import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import tensor_cases as cases
from benchmarks import tensor_huge
from benchmarks.common import arguments, copy_bandwidth, installed, save, seconds_per_call

# TF32 sets the first, and one rounding the second.
TOLERANCE = {"float32": 2e-3, "bfloat16": 5e-3}


class Torch:
    """Processes of benchmarks.tensor_torch. They compile at the same time, and are timed one by one."""

    def __init__(self, python, numbers, workers, quick):
        environment = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        self.processes, self.process_of = [], {}
        for share in (numbers[i::workers] for i in range(min(workers, len(numbers)))):
            command = [python, "-m", "benchmarks.tensor_torch", *["--quick"] * quick, *map(str, share)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.processes.append(subprocess.Popen(command, text=True, env=environment, **pipes))
            self.process_of |= dict.fromkeys(share, self.processes[-1])

    def wait(self):
        """Waits until all have compiled, and gives PyTorch's version."""
        return [self.reply(process) for process in self.processes].pop()

    def measure(self, number):
        print(number, file=self.process_of[number].stdin, flush=True)
        return self.reply(self.process_of[number])

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()

    @staticmethod
    def reply(process):
        if not (line := process.stdout.readline()):
            raise RuntimeError(f"{' '.join(process.args)} failed. Its error is above.")
        return json.loads(line)


@functools.partial(jax.jit, static_argnums=(1, 2))
def repeated(values, shape, dtype):
    return values.astype(dtype)[jnp.arange(math.prod(shape)).reshape(shape) % cases.PERIOD]


def filled(case, seed, shape):
    return repeated(cases.period(case, seed), tuple(shape), case.dtype)


class Programs:
    """One job's compiled passes, and a sample of what they give."""

    def __init__(self, job):
        self.job = job
        self.bare = functools.partial(job.case.ours, jpulse)
        operands = [jax.ShapeDtypeStruct(shape, job.case.dtype) for shape in job.shapes]
        self.output = jax.eval_shape(self.bare, cases.ALPHA, cases.BETA, *operands)
        self.passes = {"jpulse": self.jitted(self.bare)}
        if job.case.einsum:
            self.passes["einsum"] = self.jitted(lambda alpha, beta, *xs: jnp.einsum(job.case.einsum, *xs))
        self.samples = {
            key: [np.asarray(x) for x in jax.jit(lambda xs: [cases.sample(x) for x in xs])(call())]
            for key, call in self.calls().items()
        }

    @staticmethod
    def jitted(f):
        backward = lambda g, alpha, beta, *xs: jax.vjp(functools.partial(f, alpha, beta), *xs)[1](g)
        return jax.jit(lambda *arguments: [f(*arguments)]), jax.jit(backward)

    def calls(self):
        case = self.job.case
        scalars = jax.device_put([np.float32(cases.ALPHA), np.float32(cases.BETA)])
        arguments = *scalars, *(filled(case, seed, shape) for seed, shape in enumerate(self.job.shapes))
        cotangent = filled(case, 3, self.output.shape)
        calls = {}
        for who, (forward, backward) in self.passes.items():
            calls["forward", who] = functools.partial(forward, *arguments)
            calls["backward", who] = functools.partial(backward, cotangent, *arguments)
        if self.job.size == "small":
            calls["forward", "jpulse_bare"] = lambda: [self.bare(*arguments)]
        return calls

    def least_bytes(self, name):
        """What a memory-bound pass has to read and write."""
        operands = sum(map(math.prod, self.job.shapes))
        passes = 1 if name == "forward" else 1 + self.job.case.reads
        return (passes * operands + self.output.size) * self.output.dtype.itemsize

    def rows(self, peer):
        """Times each pass. `peer` has PyTorch's times and references, if it is there."""
        job, calls = self.job, self.calls()
        timed = lambda call: 1e6 * seconds_per_call(call, jax.block_until_ready, **cases.repetitions(job))
        for name in ("forward", "backward"):
            row = {"case": job.case.name, "dtype": job.case.dtype, "size": job.size, "pass": name}
            row["shapes"] = job.shapes
            rivals = [who for pass_, who in calls if pass_ == name]
            # Rivals are timed there and back, since a card slows as it heats up.
            order = rivals + rivals[::-1] if len(rivals) > 1 else rivals
            times = [(who, timed(calls[name, who])) for who in order]
            row |= {f"{who}_us": float(np.mean([t for w, t in times if w == who])) for who in rivals}
            if job.size == "large" and job.case.reads is not None:
                row["bytes"] = self.least_bytes(name)
            if peer:
                reference = peer[name].pop("reference")
                row |= {"error": cases.error(self.samples[name, "jpulse"], reference), **peer[name]}
            yield row


def report(row, bandwidth):
    if "bytes" in row:
        row["share_of_copy"] = row["bytes"] / (1e-6 * row["jpulse_us"]) / bandwidth
    figures = [f"{key[:-3]} {value:.1f}" for key, value in row.items() if key.endswith("_us")]
    figures += [f"{key} {row[key]:.2g}" for key in ("share_of_copy", "error") if key in row]
    print(
        f"{row['case']:26} {row['dtype']:8} {row['size']:5} {row['pass']:8}", *figures, sep="  ", flush=True
    )
    return row


def main():
    parser = arguments(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--torch-python", help="an interpreter with PyTorch, if this one has none")
    parser.add_argument("--workers", type=int, default=-(-os.cpu_count() * 2 // 3), help="PyTorch processes")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.35")  # PyTorch needs the rest.
    jobs = {
        number: job for number, job in enumerate(cases.jobs(options.quick)) if options.only in job.case.name
    }
    if not jobs:
        parser.error(f"no case's name contains {options.only!r}")
    python = options.torch_python or (installed("torch") and sys.executable)
    torch = python and Torch(python, list(jobs), options.workers, options.quick)
    rows = []
    try:
        with concurrent.futures.ThreadPoolExecutor(5) as threads:
            huge = threads.submit(tensor_huge.prepare, options.quick)
            programs = dict(zip(jobs, threads.map(Programs, jobs.values())))
        facts = {"torch": torch.wait() if torch else None}
        facts["copy_bytes_per_second"] = bandwidth = copy_bandwidth(2**16 if options.quick else 2**29)
        print(f"copy: {bandwidth / 1e9:.0f} GB/s; times in microseconds", flush=True)
        for batch in (huge.result()(), *(timed_rows(programs[number], torch, number) for number in jobs)):
            rows += [report(row, bandwidth) for row in batch]
            save(options.out, "tensor", rows, **facts)
    finally:
        if torch:
            torch.close()
    if wrong := [row for row in rows if not row.get("error", 0) <= TOLERANCE[row["dtype"]]]:
        raise SystemExit(f"Wrong results: {wrong}")


def timed_rows(programs, torch, number):
    yield from programs.rows(torch and torch.measure(number))


if __name__ == "__main__":
    main()
