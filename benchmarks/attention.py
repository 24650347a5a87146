"""One turn of windowed attention, in microseconds per layer: jpulse, its peers and the memory floor.

Every lane is in mid-stream, each at its own position. The floor reads the history, the queries and the new
frames once, and writes the new frames and the result once, at the card's measured copy bandwidth.
"""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import attention_peers as peers
from benchmarks import common

LAYERS = 24
LAUNCH_US = 5
# Operands are cut from a prime number of random values, which compiles far faster than a generator.
NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


@dataclasses.dataclass(frozen=True)
class Shape:
    name: str
    lanes: int
    seats: int
    history: int
    pulse: int
    block: int = 1
    heads: int = 8
    kv_heads: int = 8
    dim: int = 128
    dtype: str = "bfloat16"
    positions: bool = False

    @property
    def table_rows(self):
        return self.history + 2 * self.block - 1

    @property
    def bytes(self):
        frames = self.kv_heads * (2 * self.history + 4 * self.pulse)
        frames += self.heads * self.pulse * (2 + self.positions)
        return self.seats * frames * self.dim * jnp.dtype(self.dtype).itemsize


def table_a(lanes, seats, window):
    return Shape("A", lanes, seats, window - 16, 16, block=16)


def mimi(lanes, seats, dtype):
    return Shape("Mimi", lanes, seats, 249, 2, dim=64, dtype=dtype)


def nemotron(lanes, seats, pulse):
    return Shape("Nemotron", lanes, seats, 70, pulse, block=pulse, positions=True)


SHAPES = [
    *(table_a(*sizes) for sizes in ((256, 256, 128), (1024, 1024, 128), (512, 256, 128), (256, 256, 256))),
    *(mimi(256, 256, dtype) for dtype in ("float32", "bfloat16")),
    *(nemotron(256, 256, pulse) for pulse in (2, 14)),
]
# Tuning XLA's peers takes most of the run, so these get them only with --all-peers.
WIDER = [
    mimi(1024, 1024, "bfloat16"),
    mimi(512, 256, "float32"),
    *(nemotron(*sizes) for sizes in ((1024, 1024, 2), (512, 256, 2), (256, 256, 1), (256, 256, 7))),
    Shape("grouped heads", 256, 256, 255, 4, heads=32, dtype="float16"),
    Shape("heads of 40", 3000, 3000, 99, 3, dim=40),
    Shape("heads of 80", 256, 256, 199, 5, dim=80),
    Shape("heads of 96", 256, 256, 127, 8, dim=96, dtype="float32"),
    Shape("window 1,024", 256, 256, 1023, 1, dim=64),
    Shape("window 4,096", 64, 64, 4095, 4, dim=64),
]
QUICK = [
    Shape("quick", 4, 2, 6, 2, block=2, heads=2, kv_heads=2, dim=8, dtype="float32", positions=True),
    Shape("quick", 2, 2, 5, 2, heads=4, kv_heads=2, dim=8, dtype="float32"),
]


class Jpulse:
    """A stack of `RingAttention` layers on one clock, served by `Lanes`."""

    def __init__(self, shape, implementation=None):
        self.shape = shape
        self.op = jpulse.RingAttention(
            shape.history // shape.block, 0, shape.block, implementation=implementation
        )
        self.frames = jax.ShapeDtypeStruct((shape.pulse, shape.kv_heads, shape.dim), shape.dtype)

    def layout(self, x):
        return x

    def start(self, keys, values, steps):
        turned = peers.turned(jnp.stack([keys, values], axis=-2), steps * self.shape.pulse)
        return jnp.moveaxis(turned, 1, 3), jnp.stack([steps, 0 * steps], axis=1).astype(jnp.uint32)

    def step(self, state, seats, q, k, v, asking, position_keys):
        empty = lambda: self.op.init(self.frames, self.frames)

        def step(state, q, k, v, asking, position_keys):
            (buffers, clock), kept, results = state, [], [q]
            for buffer, table in zip(buffers, position_keys):
                layer = empty()._replace(buffer=buffer, clock=clock)
                layer, y = self.op.step(
                    layer, results[-1], k, v, position_queries=asking, position_keys=table
                )
                kept.append(layer.buffer)
                results.append(y)
            return (kept, layer.clock), (results[1], results[-1])

        init = lambda: ([empty().buffer for _ in position_keys], empty().clock)
        lanes = jpulse.Lanes(init, step, self.shape.lanes, in_axes=(0, 0, 0, 0, None))
        return lanes.step(state, q, k, v, asking, position_keys, seats=seats)


def operands(shape, contender, layers, noise):
    """One layer's state, and a turn's arguments. Every contender gets the same numbers."""
    rng = np.random.default_rng(0)

    def draw(*size):
        index = jnp.arange(np.prod(size), dtype=jnp.uint32) + np.uint32(rng.integers(len(noise)))
        return noise[index % len(noise)].reshape(size).astype(shape.dtype)

    past = peers.ring_length(shape) - shape.pulse
    history = [draw(shape.lanes, past, shape.kv_heads, shape.dim) for _ in range(2)]
    steps = jnp.asarray(rng.integers(past, 2**20, shape.lanes), jnp.int32)
    seats = jnp.asarray(np.sort(rng.permutation(shape.lanes)[: shape.seats]), jnp.int32)
    heads = shape.heads, shape.kv_heads, shape.kv_heads, shape.heads
    q, k, v, asking = (contender.layout(draw(shape.seats, shape.pulse, n, shape.dim)) for n in heads)
    tables = (
        list(draw(layers, shape.table_rows, shape.heads, shape.dim)) if shape.positions else [None] * layers
    )
    arguments = seats if shape.seats < shape.lanes else None, q, k, v, asking if shape.positions else None
    return contender.start(*history, steps), (*arguments, tables)


def compile_operands(shape, contender, layers):
    return jax.jit(lambda noise: operands(shape, contender, layers, noise)).lower(NOISE).compile()


def compile_turn(shape, contender, layers):
    (layer, clock), arguments = jax.eval_shape(lambda noise: operands(shape, contender, layers, noise), NOISE)
    return jax.jit(contender.step, donate_argnums=0).lower(([layer] * layers, clock), *arguments).compile()


def measure(make, turn):
    """Seconds per turn, and the first layer's first result."""
    (layer, clock), arguments = make(NOISE)
    state, (result, _) = turn(([jax.tree.map(jnp.copy, layer) for _ in arguments[-1]], clock), *arguments)
    return common.seconds_per_step(turn, state, *arguments, calls=10, rounds=3), np.asarray(
        result, np.float32
    )


def summary(shape, measured, layers, bandwidth):
    """A row of the table, once every peer is seen to agree with jpulse."""
    ours = peers.heads_first(shape, measured["jpulse"][1])
    others = {name: y for name, (_, y) in measured.items() if name != "jpulse"}
    errors = {name: float(np.linalg.norm(y - ours) / np.linalg.norm(y)) for name, y in others.items()}
    assert all(error < (1e-2 if shape.dtype == "bfloat16" else 2e-3) for error in errors.values()), errors
    times = {name: round(seconds / layers * 1e6, 1) for name, (seconds, _) in measured.items()}
    floor = shape.bytes / bandwidth * 1e6
    return {
        **dataclasses.asdict(shape),
        "floor_us": round(floor, 1),
        "us": times,
        "share_of_floor": round(floor / (times["jpulse"] - LAUNCH_US), 2) if floor > LAUNCH_US else None,
        "lead_over_best_peer": round(min(times[name] for name in others) / times["jpulse"], 2),
        "greatest_relative_error": float(f"{max(errors.values()):.2g}"),
    }


def main():
    parser = common.arguments(__doc__)
    parser.add_argument("--all-peers", action="store_true", help="time XLA's peers on the wider shapes too")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.55")  # PyTorch needs the rest.
    shapes, layers = (QUICK, 2) if options.quick else (SHAPES + WIDER, LAYERS)
    on_gpu = jax.default_backend() == "gpu"
    with_torch = on_gpu and common.installed("torch")
    if not on_gpu:
        print("skipping torch and cuDNN: no GPU", flush=True)

    def contenders(shape):
        found = {"jpulse": Jpulse(shape)}
        if options.all_peers or not with_torch or shape not in WIDER:
            found |= {"xla_shift": peers.XlaShift(shape), "xla_ring": peers.XlaRing(shape)}
        return found | ({"cudnn_ring": peers.CudnnRing(shape)} if on_gpu and shape.name == "A" else {})

    # XLA tunes its peers on the device, which other threads would disturb, so those are compiled later.
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        ours = {shape: threads.submit(compile_turn, shape, Jpulse(shape), layers) for shape in shapes}
        makers = {
            (shape, name): threads.submit(compile_operands, shape, contender, layers)
            for shape in shapes
            for name, contender in ({"xla_ring": peers.XlaRing(shape)} | contenders(shape)).items()
        }
    bandwidth, rows = common.copy_bandwidth(2**20 if options.quick else 2**29), []
    facts = {"layers": layers, "launch_us": LAUNCH_US, "copy_tb_per_s": round(bandwidth / 1e12, 2)}
    for shape in shapes:
        measured = {}
        for name, contender in contenders(shape).items():
            turn = ours[shape].result() if name == "jpulse" else compile_turn(shape, contender, layers)
            measured[name] = measure(makers[shape, name].result(), turn)
        if with_torch:
            state, arguments = makers[shape, "xla_ring"].result()(NOISE)
            measured["torch_ring"] = peers.torch_ring(shape, *state, *arguments)
        rows.append(summary(shape, measured, layers, bandwidth))
        shown = ("name", "lanes", "seats", "history", "pulse", "dtype", "floor_us", "us", "share_of_floor")
        print(*(rows[-1][key] for key in shown), flush=True)
        common.save(options.out, "attention", rows, packages=("torch",) * with_torch, **facts)


if __name__ == "__main__":
    main()
