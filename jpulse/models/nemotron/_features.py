"""The log-mel front end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jpulse.models.nemotron._config import Config

_FLOOR = 2.0**-24  # Keeps the logarithm of silence finite.


@functools.partial(jax.jit, static_argnums=0)
def log_mel(config: Config, audio: ArrayLike) -> jax.Array:
    """`float32[len(audio) // hop, mel_bins]`. Frame `i` is centred on sample `i * hop`."""
    audio = jnp.asarray(audio)
    if audio.ndim != 1:
        raise ValueError(f"nemotron takes mono audio [samples], not {audio.shape}. Use jax.vmap for a batch.")
    if not jnp.issubdtype(audio.dtype, jnp.floating):
        raise TypeError(f"nemotron takes float samples in [-1, 1], not {audio.dtype}.")
    audio = audio.astype(jnp.float32)
    emphasised = audio - config.preemphasis * jnp.pad(audio, (1, 0))[:-1]

    # The window sits in the middle of the FFT's span. Moving it to the start changes only the phase.
    before = config.fft_size // 2 - (config.fft_size - config.window) // 2
    padded = jnp.pad(emphasised, (before, config.window - before))
    count = (len(audio) - config.fft_size % 2) // config.hop
    frames = padded[config.hop * jnp.arange(count)[:, None] + jnp.arange(config.window)[None]]
    spectrum = jnp.fft.rfft(frames * _rounded(config, np.hanning(config.window))[None], config.fft_size)
    power = spectrum.real**2 + spectrum.imag**2
    return jnp.log(power @ _rounded(config, _mel_filters(config)) + _FLOOR)


def _rounded(config: Config, constants: np.ndarray) -> np.ndarray:
    return constants.astype(jnp.dtype(config.filter_dtype)).astype(np.float32)


def _mel_filters(config: Config) -> np.ndarray:
    """Triangles of unit area, `[frequencies, mel_bins]`, on Slaney's scale: linear to 1 kHz, then log."""
    knee, growth = 15, np.log(6.4) / 27  # 1 kHz in mels, and log hertz for each mel above it.
    top = config.sample_rate / 2000
    mels = np.linspace(0, knee * top if top < 1 else knee + np.log(top) / growth, config.mel_bins + 2)
    corners = 1000 * np.where(mels < knee, mels / knee, np.exp(growth * (mels - knee)))
    hertz = np.fft.rfftfreq(config.fft_size, 1 / config.sample_rate)
    filters = [
        np.interp(hertz, (low, peak, high), (0, 2 / (high - low), 0))
        for low, peak, high in zip(corners, corners[1:], corners[2:])
    ]
    return np.stack(filters, axis=1, dtype=np.float32)
