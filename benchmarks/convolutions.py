"""Microseconds for one step of eight causal dilated convolutions, in float32, with NumPy in and out.

Each layer is `x + tanh(conv(x) + bias)`, with 64 channels, 3 taps and twice the dilation of the one before.
jpulse and the step by hand run on JAX's default device. tract runs there too, with its streams as one batch
in lock-step; on a GPU it needs the `nvidia/*/lib` folders on LD_LIBRARY_PATH, and first spends a minute
compiling its kernels. onnxruntime joins on the CPU, with its histories as inputs and outputs. To pin all of
them to one core, use `taskset -c 0`.
"""

import functools
import itertools
import os
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jpulse
from benchmarks import common, workers

CHANNELS, TAPS = 64, 3
DILATIONS = [2**layer for layer in range(8)]
HISTORIES = [(TAPS - 1) * dilation for dilation in DILATIONS]
CASES = {  # Streams, and frames in a pulse.
    "cpu": [(1, 1), (1, 16), (1, 256), (256, 16)],
    "gpu": [(1, 16), (256, 16)],
}
FRAMES = 768  # More than the 510 that the stack remembers.


def seeded_layers():
    """Each layer's kernel `[outputs, inputs, taps]` and bias."""
    rng = np.random.default_rng(0)
    kernels = rng.normal(0, (CHANNELS * TAPS) ** -0.5, (len(DILATIONS), CHANNELS, CHANNELS, TAPS))
    return list(zip(np.float32(kernels), np.float32(rng.normal(0, 0.1, (len(DILATIONS), CHANNELS)))))


def model(layers, x):
    """The stack, on one whole signal `[channels, time]`."""
    for (kernel, bias), dilation, history in zip(layers, DILATIONS, HISTORIES):
        y = lax.conv_general_dilated(x[None], kernel, (1,), [(history, 0)], rhs_dilation=(dilation,))
        x = x + jnp.tanh(y[0] + bias[:, None])
    return x


def in_float64(layers, x):
    x = x.astype(np.float64)
    for (kernel, bias), dilation, history in zip(layers, DILATIONS, HISTORIES):
        padded = np.pad(x, ((0, 0), (history, 0)))
        taps = np.lib.stride_tricks.sliding_window_view(padded, history + 1, axis=1)[..., ::dilation]
        x = x + np.tanh(np.einsum("oik,itk->ot", kernel, taps, optimize=True) + bias[:, None])
    return x


# Each method below returns a function from one step's input to its output, both [streams, channels, pulse].


def donating(step, state, pinned=None):
    """Given a `pinned` array, chunks go both ways through memory that the device reaches directly."""
    host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    step = jax.jit(step, donate_argnums=0, out_shardings=(None, None if pinned is None else host))

    def call(x):
        nonlocal state
        if pinned is not None:
            pinned[:] = x
        state, y = step(state, x if pinned is None else pinned)
        return np.asarray(y)

    return call


def with_jpulse(layers, streams, pulse, pinned=False):
    # The weights are constants here, as they are in the peers' graphs.
    stream = jpulse.pulsify(functools.partial(model, layers), jpulse.Pulse((CHANNELS, pulse), axis=1))
    lanes = stream.lanes(streams)

    def step(state, x):
        state, out = lanes.step(state, x)
        return state, out.data

    return donating(step, lanes.init(), jpulse.pinned_zeros((streams, CHANNELS, pulse)) if pinned else None)


def with_pool(layers, streams, pulse):
    stream = jpulse.pulsify(model, layers, jpulse.Pulse((CHANNELS, pulse), axis=1))
    return common.through_pool(jpulse.Pool(stream, layers, lanes=streams))


def by_hand(layers, streams, pulse):
    def step(histories, x):
        x, kept = x.mT, []
        for (kernel, bias), dilation, history in zip(layers, DILATIONS, histories):
            window = jnp.concatenate([history, x], axis=1)
            kept.append(window[:, pulse:])
            taps = jnp.concatenate([window[:, tap * dilation :][:, :pulse] for tap in range(TAPS)], axis=2)
            x = x + jnp.tanh(taps @ kernel.T.reshape(-1, CHANNELS) + bias)
        return kept, x.mT

    return donating(step, [jnp.zeros((streams, history, CHANNELS)) for history in HISTORIES])


def onnx_model(layers, streams, pulse=None):
    """Of a whole signal, or given a pulse, of one step that takes and returns its histories."""
    import onnx

    def signal(name, frames):
        return f"float[{streams}, {CHANNELS}, {frames}] {name}"

    inputs, outputs, body = [signal("x0", pulse or "T")], [signal(f"x{len(layers)}", pulse or "T")], []
    for i, (dilation, history) in enumerate(zip(DILATIONS, HISTORIES)):
        if pulse:
            inputs.append(signal(f"old{i}", history))
            outputs.append(signal(f"new{i}", history))
            body += [
                f"window{i} = Concat<axis=2>(old{i}, x{i})",
                f"new{i} = Slice(window{i}, from, to, time)",
            ]
        source, pad = (f"window{i}", 0) if pulse else (f"x{i}", history)
        options = f"kernel_shape=[{TAPS}], dilations=[{dilation}], pads=[{pad}, 0]"
        body += [f"y{i} = Conv<{options}>({source}, kernel{i}, bias{i})", f"z{i} = Tanh(y{i})"]
        body += [f"x{i + 1} = Add(x{i}, z{i})"]
    graph = f"stack ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(body)} }}"
    parsed = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    constants = {"from": [pulse], "to": [pulse + max(HISTORIES)], "time": [2]} if pulse else {}
    for i, (kernel, bias) in enumerate(layers):
        constants |= {f"kernel{i}": kernel, f"bias{i}": bias}
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(x), k) for k, x in constants.items()
    )
    return parsed.SerializeToString()


def with_tract(layers, streams, pulse, runtime="default"):
    import tract

    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        file.write(onnx_model(layers, streams))
        file.flush()
        graph = tract.onnx().load(file.name).into_model()
    graph.transform(tract.Pulse(pulse, symbol="T"))
    state = tract.runtime_for_name(runtime).prepare(graph).spawn_state()
    return lambda x: state.run([x])[0].to_numpy()


def with_onnxruntime(layers, streams, pulse):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    # Threads that spin between calls would take the cores from the method that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        onnx_model(layers, streams, pulse), options, ["CPUExecutionProvider"]
    )
    feeds = {f"old{i}": np.zeros((streams, CHANNELS, n), np.float32) for i, n in enumerate(HISTORIES)}

    def call(x):
        y, *histories = session.run(None, {"x0": x, **feeds})
        feeds.update(zip(list(feeds), histories))
        return y

    return call


def time_case(methods, layers, streams, pulse, rounds):
    signals = np.random.default_rng(1).standard_normal((streams, CHANNELS, FRAMES), np.float32)
    chunks = [np.ascontiguousarray(chunk) for chunk in np.split(signals, FRAMES // pulse, axis=2)]
    want = in_float64(layers, signals[-1])
    calls, errors = {name: make(layers, streams, pulse) for name, make in methods.items()}, {}
    for name, call in calls.items():
        got = np.concatenate([np.array(call(chunk)[-1]) for chunk in chunks], axis=1)
        errors[name] = float(np.abs(got - want).max())
        assert errors[name] < 1e-2, (name, errors[name])

    # The methods take turns, so that a change in the machine's load falls on all of them.
    times = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        for chunk in itertools.islice(itertools.cycle(chunks), 50 if streams == 1 else 5):
            start = time.perf_counter()
            call(chunk)
            times[name].append(time.perf_counter() - start)
    case = {"streams": streams, "pulse": pulse}
    return [case | {"method": k, "us": 1e6 * statistics.median(times[k]), "error": errors[k]} for k in calls]


def tract_on_gpu(cases, rounds):
    """In a worker, since tract and JAX each set up CUDA their own way."""
    methods = {"tract": functools.partial(with_tract, runtime="cuda")}
    for streams, pulse in cases:
        for row in time_case(methods, seeded_layers(), streams, pulse, rounds):
            workers.report(**row)


def main():
    options = common.arguments(__doc__).parse_args()
    workers.share_device()
    jax.config.update("jax_default_matmul_precision", "highest")
    backend, rounds = jax.default_backend(), 1 if options.quick else 12
    cases = [(2, 16)] if options.quick else CASES[backend]
    peers = {"tract": with_tract, "onnxruntime": with_onnxruntime} if backend == "cpu" else {"tract": None}
    peers = {
        name: make for name, make in peers.items() if common.installed("onnx") and common.installed(name)
    }
    methods = {"jpulse": with_jpulse, "jpulse Pool": with_pool, "JAX by hand": by_hand}
    if backend != "cpu":
        methods["jpulse, pinned memory"] = functools.partial(with_jpulse, pinned=True)
    methods |= {name: make for name, make in peers.items() if make}
    rows = [row for case in cases for row in time_case(methods, seeded_layers(), *case, rounds)]
    if peers.keys() - methods.keys():
        rows += workers.Worker("benchmarks.convolutions", "tract_on_gpu", cases=cases, rounds=rounds).rows()
    for row in rows:
        workers.show(row)
    common.save(
        options.out, f"convolutions_{backend}", rows, packages=peers, cores=len(os.sched_getaffinity(0))
    )


if __name__ == "__main__":
    main()
