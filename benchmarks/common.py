"""What every benchmark shares: the timer, the card's copy bandwidth and the results file."""

import argparse
import importlib.metadata
import importlib.util
import json
import pathlib
import platform
import statistics
import time

RESULTS = pathlib.Path(__file__).parent / "results"


def arguments(description):
    """A parser with the options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=pathlib.Path, default=RESULTS, help="folder for the JSON file")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that the benchmark runs")
    return parser


def installed(package):
    """Whether a peer can be timed. Says so if it cannot."""
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f"skipping {package}: not installed", flush=True)
    return found


def seconds_per_call(call, wait, *, calls=10, rounds=5):
    """The median over `rounds` of the mean time of `calls` calls, after one round of warm-up.

    `wait` gets the last call's result and blocks until the device is idle.
    """
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def seconds_per_step(step, state, *args, **options):
    """Times `state, out = step(state, *args)`, for a JAX step that donates its state."""
    import jax

    def call():
        nonlocal state
        state, out = step(state, *args)
        return state, out

    return seconds_per_call(call, jax.block_until_ready, **options)


def times_of_call(call, wait, calls=60):
    """Seconds from a call to its result, until it returns, and for each of many in a row."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        result, returned = call(), time.perf_counter()
        wait(result)
        times.append((time.perf_counter() - start, returned - start))
    latency, host = map(statistics.median, zip(*times[calls // 3 :]))
    return {"latency": latency, "host": host, "queued": seconds_per_call(call, wait)}


def times_of_step(step, state, *args):
    """The same for a JAX step that donates its state. A caller waits for the output alone."""
    import jax

    def call():
        nonlocal state
        state, out = step(state, *args)
        return out

    return times_of_call(call, jax.block_until_ready)


def through_pool(pool):
    """Opens every lane, and returns a function that writes a chunk to each, turns, and reads them all."""
    handles = [pool.open() for _ in range(pool.lanes)]

    def by_handle(chunks):
        for handle, chunk in zip(handles, chunks):
            handle.write(chunk)
        pool.turn()
        return [handle.read() for handle in handles]

    def together(chunks):
        pool.write(handles, chunks)
        pool.turn()
        return pool.read(handles).data

    return by_handle if pool.lanes == 1 else together


def copy_bandwidth(size=2**29):
    """Bytes read plus written per second by a pass over `size` float32 values."""
    import jax

    step = jax.jit(lambda x: (x + 1, None), donate_argnums=0)
    return 8 * size / seconds_per_step(step, jax.random.uniform(jax.random.key(0), (size,)))


def save(folder, name, rows, *, packages=(), **facts):
    """Writes `rows`, a list of dicts, with the machine and the versions that gave them."""
    import jax

    device = jax.devices()[0]
    record = {
        "device": platform.machine() + " CPU" if device.platform == "cpu" else device.device_kind,
        "versions": {package: importlib.metadata.version(package) for package in ("jax", *packages)},
        **facts,
        "rows": rows,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
