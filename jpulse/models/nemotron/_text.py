"""Turns tokens into text."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jpulse.models import _checkpoint
from jpulse.models.nemotron._params import DEFAULT_SOURCE
from jpulse.models.nemotron._saved_config import read_config


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Spells `transcribe`'s tokens. They may have any shape; blanks and special tokens are left out."""

    tokenizer: Any = dataclasses.field(repr=False)
    size: int
    blank: int

    def text(self, tokens: ArrayLike) -> str:
        """The text of a whole recording."""
        return self.tokenizer.decode(self._emitted(tokens), skip_special_tokens=True)

    def incremental(self) -> Callable[[ArrayLike], str]:
        """A function for one stream, which takes its next tokens and returns the text that they add."""
        stream = self.tokenizer.decode_stream(skip_special_tokens=True)
        return lambda tokens: "".join(stream.step(token) or "" for token in self._emitted(tokens))

    def _emitted(self, tokens: ArrayLike) -> list[int]:
        ids = np.ravel(tokens)
        if ids.size and not np.issubdtype(ids.dtype, np.integer):
            raise TypeError(f"tokens are integers, not {ids.dtype}.")
        if (unknown := ids[(ids < 0) | (ids >= self.size)]).size:
            raise ValueError(f"token {unknown[0]} is not in a vocabulary of {self.size}.")
        return ids[ids != self.blank].tolist()


def load_vocabulary(
    source: _checkpoint.Source = DEFAULT_SOURCE, *, revision: str | None = None
) -> Vocabulary:
    """Reads the `tokenizer.json` of a checkpoint, given as for `load`."""
    checkpoint = _checkpoint.Checkpoint(source, revision)
    config, path = read_config(checkpoint), checkpoint.find("tokenizer.json")
    _refuse_clean_up(checkpoint)
    tokenizer = _checkpoint.require("tokenizers").Tokenizer.from_file(str(path)).compile()
    return Vocabulary(tokenizer, config.vocabulary_size, config.blank)


def _refuse_clean_up(checkpoint: _checkpoint.Checkpoint) -> None:
    """Dropping the space before punctuation would take back text that a stream has already given."""
    settings = checkpoint.settings("tokenizer_config.json", optional=True)
    # transformers skips this step for BPE, unless it is told twice.
    if settings.get("clean_up_tokenization_spaces") and (
        settings.get("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")
        or checkpoint.settings("tokenizer.json")["model"].get("type") != "BPE"
    ):
        raise ValueError(f"{checkpoint} sets clean_up_tokenization_spaces, which jpulse does not support")
