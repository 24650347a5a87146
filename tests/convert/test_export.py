import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert.streams import conv, signal, weights

import jpulse

PULSE, PARAMS = jpulse.Pulse((2, 128)), {"mix": weights(128, 128)}
# It has jpulse for the names of the pytrees, and nothing of the model.
SERVER = """
import pickle, sys
import jax, jpulse, numpy as np
init, step, weights, chunks, options = pickle.load(sys.stdin.buffer)
state, frames = jax.export.deserialize(init).call(), []
step = jax.jit(jax.export.deserialize(step).call, donate_argnums=0)
for chunk in chunks:
    state, out = step(state, weights, chunk, **options)
    frames.append(np.asarray(out.data[out.valid]))
pickle.dump(np.concatenate(frames), sys.stdout.buffer)
"""


def model(params, x):
    heads = jax.nn.standardize(conv(x @ params["mix"], 3, (2, 0))).reshape(len(x), 2, 64)
    return jnp.cumsum(jpulse.attention(heads, heads, heads, left=70).reshape(x.shape), 0)


def serialized(function, *args, **options):
    exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda"))(*args, **options)
    return bytes(exported.serialize())


def served(stream, weights, chunks, **options):
    step = serialized(stream.step, stream.init(), weights, chunks[0], **options)
    request = pickle.dumps((serialized(stream.init), step, weights, chunks, options))
    reply = subprocess.run([sys.executable, "-c", SERVER], input=request, capture_output=True)
    assert reply.returncode == 0, reply.stderr.decode()
    return pickle.loads(reply.stdout), jax.export.deserialize(bytearray(step)).mlir_module()


@pytest.mark.parametrize("device", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("interface", ["step", "wide step", "lanes"])
def test_an_exported_step_runs_without_the_model(interface, device):
    stream, x = jpulse.pulsify(model, PARAMS, PULSE), signal(PULSE, 12)
    if interface == "lanes":
        chunks, seats = x.reshape(6, 1, 2, 128), np.array([3], np.int32)
        got, program = served(stream.lanes(4), stream.prepare(PARAMS), chunks, seats=seats)
    else:
        got, program = served(stream, PARAMS, x.reshape(6 if interface == "step" else 2, -1, 128))
    np.testing.assert_allclose(got, model(PARAMS, x), atol=1e-3)
    assert "mosaic_gpu" in program


def test_a_step_written_by_hand_exports_with_its_ops_state():
    delay = jpulse.Delay(3)
    stream = jpulse.from_step(lambda: delay.init(jnp.zeros(2)), delay.step, jpulse.Pulse(2))
    step = jax.export.deserialize(bytearray(serialized(stream.step, stream.init(), jnp.ones(6))))
    assert step.call(stream.init(), jnp.arange(1.0, 7))[1].data.tolist() == [0, 0, 0, 1, 2, 3]
