"""One of two processes that share eight lanes: `python -m lanes.one_host ADDRESS INDEX`."""

import sys

import jax
import numpy as np
from lanes import steps

import jpulse


def main(address, index):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    init, step = steps.ring(10)
    spread = jpulse.Lanes(init, step, 8, mesh=jax.sharding.Mesh(np.array(jax.devices()), "lanes"))
    alone = jpulse.Lanes(init, step, 8)
    mine, seats = slice(2 * index, 2 * index + 2), np.array([1, 2, -1, 6], np.int32)
    share = lambda x: jax.make_array_from_process_local_data(spread.sharding, x[mine])

    state, want = spread.init(), alone.init()
    for turn in range(12):
        if turn == 8:  # A live stream moves from the first host to the second.
            state = spread.reset(spread.put(state, 6, spread.take(state, 1)), [1])
            want = alone.reset(alone.put(want, 6, alone.take(want, 1)), [1])
        x = steps.chunks(4, turn)
        state, y = spread.step(state, share(x), seats=share(seats))
        want, want_y = alone.step(want, x, seats=seats)
        for shard in y.addressable_shards:
            np.testing.assert_allclose(shard.data, want_y[shard.index], atol=1e-6)

    stream = jpulse.from_step(init, step, jpulse.Pulse((2, 8)))
    pool = jpulse.Pool(stream, lanes=2, devices=jax.local_devices())
    with pool.open() as handle:
        handle.write(x[index])
        assert pool.turn() == 1
        np.testing.assert_allclose(handle.read(), x[index], atol=1e-6)
    print(f"host {index} agrees on {jax.device_count()} devices")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
