"""The form in which the models take audio."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def one_channel(model: str, audio: ArrayLike) -> jax.Array:
    """`audio` as an array, if it is `[samples]` of floats."""
    audio = jnp.asarray(audio)
    if audio.ndim != 1 or not audio.size or not jnp.issubdtype(audio.dtype, jnp.floating):
        raise ValueError(
            f"{model} takes one channel of floats, [samples], not {audio.dtype}{list(audio.shape)}. "
            "Use jax.vmap for a batch."
        )
    return audio
