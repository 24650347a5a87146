import os
import re
import socket
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from lanes import steps
from lanes.steps import chunks, on_host

import jpulse

COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")
SEATS = np.array([1, 0, -1, 3, 4, -1, 7, 6])


def cpu_mesh(shape=(4,), kind=AxisType.Auto):
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], (kind,) * len(shape), devices=jax.devices("cpu"))


def assert_same(a, b):
    chex.assert_trees_all_close(on_host(a), on_host(b), atol=1e-5)


@pytest.mark.parametrize("shape, kind", [((4,), AxisType.Explicit), ((2, 2), AxisType.Auto)])
def test_a_mesh_gives_the_same_with_no_collective(shape, kind):
    init, step = steps.own_carry(10)
    scaled = lambda state, gain, x: step(state, gain * x)
    plain, spread = (
        jpulse.Lanes(init, scaled, 8, in_axes=(None, 0), mesh=m) for m in (None, cpu_mesh(shape, kind))
    )
    want, state = plain.init(), spread.init()
    for turn in range(8):
        seats = SEATS if turn % 2 else None
        want, want_y = plain.step(want, 2.0, chunks(8, turn), seats=seats)
        state, y = spread.step(state, 2.0, chunks(8, turn), seats=seats)
        assert_same(y, want_y)
    assert_same(spread.reset(state, [6, 1]), plain.reset(want, [6, 1]))
    assert_same(spread.reset(state, SEATS > 3), plain.reset(want, SEATS > 3))
    assert_same(spread.put(state, 0, spread.take(state, 7)), plain.put(want, 0, spread.take(state, 7)))
    assert_same(spread.put(state, 5, plain.take(want, 2)), plain.put(want, 5, plain.take(want, 2)))
    assert all(x.sharding.is_equivalent_to(spread.sharding, x.ndim) for x in jax.tree.leaves(state))
    for lowered in (
        jax.jit(spread.step).lower(state, 2.0, chunks(8), seats=SEATS),
        jax.jit(spread.reset).lower(state, SEATS),
    ):
        assert not COLLECTIVE.search(lowered.compile().as_text())


def test_a_lane_is_seated_on_its_own_device():
    lanes = jpulse.Lanes(*steps.short_delay(0), 8, mesh=cpu_mesh())
    with pytest.raises(ValueError, match="its lane 7 is on device 3"):
        lanes.step(lanes.init(), chunks(4), seats=[7, 2, 4, 6])
    with pytest.raises(ValueError, match="3 seats do not divide"):
        lanes.step(lanes.init(), chunks(3), seats=[0, 2, 4])
    with pytest.raises(ValueError, match="6 lanes do not divide"):
        jpulse.Lanes(*steps.short_delay(0), 6, mesh=cpu_mesh())


def test_inside_the_callers_own_shard_map():
    lanes, mesh, x = jpulse.Lanes(*steps.scan_over_layers(10), 8), cpu_mesh(), chunks(8)
    turn = lambda state, x, seats: lanes.step(state, x, seats=seats)
    sharded = jax.jit(jax.shard_map(turn, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a")))
    local = np.where(SEATS < 0, -1, SEATS % 2)
    assert_same(sharded(on_host(lanes.init()), x, local), turn(lanes.init(), x, SEATS))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_plain_vmap_over_a_sharded_axis(kind):
    init, step = steps.ring(10)
    mesh, args = cpu_mesh(kind=kind), (steps.stacked(init(), 8), chunks(8))
    want = jax.vmap(step)(*args)
    with jax.set_mesh(mesh):
        args = jax.device_put(args, jax.P("a"))
        assert_same(jax.jit(jax.vmap(step))(*args), want)
        assert not COLLECTIVE.search(jax.jit(jax.vmap(step)).lower(*args).compile().as_text())


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "lanes.one_host", address]
    hosts = [
        subprocess.Popen(
            [*command, str(i)], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        for i in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=180)[0].decode() for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], outputs
    assert all("agrees on 4 devices" in output for output in outputs)


def test_a_state_with_an_empty_array_on_a_mesh():
    init, step = lambda: (np.zeros((0, 3), "f"), np.ones(2, "f")), lambda state, x: ((state[0], x), state[1])
    lanes = jpulse.Lanes(init, step, 4, mesh=jax.sharding.Mesh(np.array(jax.devices("cpu")), "lanes"))
    turn = jax.jit(lanes.step, donate_argnums=0)
    state, y = turn(lanes.init(), np.zeros((4, 2), "f"), seats=np.arange(4, dtype=np.int32))
    assert state[0].shape == (4, 0, 3) and y.tolist() == [[1, 1]] * 4
