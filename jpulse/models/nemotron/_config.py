"""The model's sizes, and where a transformers checkpoint states them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jpulse.models import _checkpoint

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jax.nn.tanh,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Every size of the model. The defaults give 0.6 billion weights."""

    sample_rate: int = 16000
    hop: int = 160
    window: int = 400
    fft_size: int = 512
    preemphasis: float = 0.97
    mel_bins: int = 128

    subsampling_stages: int = 3
    subsampling_stride: int = 2
    subsampling_taps: int = 3
    subsampling_channels: int = 256
    scale_input: bool = True

    layers: int = 24
    width: int = 1024
    hidden: int = 4096
    heads: int = 8
    context: int = 70  # Past frames that attention sees, rounded down to whole chunks.
    taps: int = 9
    activation: str = "silu"
    linear_bias: bool = True
    convolution_bias: bool = True

    decoder_layers: int = 2
    decoder_width: int = 640
    joint_activation: str = "relu"
    vocabulary_size: int = 1025
    blank: int = 1024
    max_symbols: int = 10  # The most tokens that one frame emits.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            least, value = int(field.name not in ("context", "blank")), getattr(self, field.name)
            if field.type is int and not (isinstance(value, int) and value >= least):
                raise ValueError(f"nemotron: {field.name} must be an integer >= {least}, not {value!r}.")
        for name in (self.activation, self.joint_activation):
            if name not in ACTIVATIONS:
                raise ValueError(f"nemotron: the activation {name!r} is not one of {', '.join(ACTIVATIONS)}.")
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"nemotron: width {self.width} must be even and divide into {self.heads} heads.")
        if self.window > self.fft_size:
            raise ValueError(f"nemotron: a window of {self.window} does not fit an FFT of {self.fft_size}.")
        if self.blank >= self.vocabulary_size:
            raise ValueError(f"nemotron: blank {self.blank} is not among {self.vocabulary_size} tokens.")

    @property
    def samples_per_frame(self) -> int:
        """Audio samples for each frame of the encoder."""
        return self.hop * self.subsampling_stride**self.subsampling_stages


def read_config(checkpoint: _checkpoint.Checkpoint) -> Config:
    """The sizes that a checkpoint's model and feature extractor were saved with."""
    model = checkpoint.settings("config.json")
    if model.get("model_type") != "nemotron_asr_streaming":
        raise ValueError(f"{checkpoint} holds a {model.get('model_type')!r}, not a 'nemotron_asr_streaming'.")
    try:
        encoder, features = model["encoder_config"], _feature_extractor(checkpoint)
        return Config(
            sample_rate=features["sampling_rate"],
            hop=features["hop_length"],
            window=features["win_length"],
            fft_size=features["n_fft"],
            preemphasis=features["preemphasis"] or 0.0,
            mel_bins=features["feature_size"],
            subsampling_stages=encoder["subsampling_factor"].bit_length() - 1,
            subsampling_stride=encoder["subsampling_conv_stride"],
            subsampling_taps=encoder["subsampling_conv_kernel_size"],
            subsampling_channels=encoder["subsampling_conv_channels"],
            scale_input=encoder["scale_input"],
            layers=encoder["num_hidden_layers"],
            width=encoder["hidden_size"],
            hidden=encoder["intermediate_size"],
            heads=encoder["num_attention_heads"],
            context=encoder["sliding_window"] - 1,
            taps=encoder["conv_kernel_size"],
            activation=encoder["hidden_act"],
            linear_bias=encoder["attention_bias"],
            convolution_bias=encoder["convolution_bias"],
            decoder_layers=model["num_decoder_layers"],
            decoder_width=model["decoder_hidden_size"],
            joint_activation=model["hidden_act"],
            vocabulary_size=model["vocab_size"],
            blank=model["blank_token_id"],
            max_symbols=model["max_symbols_per_step"],
        )
    except KeyError as error:
        raise ValueError(f"the config of {checkpoint} does not state {error}") from error


def _feature_extractor(checkpoint: _checkpoint.Checkpoint) -> dict[str, Any]:
    """A processor saves these settings inside its own file, and a lone feature extractor in another."""
    processor = checkpoint.settings("processor_config.json", optional=True)
    return processor.get("feature_extractor") or checkpoint.settings("preprocessor_config.json")
