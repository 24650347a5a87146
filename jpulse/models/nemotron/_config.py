"""The model's sizes and settings."""

import dataclasses
import functools
from collections.abc import Callable

import jax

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
    filter_dtype: str = "float32"  # The window and the mel filters are rounded to this.

    subsampling_stages: int = 3
    subsampling_stride: int = 2
    subsampling_taps: int = 3
    subsampling_channels: int = 256
    subsampling_activation: str = "relu"
    scale_input: bool = True

    layers: int = 24
    width: int = 1024
    hidden: int = 4096
    heads: int = 8
    context: int = 70  # Past frames that attention sees, rounded down to whole chunks.
    lookahead: int = 13  # For calls that name none.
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
            least, value = int(field.name not in ("context", "lookahead", "blank")), getattr(self, field.name)
            if field.type is int and not (isinstance(value, int) and value >= least):
                raise ValueError(f"nemotron: {field.name} must be an integer >= {least}, not {value!r}.")
        for name in (self.subsampling_activation, self.activation, self.joint_activation):
            if name not in ACTIVATIONS:
                raise ValueError(f"nemotron: the activation {name!r} is not one of {', '.join(ACTIVATIONS)}.")
        # transformers activates its padding too, so its last frame would depend on the length of the batch.
        if self.subsampling_activation == "sigmoid":
            raise ValueError("nemotron: the subsampling's activation must keep 0 at 0, unlike 'sigmoid'.")
        if self.filter_dtype not in ("bfloat16", "float16", "float32", "float64"):
            raise ValueError(f"nemotron: the mel filters cannot have the dtype {self.filter_dtype!r}.")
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
