"""NVIDIA's Nemotron speech recogniser, from audio to text, as functions of a whole signal.

A log-mel front end, 8x subsampling, a conformer with chunked Transformer-XL attention, and a greedy RNN-T
decoder. Attention works in chunks of `lookahead + 1` frames, so a pulse of that many frames,
`(lookahead + 1) * params.config.samples_per_frame` samples, streams with no delay.

>>> import jax, numpy as np
>>> params = random_params(jax.random.key(0), Config(layers=1, width=32, hidden=32, decoder_width=16))
>>> encode(params, np.zeros(16000)).shape, transcribe(params, np.zeros(16000)).shape
((14, 32), (14, 10))
"""

from jpulse.models.nemotron._config import Config
from jpulse.models.nemotron._decoder import decode, transcribe
from jpulse.models.nemotron._encoder import conformer, encode, subsample
from jpulse.models.nemotron._features import log_mel
from jpulse.models.nemotron._params import DEFAULT_SOURCE, Params, load, random_params
from jpulse.models.nemotron._text import Vocabulary, load_vocabulary

__all__ = [
    "DEFAULT_SOURCE",
    "Config",
    "Params",
    "Vocabulary",
    "conformer",
    "decode",
    "encode",
    "load",
    "load_vocabulary",
    "log_mel",
    "random_params",
    "subsample",
    "transcribe",
]
