"""PyTorch's side of benchmarks.tensor, which starts several of these so that they compile in parallel.

It compiles the jobs numbered in its arguments and prints its version. Then, for each number that it
reads, it prints that job's times and a sample of its float64 results, as a line of JSON.
"""

import argparse
import functools
import json
import math
import sys

import torch
import torch._functorch.config

from benchmarks import tensor_cases as cases
from benchmarks.common import seconds_per_call

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def filled(case, seed, shape):
    size = math.prod(shape)
    values = torch.from_numpy(cases.period(case, seed)).to(DEVICE, getattr(torch, case.dtype))
    return values.repeat(-(-size // cases.PERIOD))[:size].view(shape).detach()


def passes(job, f, dtype=None):
    """Calls for the forward and the backward pass. The second reuses what one forward pass has saved."""
    operands = [filled(job.case, seed, shape).to(dtype) for seed, shape in enumerate(job.shapes)]
    leaves = [x.detach().requires_grad_() for x in operands]
    y = f(*leaves)
    cotangent = filled(job.case, 3, y.shape).to(dtype)
    # The gradient of a sum is a view of the cotangent until something stores it.
    stored = lambda x: x.contiguous() if 0 in x.stride() else x
    return {
        "forward": lambda: [f(*operands)],
        "backward": lambda: [stored(x) for x in torch.autograd.grad(y, leaves, cotangent, retain_graph=True)],
    }


def samples(call):
    return [cases.sample(x).tolist() for x in call()]


def measure(job, eager, compiled):
    exact = passes(job, eager, torch.float64)
    report = {name: {"reference": samples(call)} for name, call in exact.items()}
    del exact
    wait = lambda _: getattr(torch, DEVICE).synchronize()
    for mode, f in (("eager", eager), ("compiled", compiled)):
        for name, call in passes(job, f).items():
            report[name][f"torch_{mode}_error"] = cases.error(samples(call), report[name]["reference"])
            report[name][f"torch_{mode}_us"] = 1e6 * seconds_per_call(call, wait, **cases.repetitions(job))
    return report


def prepare(job):
    eager = functools.partial(job.case.torch, torch)
    compiled = torch.compile(eager, dynamic=False, fullgraph=True)
    for f in (eager, compiled):
        for call in passes(job, f).values():
            call()
    return eager, compiled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("jobs", type=int, nargs="+")
    options = parser.parse_args()
    torch.set_float32_matmul_precision("high")  # TF32, as in JAX by default.
    torch._functorch.config.donated_buffer = False  # The backward pass runs more than once.
    torch._dynamo.config.recompile_limit = 256  # Cases share their code.
    jobs, functions = cases.jobs(options.quick), {}
    for number in options.jobs:
        functions[number] = prepare(jobs[number])
        torch.cuda.empty_cache()
    print(json.dumps(torch.__version__), flush=True)
    for number in map(int, sys.stdin):
        report = measure(jobs[number], *functions[number])
        torch.cuda.empty_cache()
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
