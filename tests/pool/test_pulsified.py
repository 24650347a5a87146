import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pool.streams import PULSE, finish, pulsified, signal, whole_network

import jpulse
from jpulse import Pulse


def test_lanes_end_and_drain_separately_beside_nan():
    lanes, rng = pulsified().lanes(6), np.random.default_rng(0)
    step, state = jax.jit(lanes.step, donate_argnums=0), lanes.init()
    signals = {5: signal(1), 0: signal(8, 1), 3: signal(23, 2), 1: signal(30) * np.nan}
    rest, parts, offsets = dict(signals), {lane: [] for lane in signals}, signal(6, 3)
    while not all(lanes.done(state)[lane] for lane in signals):
        seats = rng.permutation([*signals, -1])[:3]
        x, lengths = np.full((3, PULSE, 3), np.nan, "f"), np.zeros(3, np.int32)
        for row in np.flatnonzero(seats >= 0):
            piece, rest[seats[row]] = np.split(rest[seats[row]], [PULSE])
            x[row, : len(piece)], lengths[row] = piece, len(piece)
        state, out = step(state, 2.0, x, offsets[seats], seats=seats, length=lengths)
        data, valid = jax.device_get(out)
        assert not data[~valid].any() and not valid[seats < 0].any()
        for row in np.flatnonzero(seats >= 0):
            parts[seats[row]].append(data[row][valid[row]])
    for lane in (5, 0, 3):
        want = whole_network(2.0, signals[lane], offsets[lane])
        np.testing.assert_allclose(np.concatenate(parts[lane]), want, atol=1e-4)
    assert not lanes.done(state)[2]


def test_a_turn_copies_no_ring():
    lanes = jpulse.pulsify(lambda x: x + jnp.pad(x, [(2**12, 0), (0, 0)])[: len(x)], Pulse((4, 8))).lanes(64)
    args = jax.eval_shape(lanes.init), np.zeros((4, 4, 8), "f")
    compiled = jax.jit(lanes.step, donate_argnums=0).lower(*args, seats=np.arange(4)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**12 * 8 * 4 / 4


def test_a_pool_refuses_a_signal_under_min_length():
    reflect = lambda x: jnp.pad(x, 3, "reflect")
    pool = jpulse.Pool(jpulse.pulsify(reflect, Pulse(2)), lanes=1)
    handle, x = pool.open(), np.arange(4, dtype="f")
    handle.write(x[:3])
    with pytest.raises(ValueError, match="at least 4 frames"):
        handle.end()
    assert finish(pool, handle, x[3:]).tolist() == np.pad(x, 3, "reflect").tolist()


@pytest.mark.parametrize("multiple", [1, 4])
def test_two_rates_and_several_shared_arguments(multiple):
    def mix(layer, fast, scale, slow):
        pairs = jnp.pad(fast, [(0, 0), (0, 1)])
        return {"slow": layer["act"](pairs[:, :-1:2].T @ layer["w"]) * scale + slow, "fast": pairs[:, 1:] + 1}

    layer = {"act": jnp.tanh, "w": np.array([1, -2, 3], "f")}
    stream = jpulse.pulsify(mix, layer, Pulse((3, 4), axis=1, multiple=multiple), 1.0, Pulse(2))
    for shared in ((layer, 3.0), stream.prepare(layer, 3.0)):
        pool = jpulse.Pool(stream, *shared, lanes=1)
        for frames in (1, 8, 9):
            fast, slow = signal(frames).T, np.arange(-(-frames // 2), dtype="f")
            got = finish(pool, pool.open(), fast, slow)
            fast = np.pad(fast, [(0, 0), (0, -frames % multiple)])
            want = mix(layer, fast, 3.0, np.pad(slow, (0, -(-fast.shape[1] // 2) - len(slow))))
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, want)
