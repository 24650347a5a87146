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
    *(mimi(lanes, seats, "float32") for lanes, seats in ((1, 1), (256, 256), (512, 256))),
    *(mimi(lanes, lanes, "bfloat16") for lanes in (256, 1024)),
    *(nemotron(256, 256, pulse) for pulse in (1, 2, 7, 14)),
    *(nemotron(lanes, seats, 2) for lanes, seats in ((1, 1), (1024, 1024), (512, 256))),
    Shape("grouped heads", 256, 256, 255, 4, heads=32, dtype="float16"),
    Shape("heads of 40", 3000, 3000, 99, 3, dim=40),
    Shape("heads of 80", 256, 256, 199, 5, dim=80),
    Shape("heads of 96", 256, 256, 127, 8, dim=96, dtype="float32"),
    Shape("window 1,024", 256, 256, 1023, 1, dim=64),
    Shape("window 4,096", 64, 64, 4095, 4, dim=64),
    Shape("window 4,096", 3, 3, 4095, 4, dim=64),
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
        def lane(keys, values, steps):
            state = self.op.init(self.frames, self.frames)
            state = state._replace(clock=state.clock.at[0].set(steps.astype(jnp.uint32)))
            pulses = [x.reshape(-1, *self.frames.shape) for x in (keys, values)]
            return jax.lax.scan(lambda state, x: (self.op.step(state, x[0], *x)[0], None), state, pulses)[0]

        return tuple(jax.vmap(lane)(keys, values, steps))

    def step(self, state, seats, q, k, v, asking, position_keys):
        empty = lambda: self.op.init(self.frames, self.frames)

        def step(state, q, k, v, asking, position_keys):
            (buffers, clock), kept = state, []
            for buffer, table in zip(buffers, position_keys):
                layer = empty()._replace(buffer=buffer, clock=clock)
                layer, q = self.op.step(layer, q, k, v, position_queries=asking, position_keys=table)
                kept.append(layer.buffer)
            return (kept, layer.clock), q

        init = lambda: ([empty().buffer for _ in position_keys], empty().clock)
        lanes = jpulse.Lanes(init, step, self.shape.lanes, in_axes=(0, 0, 0, 0, None))
        return lanes.step(state, q, k, v, asking, position_keys, seats=seats)


def operands(shape, contender, layers):
    """One layer's state, and a turn's arguments. Every contender gets the same numbers."""
    keys = iter(jax.random.split(jax.random.key(0), 9))
    draw = lambda *size: jax.random.normal(next(keys), size, shape.dtype)
    past = peers.ring_length(shape) - shape.pulse
    history = [draw(shape.lanes, past, shape.kv_heads, shape.dim) for _ in range(2)]
    steps = jax.random.randint(next(keys), (shape.lanes,), past, 2**20)
    seats = jnp.sort(jax.random.permutation(next(keys), shape.lanes)[: shape.seats])
    heads = shape.heads, shape.kv_heads, shape.kv_heads, shape.heads
    q, k, v, asking = (contender.layout(draw(shape.seats, shape.pulse, n, shape.dim)) for n in heads)
    tables = list(draw(layers, shape.table_rows, shape.heads, shape.dim))
    positions = (asking, tables) if shape.positions else (None, [None] * layers)
    return contender.start(*history, steps), (
        seats if shape.seats < shape.lanes else None,
        q,
        k,
        v,
        *positions,
    )


def compile_all(shape, contender, layers):
    """Programs that give the operands, one layer's result and a turn."""
    make = jax.jit(lambda: operands(shape, contender, layers))
    (layer, clock), arguments = jax.eval_shape(make)

    def one_layer(state, arguments):
        y = contender.step(([state[0]], state[1]), *arguments[:-1], arguments[-1][:1])[1]
        return (peers.heads_first(shape, y) if isinstance(contender, Jpulse) else y).astype(jnp.float32)

    return (
        make.lower().compile(),
        jax.jit(one_layer).lower((layer, clock), arguments).compile(),
        jax.jit(contender.step, donate_argnums=0).lower(([layer] * layers, clock), *arguments).compile(),
    )


def measure(make, one_layer, turn):
    """Seconds per turn, and one layer's result."""
    (layer, clock), arguments = make()
    result = np.asarray(one_layer((layer, clock), arguments))
    state = [jax.tree.map(jnp.copy, layer) for _ in arguments[-1]], clock
    return common.seconds_per_step(turn, state, *arguments, calls=5, rounds=3), result


def contenders(shape, on_gpu):
    found = {"jpulse": Jpulse(shape), "xla_shift": peers.XlaShift(shape), "xla_ring": peers.XlaRing(shape)}
    return found | ({"cudnn_ring": peers.CudnnRing(shape)} if on_gpu and shape.name == "A" else {})


def run(shape, programs, layers, bandwidth, with_torch):
    measured = {name: measure(*program.result()) for name, program in programs.items()}
    if with_torch:
        (layer, positions), arguments = programs["xla_ring"].result()[0]()
        measured["torch_ring"] = peers.torch_ring(shape, layer, positions, *arguments)
    want = measured["xla_shift"][1]
    errors = {
        name: float(np.linalg.norm(y - want) / np.linalg.norm(want)) for name, (_, y) in measured.items()
    }
    assert all(error < (2e-3 if shape.dtype != "bfloat16" else 1e-2) for error in errors.values()), errors
    times = {name: round(seconds / layers * 1e6, 1) for name, (seconds, _) in measured.items()}
    floor, best_peer = shape.bytes / bandwidth * 1e6, min(t for name, t in times.items() if name != "jpulse")
    return {
        **dataclasses.asdict(shape),
        "floor_us": round(floor, 1),
        "us": times,
        "share_of_floor": round(floor / (times["jpulse"] - LAUNCH_US), 2) if floor > LAUNCH_US else None,
        "lead_over_best_peer": round(best_peer / times["jpulse"], 2),
        "relative_error": float(f"{errors['jpulse']:.2g}"),
    }


def main():
    options = common.arguments(__doc__).parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.55")  # PyTorch needs the rest.
    shapes, layers = (QUICK, 2) if options.quick else (SHAPES, LAYERS)
    on_gpu = jax.default_backend() == "gpu"
    with_torch = on_gpu and common.installed("torch")
    if not on_gpu:
        print("skipping torch and cuDNN: no GPU", flush=True)
    # Compilation tunes on the device, so all of it ends before anything is timed.
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        programs = [
            {
                name: threads.submit(compile_all, shape, x, layers)
                for name, x in contenders(shape, on_gpu).items()
            }
            for shape in shapes
        ]
    bandwidth, rows = common.copy_bandwidth(2**20 if options.quick else 2**29), []
    for shape, compiled in zip(shapes, programs):
        rows.append(run(shape, compiled, layers, bandwidth, with_torch))
        shown = ("name", "lanes", "seats", "history", "pulse", "dtype", "floor_us", "us", "share_of_floor")
        print(*(rows[-1][key] for key in shown), flush=True)
    facts = {"layers": layers, "launch_us": LAUNCH_US, "copy_tb_per_s": round(bandwidth / 1e12, 2)}
    common.save(options.out, "attention", rows, packages=("torch",) * with_torch, **facts)


if __name__ == "__main__":
    main()
