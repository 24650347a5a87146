"""What a turn costs: 256 seats among 256 lanes and among 8,192, and a pool's host time at 1,024 seats.

Seats are scattered over the lanes and stay the same from turn to turn, so both pools touch as many bytes. The
peer gathers the seats' whole states, steps them under vmap and scatters them back. The pool's step only adds
a delayed frame, and `host_us` is the part of its turn that the calling thread spends working and not waiting.
"""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import common

ROUNDS = 9


def attention(small):
    op = jpulse.RingAttention(60 if small else 112)
    x = (
        jax.ShapeDtypeStruct((4, 4, 64), jnp.float32)
        if small
        else jax.ShapeDtypeStruct((16, 8, 128), jnp.bfloat16)
    )
    return lambda: op.init(x, x), op.step, (x, x, x)


def ring_gemm(small):
    op = jpulse.RingGemm(16 if small else 8)
    x = (
        jax.ShapeDtypeStruct((4, 4, 64), jnp.float32)
        if small
        else jax.ShapeDtypeStruct((8, 16, 128), jnp.bfloat16)
    )
    return lambda: op.init(x), op.step, (x, x)


def convolutions(_):
    """Six dilated layers of two taps, whose histories range from a shifted buffer to a ring."""
    x, ops = jax.ShapeDtypeStruct((16, 64), jnp.float32), [jpulse.Delay(3**i) for i in range(6)]
    weights = np.random.default_rng(0).standard_normal((len(ops), 2, 64, 64), np.float32) / 11

    def step(states, x):
        states = list(states)
        for i, op in enumerate(ops):
            states[i], past = op.step(states[i], x)
            x = jnp.tanh(past @ weights[i, 0] + x @ weights[i, 1])
        return states, x

    return lambda: [op.init(x) for op in ops], step, (x,)


def gather_and_scatter(step):
    def turn(state, *xs, seats):
        state, mine = jax.lax.optimization_barrier((state, jax.tree.map(lambda x: x[seats], state)))
        mine, y = jax.vmap(step)(mine, *xs)
        return jax.tree.map(lambda x, new: x.at[seats].set(new, unique_indices=True), state, mine), y

    return turn


class Contender:
    """One compiled turn and the state that it donates."""

    def __init__(self, lanes, turn, xs):
        seats = np.random.default_rng(0).permutation(lanes.n)[: len(xs[0])]
        self.state, self.xs, self.seats = lanes.init(), xs, jnp.asarray(seats, jnp.int32)
        self.turn = jax.jit(turn, donate_argnums=0).lower(self.state, *xs, seats=self.seats).compile()

    def __call__(self):
        self.state, y = self.turn(self.state, *self.xs, seats=self.seats)
        return y


def time_seats(workload, seats, lane_counts, calls):
    init, step, examples = workload(jax.default_backend() == "cpu")
    keys = jax.random.split(jax.random.key(0), len(examples))
    xs = [jax.random.normal(key, (seats, *x.shape), x.dtype) for key, x in zip(keys, examples)]
    few, many = (jpulse.Lanes(init, step, n) for n in lane_counts)
    turns = {
        "few_lanes": (few, few.step),
        "many_lanes": (many, many.step),
        "gathered": (many, gather_and_scatter(step)),
    }
    contenders = {name: Contender(*pair, xs) for name, pair in turns.items()}

    state, plain = jpulse.Lanes(init, step, seats).init(), jax.jit(jax.vmap(step))
    for _ in range(20):
        state, want = plain(state, *xs)
        got = [contender() for contender in contenders.values()]
    want = np.asarray(want, np.float32)
    for y in got:
        np.testing.assert_allclose(np.asarray(y, np.float32), want, atol=0.02 * np.abs(want).max())

    # Rounds alternate between the contenders, so that drift in the machine's speed hits all alike.
    timed = lambda call: common.seconds_per_call(call, jax.block_until_ready, calls=calls, rounds=1)
    rounds = [[timed(contender) for contender in contenders.values()] for _ in range(ROUNDS)]
    micros = {f"{name}_us": round(1e6 * statistics.median(x), 1) for name, x in zip(contenders, zip(*rounds))}
    ratio = round(micros["many_lanes_us"] / micros["few_lanes_us"], 3)
    return {"step": workload.__name__, "seats": seats, "lanes": list(lane_counts), **micros, "ratio": ratio}


def time_host(seats, frames, turns):
    op, chunk = jpulse.Delay(1), np.arange(frames, dtype=np.float32)

    def step(state, x):
        state, past = op.step(state, x)
        return state, x + past

    stream = jpulse.from_step(lambda: op.init(chunk), step, jpulse.Pulse(frames))
    pool = jpulse.Pool(stream, lanes=seats, seat_counts=[seats])
    handles, phases = [pool.open() for _ in range(seats)], []
    for _ in range(turns):
        start = time.perf_counter()
        for handle in handles:
            handle.write(chunk)
        written, busy = time.perf_counter(), time.thread_time()
        stepped = pool.turn()
        busy, turned = time.thread_time() - busy, time.perf_counter()
        results = [handle.read() for handle in handles]
        phases.append((written - start, turned - written, busy, time.perf_counter() - turned))
    assert stepped == seats
    np.testing.assert_array_equal(results, np.broadcast_to(chunk + np.roll(chunk, 1), (seats, frames)))

    lanes, batch = jpulse.Lanes(lambda: op.init(chunk), step, seats), np.stack([chunk] * seats)
    state, bare = lanes.init(), jax.jit(lanes.step, donate_argnums=0)

    def bare_turn():
        nonlocal state
        state, y = bare(state, batch)
        return np.asarray(y)

    write, turn, host, read = (1e6 * statistics.median(phase) for phase in zip(*phases))
    return {
        "step": "pool",
        "seats": seats,
        "pulse_bytes": chunk.nbytes,
        "turn_us": round(turn, 1),
        "host_us": round(host, 1),
        "bare_jit_us": round(1e6 * common.seconds_per_call(bare_turn, jax.block_until_ready), 1),
        "write_us": round(write / seats, 2),
        "read_us": round(read / seats, 2),
    }


def main():
    options = common.arguments(__doc__).parse_args()
    seats, lane_counts, calls = (4, (4, 64), 1) if options.quick else (256, (256, 8192), 20)
    rows = []
    for workload in (attention, ring_gemm, convolutions):
        rows.append(time_seats(workload, seats, lane_counts, calls))
        print(rows[-1], flush=True)
    for frames in (16, 160, 1920):
        rows.append(time_host(4 * seats, frames, 5 * calls))
        print(rows[-1], flush=True)
    common.save(options.out, f"seats_{jax.default_backend()}", rows)


if __name__ == "__main__":
    main()
