"""The greedy RNN-T decoder."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import jpulse
from jpulse.models.nemotron._config import ACTIVATIONS, Config
from jpulse.models.nemotron._encoder import encode
from jpulse.models.nemotron._layers import linear
from jpulse.models.nemotron._params import Params, Weights


def transcribe(params: Params, audio: ArrayLike, lookahead: int | None = None) -> jax.Array:
    """The tokens that each frame emits: `int32[frames, max_symbols]`, padded with `config.blank`.

    The arguments are those of `encode`. A `Vocabulary` turns the result into text.
    """
    return decode(params, encode(params, audio, lookahead))


def decode(params: Params, frames: jax.Array) -> jax.Array:
    """Greedy decoding of `encode`'s frames, with `transcribe`'s result."""
    return _decode(params.config, params.decoder, frames)


class _History(NamedTuple):
    """What the LSTM has made of the tokens so far."""

    hidden: jax.Array  # [layers, width]
    cell: jax.Array  # [layers, width]
    prediction: jax.Array  # [width], its share of the joint network's input


_Search = tuple[_History, jax.Array, jax.Array, jax.Array]


@functools.partial(jax.jit, static_argnums=0)
def _decode(config: Config, weights: Weights, frames: jax.Array) -> jax.Array:
    def best(frame: jax.Array, history: _History) -> jax.Array:
        joint = ACTIVATIONS[config.joint_activation](frame + history.prediction)
        return lax.argmax(linear(weights["head"], joint, jnp.float32), 0, jnp.int32)

    def decode_frame(history: _History, frame: jax.Array) -> tuple[_History, jax.Array]:
        def has_token(search: _Search) -> jax.Array:
            _, token, count, _ = search
            return (token != config.blank) & (count < config.max_symbols)

        def emit(search: _Search) -> _Search:
            history, token, count, tokens = search
            history = _extend(weights, history, token)
            tokens = jnp.where(jnp.arange(config.max_symbols) == count, token, tokens)
            return history, best(frame, history), count + 1, tokens

        # Most frames emit nothing, and cost one joint. A fixed loop would run the LSTM max_symbols times.
        blanks = jnp.full(config.max_symbols, config.blank, jnp.int32)
        search = (history, best(frame, history), jnp.int32(0), blanks)
        history, _, _, tokens = lax.while_loop(has_token, emit, search)
        return history, tokens

    zeros = jnp.zeros((config.decoder_layers, config.decoder_width), jnp.float32)
    start = _extend(weights, _History(zeros, zeros, zeros[0]), jnp.int32(config.blank))
    return lax.scan(decode_frame, start, linear(weights["from_encoder"], frames, jnp.float32))[1]


def _extend(weights: Weights, history: _History, token: jax.Array) -> _History:
    x, hiddens, cells = jpulse.gather(weights["embedding"], token), [], []
    for layer, hidden, cell in zip(weights["lstm"], history.hidden, history.cell):
        gates = linear(layer["input"], x, jnp.float32) + linear(layer["state"], hidden, jnp.float32)
        write, keep, candidate, read = jnp.split(gates, 4)
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        x = jax.nn.sigmoid(read) * jnp.tanh(cell)
        hiddens.append(x)
        cells.append(cell)
    return _History(jnp.stack(hiddens), jnp.stack(cells), linear(weights["from_lstm"], x, jnp.float32))
