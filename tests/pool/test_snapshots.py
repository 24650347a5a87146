import os
import pathlib
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pool import stored_streams as stored
from pool.streams import finish

import jpulse
from jpulse import Pulse, Snapshot

STORED = pathlib.Path(__file__).with_name("stored")
X = np.sin(np.arange(20, dtype="f"))


@pytest.mark.parametrize("name", stored.STREAMS)
def test_stored_snapshots_of_every_format_finish_their_signals(name):
    make, whole = stored.STREAMS[name]
    pool, want = jpulse.Pool(make(), stored.GAIN, lanes=1), whole(stored.GAIN, stored.SIGNAL, stored.OFFSET)
    for moment, (written, _, ended) in stored.MOMENTS.items():
        old, new = (STORED / number / f"{name}-{moment}".replace(" ", "-") for number in "12")
        for snapshot in (Snapshot.load(old), pickle.loads(old.read_bytes()), Snapshot.load(new)):
            # JAX's releases trace their random numbers differently.
            alike = name != "noise" or snapshot.header.get("jax") == jax.__version__
            got = finish(
                pool, pool.resume(snapshot, check_function=alike), *[stored.SIGNAL[written:]] * (not ended)
            )
            np.testing.assert_allclose(got, want, atol=0.02 if name == "attention" else 1e-4)


def scaled(op):
    return jpulse.pulsify(lambda gain, x: gain * op(x), 1.0, Pulse(2))


def midway(pool, *per_lane, x=X):
    with pool.open(*per_lane) as handle:
        handle.write(x[:9])
        pool.turn(), pool.turn()
        return handle.snapshot()


@pytest.fixture(scope="module")
def pool():
    return jpulse.Pool(scaled(jnp.cumsum), 2.0, lanes=1)


def test_keys_and_bfloat16_survive_a_file(tmp_path):
    def model(x, key):
        def cell(key, frame):
            key, own = jax.random.split(key)
            return key, frame + jax.random.randint(own, (), 0, 8).astype(x.dtype)

        return jax.lax.scan(cell, key, jnp.pad(x, (3, 0))[:-3])[1]

    key, x = jax.random.key(7), np.arange(20).astype(jnp.bfloat16)
    pool = jpulse.Pool(jpulse.pulsify(model, Pulse(2, jnp.bfloat16), jpulse.PerLane(key)), lanes=1)
    midway(pool, key, x=x).save(tmp_path / "call")
    got = finish(pool, pool.resume(Snapshot.load(tmp_path / "call")), x[9:])
    np.testing.assert_array_equal(got, model(x, key), strict=True)


def test_another_function_is_refused_though_its_shapes_fit(pool):
    for op in (jax.lax.cummax, lambda x: jnp.cumsum(2 * x)):
        other = jpulse.Pool(scaled(op), 2.0, lanes=1)
        with pytest.raises(ValueError, match="does something else"):
            other.resume(midway(pool))
        assert other.open_count == 0


def test_other_weights_are_refused_unless_meant(pool):
    other = jpulse.Pool(scaled(jnp.cumsum), 3.0, lanes=1)
    with pytest.raises(ValueError, match="other weights"):
        other.resume(midway(pool))
    got = finish(other, other.resume(midway(pool), check_weights=False), X[9:])
    np.testing.assert_allclose(got, np.cumsum(X) * np.where(np.arange(20) < 4, 2, 3), atol=1e-5)


def test_weights_that_the_function_closes_over_count_too():
    filtered = lambda taps: jpulse.pulsify(lambda x: jnp.convolve(x, np.float32(taps))[:-1], Pulse(2))
    a, b = (jpulse.Pool(filtered(taps), lanes=1) for taps in ([1, 2], [1, 3]))
    with pytest.raises(ValueError, match="other weights"):
        b.resume(midway(a))


def test_the_same_weights_pass_whether_prepared_or_not(pool):
    stream = scaled(jnp.cumsum)
    for prepared in (stream.prepare(2.0), jax.jit(stream.prepare)(2.0)):
        other = jpulse.Pool(stream, prepared, lanes=1)
        np.testing.assert_allclose(
            finish(other, other.resume(midway(pool)), X[9:]), 2 * np.cumsum(X), atol=1e-5
        )


def test_the_same_function_in_another_process_is_the_same_stream(pool, tmp_path):
    code = f"""
import jax.numpy as jnp, jpulse, pickle
stream = jpulse.pulsify(lambda level, signal: level * jnp.cumsum(signal), 1.0, jpulse.Pulse(2))
pickle.dump(stream.step(stream.init(), 2.0, jnp.ones(2))[0], open({str(tmp_path / "state")!r}, "wb"))
with jpulse.Pool(stream, 2.0, lanes=1).open() as handle:
    handle.write([1.0, 2.0, 3.0])
    handle.snapshot().save({str(tmp_path / "call")!r})
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert finish(pool, pool.resume(Snapshot.load(tmp_path / "call")), [4.0]).tolist() == [2, 6, 12, 20]
    state = pickle.loads((tmp_path / "state").read_bytes())
    assert scaled(jnp.cumsum).step(state, 2.0, jnp.ones(2))[1].data.tolist() == [6, 8]


def test_a_cut_or_foreign_file_is_named(pool, tmp_path):
    path = tmp_path / "call"
    midway(pool).save(path)
    files = path.read_bytes(), (STORED / "1" / "attention-midway").read_bytes()
    cuts = [data[:size] for data in files for size in range(0, len(data) - 1, 97)]
    np.savez(tmp_path / "other.npz", x=X)
    for data in (*cuts, b"RIFF....WAVE", pickle.dumps({"x": X}), (tmp_path / "other.npz").read_bytes()):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"call is .*(snapshot|cut short)"):
            Snapshot.load(path)


def test_a_later_format_asks_for_an_upgrade(pool, tmp_path):
    snapshot = midway(pool)
    Snapshot({**snapshot.header, "format": 99}, snapshot.arrays).save(tmp_path / "call")
    with pytest.raises(ValueError, match=r"format 99.*upgrade jpulse"):
        Snapshot.load(tmp_path / "call")


def test_loading_runs_no_code(tmp_path):
    class Eager:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "call").write_bytes(pickle.dumps(Eager()))
    with pytest.raises(ValueError, match=r"not .*snapshot"):
        Snapshot.load(tmp_path / "call")
    assert not (tmp_path / "ran").exists()


def test_a_state_of_another_stream_is_refused():
    difference = lambda x: x - jnp.pad(x, (1, 0))[:-1]
    one, eight = (jpulse.pulsify(difference, Pulse(frames)) for frames in (1, 8))
    total = jpulse.pulsify(lambda x: x + jnp.pad(x, (1, 0))[:-1], Pulse(1))
    lanes = one.lanes(2)
    for other in (eight, total):
        assert jax.tree.leaves(jax.tree.map(np.shape, other.init())) == jax.tree.leaves(
            jax.tree.map(np.shape, one.init())
        )
        with pytest.raises(ValueError, match="not the state of"):
            one.step(other.init(), jnp.ones(1))
        with pytest.raises(ValueError, match="not the state of"):
            lanes.put(lanes.init(), 0, other.init())
        with pytest.raises(ValueError, match="not a state of these lanes"):
            lanes.step(other.lanes(2).init(), jnp.ones((2, 1)))
