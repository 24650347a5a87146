"""`jpulse transcribe`: the words in each file."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jpulse._cli import batch, report
from jpulse.models import nemotron


def run(options: argparse.Namespace) -> int:
    def load() -> batch.Model:
        source = nemotron.DEFAULT_SOURCE if options.model is None else options.model
        vocabulary = nemotron.load_vocabulary(source, revision=options.revision)
        params = nemotron.load(source, revision=options.revision)
        lookahead = params.config.lookahead if options.lookahead is None else options.lookahead
        return batch.Model(
            functools.partial(nemotron.transcribe, lookahead=lookahead),
            params,
            params.config.sample_rate,
            (lookahead + 1) * params.config.samples_per_frame,
            lambda: _Transcript(vocabulary.incremental()),
        )

    return batch.run(options, load)


class _Transcript:
    def __init__(self, spell: Callable[[np.ndarray], str]) -> None:
        self._spell, self._text = spell, ""

    def hear(self, frames: np.ndarray) -> None:
        self._text += self._spell(frames)

    def finish(self, seconds: float) -> tuple[dict[str, Any], list[str]]:
        return {"text": self._text}, [report.printable(self._text)]
