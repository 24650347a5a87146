"""100,000 turns of a pool whose streams join, pause, end and hang up: resident memory and compilations.

Every stream that runs to its end is compared with its whole-signal result. Memory is read from /proc.
"""

import os
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jpulse
from benchmarks import common

LANES, PULSE, CHANNELS, ECHO = 32, 8, 16, 100
MOST_GROWTH = 1.02


def echo(x, gain, xp=jnp):
    """A long history, one frame of look-ahead, and a gain for each stream."""
    return gain * (xp.pad(x, ((ECHO, 0), (0, 0)))[:-ECHO] + xp.pad(x, ((0, 1), (0, 0)))[1:])


class Client:
    def __init__(self, pool, rng):
        self.rng, self.gain = rng, np.float32(rng.normal())
        self.signal = rng.standard_normal((rng.integers(1, 100 * PULSE), CHANNELS), np.float32)
        self.hangs_up, self.position, self.parts = rng.random() < 0.1, 0, []
        self.handle = pool.open(self.gain)

    def is_over(self):
        """Reads, writes a piece of random length, and says whether the lane is free again."""
        self.parts.append(self.handle.read())
        if self.position < len(self.signal):
            start, self.position = self.position, self.position + self.rng.integers(2 * PULSE)
            self.handle.write(self.signal[start : self.position])
            return False
        self.handle.end()
        if self.handle.done:
            np.testing.assert_allclose(
                np.concatenate(self.parts), echo(self.signal, self.gain, np), atol=1e-5
            )
        elif not self.hangs_up:
            return False
        self.handle.close()
        return True


def resident_megabytes():
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, 1)


def main():
    options = common.arguments(__doc__).parse_args()
    turns = 500 if options.quick else 100_000
    stream = jpulse.pulsify(echo, jpulse.Pulse((PULSE, CHANNELS)), jpulse.PerLane(np.float32(1)))
    pool, rng = jpulse.Pool(stream, lanes=LANES), np.random.default_rng(0)
    compiles = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append(event) if event.endswith("backend_compile_duration") else None
    )

    clients, opened, rows = [], 0, []
    for turn in range(1, turns + 1):
        # The load swells and ebbs, so that every seat count is used.
        while len(clients) < LANES * np.sin(turn / 500) ** 2:
            clients.append(Client(pool, rng))
            opened += 1
        clients = [client for client in clients if not client.is_over()]
        pool.turn()
        if turn % (turns // 10) == 0:
            row = {
                "turns": turn,
                "streams": opened,
                "resident_mb": resident_megabytes(),
                "compiles": len(compiles),
            }
            rows.append(row)
            print(row, flush=True)

    common.save(options.out, "soak", rows, lanes=LANES)
    if compiles or rows[-1]["resident_mb"] > MOST_GROWTH * rows[0]["resident_mb"]:
        sys.exit("a turn compiled, or memory grew")


if __name__ == "__main__":
    main()
