"""Silero's voice activity detector: 16 kHz audio to the probability of speech in each 32 ms."""

import importlib.metadata
import importlib.util
import pathlib
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jpulse.models import _checkpoint
from jpulse.models._audio import one_channel

__all__ = ["FRAME", "SAMPLE_RATE", "load", "speech_probability"]

Params = dict[str, Any]

SAMPLE_RATE = 16000
FRAME = 512
"""Samples that each probability stands for."""

_CONTEXT, _WINDOW, _HOP, _BINS, _WIDTH = 64, 256, 128, 129, 128
# Channels in, channels out and stride. They run over the four spectra of one frame, never across frames.
_CONVS = ((_BINS, 128, 1), (128, 64, 2), (64, 64, 2), (64, _WIDTH, 1))


def load(path: _checkpoint.Source | None = None) -> Params:
    """The parameters in `silero_vad_16k.safetensors`, given that file or its folder.

    By default the file is taken from the `silero-vad` package, 6.3 or later. That is never imported, so
    `pip install --no-deps "silero-vad>=6.3"` is enough, and leaves out PyTorch.
    """
    checkpoint = _checkpoint.Checkpoint(_package_data() if path is None else path)
    read = checkpoint.tensors("silero_vad_16k.safetensors").read
    params = {
        "fourier": read("stft_conv.weight", 2 * _BINS, 1, _WINDOW)[:, 0].T,
        "convs": [
            {
                "kernel": read(f"conv{n}.weight", outputs, inputs, 3).T.reshape(-1, outputs),
                "bias": read(f"conv{n}.bias", outputs),
            }
            for n, (inputs, outputs, _) in enumerate(_CONVS, 1)
        ],
        "lstm": {
            "input": read("lstm_cell.weight_ih", 4 * _WIDTH, _WIDTH).T,
            "hidden": read("lstm_cell.weight_hh", 4 * _WIDTH, _WIDTH).T,
            "bias": read("lstm_cell.bias_ih", 4 * _WIDTH) + read("lstm_cell.bias_hh", 4 * _WIDTH),
        },
        "head": {
            "kernel": read("final_conv.weight", 1, _WIDTH, 1).ravel(),
            "bias": read("final_conv.bias", 1),
        },
    }
    return jax.device_put(params)


def speech_probability(params: Params, audio: ArrayLike) -> jax.Array:
    """`audio[samples]` to `[ceil(samples / FRAME)]` probabilities. Zeros complete the last frame."""
    audio = one_channel("Silero", audio)
    return _detect(params, audio)


@jax.jit
def _detect(params: Params, audio: jax.Array) -> jax.Array:
    audio = audio.astype(params["fourier"].dtype)
    frames = jnp.pad(audio, (0, -len(audio) % FRAME)).reshape(-1, FRAME)
    context = jnp.pad(frames[:, -_CONTEXT:], ((1, 0), (0, 0)))[:-1]
    mirrored = jnp.flip(frames[:, -_CONTEXT - 1 : -1], 1)
    x = jnp.concatenate([context, frames, mirrored], 1)

    windows = jnp.stack([x[:, start : start + _WINDOW] for start in range(0, FRAME, _HOP)], 1)
    real, imaginary = jnp.split(windows @ params["fourier"], 2, -1)
    # The floor keeps gradients finite in digital silence.
    x = jnp.sqrt(jnp.maximum(real**2 + imaginary**2, jnp.finfo(real.dtype).tiny))
    for conv, (_, _, stride) in zip(params["convs"], _CONVS):
        x = jax.nn.relu(_conv(conv, x, stride))
    x = jax.nn.relu(_lstm(params["lstm"], x[:, 0]))
    return jax.nn.sigmoid(x @ params["head"]["kernel"] + params["head"]["bias"])


def _conv(params: Params, x: jax.Array, stride: int) -> jax.Array:
    """Three taps along axis 1, as one product: on so short an axis that beats XLA's CPU convolution."""
    padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
    taps = [padded[:, tap : tap + x.shape[1] : stride] for tap in range(3)]
    return jnp.concatenate(taps, -1) @ params["kernel"] + params["bias"]


def _lstm(params: Params, x: jax.Array) -> jax.Array:
    def cell(state: tuple[jax.Array, jax.Array], drive: jax.Array) -> tuple[Any, jax.Array]:
        hidden, memory = state
        admit, keep, candidate, emit = jnp.split(drive + hidden @ params["hidden"], 4)
        memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(emit) * jnp.tanh(memory)
        return (hidden, memory), hidden

    zeros = jnp.zeros(_WIDTH, x.dtype)
    return jax.lax.scan(cell, (zeros, zeros), x @ params["input"] + params["bias"])[1]


def _package_data() -> pathlib.Path:
    advice = 'run `pip install --no-deps "silero-vad>=6.3"`, or give the path of silero_vad_16k.safetensors'
    package = importlib.util.find_spec("silero_vad")
    release = next((found.version for found in importlib.metadata.distributions(name="silero-vad")), None)
    if package is None or package.origin is None or release is None:
        raise FileNotFoundError(f"Silero's weights are missing: {advice}")
    # Earlier releases have no such file, or other weights under the same name.
    if [int(number) for number in re.findall(r"\d+", release)] < [6, 3]:
        raise FileNotFoundError(f"silero-vad {release} is too old to hold the right weights: {advice}")
    return pathlib.Path(package.origin).parent / "data"
