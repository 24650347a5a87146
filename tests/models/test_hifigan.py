"""Look-ahead on real weights: a HiFi-GAN vocoder, whose every layer pads both of its own ends."""

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.numpy_helper
import onnxruntime
import pytest

import jpulse

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
DILATIONS = (1, 2), (2, 6), (3, 12)
# "and then he came home", in the voice's phoneme numbers.
PHONEMES = [1, 39, 26, 17, 3, 41, 120, 61, 26, 3, 20, 21, 3, 23, 120, 18, 74, 25, 3, 20, 120, 27, 100, 25, 2]


def vocoder(weights, latents):
    """`[frames, 192]` to `[frames * 256]`."""

    def conv(name, x, kernel, pad, **dilation):
        layout = "NWC", "WIO", "NWC"
        y = jax.lax.conv_general_dilated(
            x[None], kernel, (1,), [(pad, pad)], **dilation, dimension_numbers=layout
        )
        return y[0] + weights.get(f"{name}.bias", 0)

    def centred(name, x, dilation=1):
        kernel = weights[f"{name}.weight"].T
        return conv(name, x, kernel, len(kernel) // 2 * dilation, rhs_dilation=(dilation,))

    def transposed(name, x):
        kernel = weights[f"{name}.weight"].transpose(2, 0, 1)[::-1]
        stride = len(kernel) // 2
        return conv(name, x, kernel, len(kernel) - 1 - stride // 2, lhs_dilation=(stride,))

    def block(name, x, dilations):
        for n, dilation in enumerate(dilations):
            x += centred(f"{name}.convs.{n}", jax.nn.leaky_relu(x, 0.1), dilation)
        return x

    x = centred("conv_pre", latents)
    for stage in range(3):
        x = transposed(f"ups.{stage}", jax.nn.leaky_relu(x, 0.1))
        x = sum(block(f"resblocks.{3 * stage + n}", x, each) for n, each in enumerate(DILATIONS)) / 3
    return jnp.tanh(centred("conv_post", jax.nn.leaky_relu(x, 0.01)))[:, 0]


@pytest.fixture(scope="module")
def voice():
    """The vocoder's weights, the latents of a phrase, and the vocoder alone on onnxruntime."""
    model = onnx.load(huggingface_hub.hf_hub_download(*VOICE))
    nodes = [node for node in model.graph.node if node.name.startswith("/dec/")]
    first, last = nodes[0].input[0], nodes[-1].output[0]
    stored = [tensor for tensor in model.graph.initializer if tensor.name.startswith("dec.")]
    weights = {tensor.name.removeprefix("dec."): onnx.numpy_helper.to_array(tensor) for tensor in stored}
    wire = lambda name: onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)

    model.graph.output.append(wire(first))
    ids = np.stack([PHONEMES, np.zeros_like(PHONEMES)], 1).reshape(1, -1)
    no_noise = np.array([0, 1, 0], np.float32)
    inputs = {"input": ids, "input_lengths": np.array([ids.size]), "scales": no_noise}
    (latents,) = onnxruntime.InferenceSession(model.SerializeToString()).run([first], inputs)

    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "vocoder", [wire(first)], [wire(last)], stored))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return weights, latents[0].T, lambda latents: session.run(None, {first: latents.T[None]})[0].ravel()


def test_the_function_equals_onnxruntime(voice):
    weights, latents, reference = voice
    expected = reference(latents)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(jax.jit(vocoder)(weights, latents), expected, rtol=0, atol=1e-5, strict=True)


# The signal of 5 frames is shorter than the look-ahead, so all of it comes out after its end.
@pytest.mark.parametrize(("pulse", "frames"), [(1, 5), (4, 61)])
def test_a_stream_equals_onnxruntime_to_the_last_sample(voice, pulse, frames):
    weights, latents, reference = voice
    latents = latents[10 : 10 + frames]
    stream = jpulse.pulsify(vocoder, weights, jpulse.Pulse((pulse, 192)))
    assert stream.outputs.delay > 5 * 256
    np.testing.assert_allclose(
        stream.run(weights, latents), reference(latents), rtol=0, atol=1e-5, strict=True
    )
