"""RingGemm, Delay and gather: the kernel, its XLA twin and the memory floor, on small and large data.

Each row is a donated, vmapped public step with lanes at different positions. `device` is the sum of the
step's GPU kernels, from CUPTI. `wall` is the time per call from Python, which hides a small step. The floor
is the bytes that must move over the bandwidth of a plain copy in the same run.
"""

import concurrent.futures
import dataclasses
import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import common
from jpulse.pallas.platform import device_unsupported

LARGE = 2**30  # Bytes moved by a step: twenty times an H100's L2 cache.


@dataclasses.dataclass(frozen=True)
class Case:
    """One lane's step. Subclasses give `step`, `shapes` (its arguments), `elements` (moved) and `name`."""

    dtype: str

    precision = "default"
    tolerance = 0

    def lanes_for(self, size):
        return max(1, size // self.bytes(1))

    def bytes(self, lanes):
        return lanes * self.elements * jnp.dtype(self.dtype).itemsize

    def step(self, implementation):
        return jax.vmap(self.op(implementation).step)

    def inputs(self, lanes):
        """A state full of noise with each lane at its own position, and the step's other arguments."""
        args = [noise((lanes, *shape), self.dtype, seed) for seed, shape in enumerate(self.shapes)]
        state = jax.eval_shape(jax.vmap(self.op(None).init), args[-1])
        clock = jnp.stack([7919 * jnp.arange(lanes, dtype=jnp.uint32), jnp.zeros(lanes, jnp.uint32)], 1)
        return state._replace(buffer=noise(state.buffer.shape, self.dtype, 9), clock=clock), *args


@dataclasses.dataclass(frozen=True)
class Gemm(Case):
    ring: str
    pulse: int
    window: int
    width: int
    precision: str = "default"

    heads = 8

    def op(self, implementation):
        return jpulse.RingGemm(self.window // self.pulse, self.ring, implementation)

    @property
    def name(self):
        precision = "" if self.precision == "default" else f", {self.precision}"
        return f"RingGemm {self.ring}, pulse {self.pulse}, window {self.window}, 8 x {self.width}{precision}"

    @property
    def tolerance(self):
        return 1e-5 if self.precision == "highest" else 2e-2

    @property
    def shapes(self):
        if self.ring == "rows":
            return [(self.heads, self.pulse, self.width)] * 2
        return [(self.heads, self.pulse, self.window), (self.heads, self.width, self.pulse)]

    @property
    def elements(self):
        """The window (its new slot read as an input), that slot's write, `a` and the result."""
        return self.heads * ((self.window + 2 * self.pulse) * self.width + self.pulse * self.window)


@dataclasses.dataclass(frozen=True)
class Delay(Case):
    pulse: int
    channels: int
    delay: int
    overlap: int = 0

    def op(self, implementation):
        return jpulse.Delay(self.delay, self.overlap, implementation=implementation)

    @property
    def name(self):
        return f"Delay {self.delay}, overlap {self.overlap}, chunk {self.pulse} x {self.channels}"

    @property
    def shapes(self):
        return [(self.pulse, self.channels)]

    @property
    def elements(self):
        """The chunk read and stored, and the result written and read, unless from the chunk."""
        return self.channels * (3 * self.pulse + 2 * self.overlap + min(self.delay, self.pulse))


@dataclasses.dataclass(frozen=True)
class Gather(Case):
    """A lane is one index. No row is used twice, so none comes from the cache."""

    channels: int

    @property
    def name(self):
        return f"gather, rows of {self.channels}"

    @property
    def elements(self):
        return 2 * self.channels + 4 // jnp.dtype(self.dtype).itemsize

    def step(self, implementation):
        return lambda state, *args: (state, jpulse.gather(*args, implementation=implementation))

    def inputs(self, lanes):
        rows = 1 << lanes.bit_length()
        indices = jnp.arange(lanes, dtype=jnp.uint32) * np.uint32(2654435761) % rows
        return (), noise((rows, self.channels), self.dtype, 0), indices.astype(jnp.int32)


CASES = [
    *(
        Gemm(dtype, ring, *shape)
        for ring in ("rows", "contracted")
        for dtype, *shape in [
            ("bfloat16", 2, 250, 64),
            ("bfloat16", 14, 84, 128),
            ("float16", 16, 256, 128),
            ("float32", 1, 71, 128),
            ("float32", 16, 256, 64, "highest"),
        ]
    ),
    Delay("bfloat16", 16, 512, 100),
    Delay("float32", 14, 80, 70),
    Delay("float32", 4, 512, 40),
    Delay("float16", 1, 256, 9),
    Delay("bfloat16", 2, 128, 0, 128),
    Gather("float32", 1024),
    Gather("bfloat16", 512),
    Gather("float32", 80),
    Gather("float16", 128),
]


def noise(shape, dtype, seed):
    """Values spread over [-1, 1), from a hash that compiles much faster than `jax.random`."""
    x = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + np.uint32(seed * 0x1234567)
    for _ in range(2):
        x = (x ^ x >> 15) * np.uint32(0x9E3779B1)
    return (x.astype(jnp.float32) / 2.0**31 - 1).astype(dtype)


def relative_difference(actual, expected):
    pairs = zip(*(jax.tree.leaves(x) for x in (actual, expected)))
    largest = lambda x: jnp.abs(x).max().astype(jnp.float32)
    return jnp.stack([largest(a - b) / largest(b) for a, b in pairs]).max()


def start_compiling(case, lanes, implementations, pool):
    """A future for each program of one row, and what the default runs."""
    make = jax.jit(lambda: case.inputs(lanes)).lower()
    with jax.default_matmul_precision(case.precision):
        lower = lambda choice: jax.jit(case.step(choice), donate_argnums=0).lower(*make.out_info)
        chosen = lower(None)
        default = "pallas" if "mosaic_gpu" in chosen.as_text() else "xla"
        lowered = {choice: chosen if choice == default else lower(choice) for choice in implementations}
    lowered |= {"make": make, "compare": jax.jit(relative_difference).lower(*[chosen.out_info] * 2)}
    return {name: pool.submit(program.compile) for name, program in lowered.items()}, default


def device_seconds(step, state, *args):
    """The median time on the GPU, and each kernel's share in the last call."""
    from jax.experimental.mosaic.gpu import profiler

    def call():
        nonlocal state
        with jax.disable_jit(False):
            state, out = step(state, *args)
        return out

    # The profiler jits what it is given and repeats its arguments, which a donated state does not allow.
    with jax.disable_jit():
        _, runs = profiler.Cupti(finalize=False).measure(call, aggregate=False, iterations=7)()
    total = statistics.median(sum(ms for _, ms in run) for run in runs)
    return total / 1e3, [(name, round(ms * 1e3, 1)) for name, ms in runs[-1]]


def measure(case, lanes, futures, default, bandwidth):
    steps = {name: future.result() for name, future in futures.items()}
    make, compare = steps.pop("make"), steps.pop("compare")
    row = {
        "op": case.name,
        "dtype": case.dtype,
        "lanes": lanes,
        "bytes": case.bytes(lanes),
        "default": default,
    }
    row["floor_us"] = round(row["bytes"] / bandwidth * 1e6, 2)
    if "pallas" in steps:
        row["difference"] = float(compare(steps["pallas"](*make()), steps["xla"](*make())))
        assert row["difference"] <= case.tolerance, row
    for choice, step in steps.items():
        row[f"{choice}_wall_us"] = round(common.seconds_per_step(step, *make(), rounds=3) * 1e6, 1)
        if jax.default_backend() == "gpu":
            seconds, row[f"{choice}_launches_us"] = device_seconds(step, *make())
            row[f"{choice}_device_us"] = round(seconds * 1e6, 1)
    return row


def main():
    options = common.arguments(__doc__).parse_args()
    implementations = ("xla", "pallas")
    if obstacle := device_unsupported():
        print(f"skipping the kernels: {obstacle}", flush=True)
        implementations = ("xla",)
    cases, sizes = (CASES[::6], [2**16]) if options.quick else (CASES, [2**17, 2**24, LARGE])
    jobs = [(case, case.lanes_for(size)) for case in cases for size in sizes]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = [start_compiling(*job, implementations, pool) for job in jobs]
    bandwidth, rows = common.copy_bandwidth(2**16 if options.quick else 2**29), []
    for job, ready in zip(jobs, programs):
        rows.append(measure(*job, *ready, bandwidth))
        print(*(value for key, value in rows[-1].items() if "launches" not in key), sep=" | ", flush=True)
    common.save(options.out, "kernels", rows, bandwidth=bandwidth)


if __name__ == "__main__":
    main()
