"""Parses the command line, runs the command and turns a failure into one line."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from jpulse._cli import report


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `jpulse` and returns its exit status."""
    options = _parser().parse_args(argv)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        # Imported here, so that --help works without the `models` extra.
        command = importlib.import_module(f"jpulse._cli.{options.command}")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: report.warning(message)
            status = command.run(options)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ModuleNotFoundError, OSError, ValueError) as error:
        report.failure(error)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jpulse", description="Stream audio files through speech models.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, model: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        parser.add_argument("--model", help=model)
        parser.add_argument(
            "--progress",
            action=argparse.BooleanOptionalAction,
            help="show a progress bar (default: on a terminal)",
        )
        return parser

    codec = command(
        "codec",
        "encode and decode a file with Mimi, 80 ms at a time",
        "hub name or folder (default: kyutai/mimi)",
    )
    codec.add_argument("input", metavar="IN", help="an audio file, at any rate and with any channels")
    codec.add_argument("output", metavar="OUT", help="the result, 24 kHz mono, in its extension's format")
    codec.add_argument("--codebooks", type=_within(int, 1, 32), default=8, help="1 to 32 (default: 8)")

    vad = command(
        "vad",
        "find the speech in files with Silero",
        "weights file (default: that of the silero-vad package, 6.3 or later)",
    )
    vad.add_argument(
        "--threshold",
        type=_within(float, 0, 1),
        default=0.5,
        help="the probability at which speech starts (default: 0.5)",
    )

    transcribe = command(
        "transcribe",
        "turn speech into text with Nemotron",
        "hub name or folder (default: nvidia/nemotron-speech-streaming-en-0.6b)",
    )
    transcribe.add_argument(
        "--lookahead", type=int, choices=(0, 1, 6, 13), help="in frames of 80 ms (default: the checkpoint's)"
    )

    for hub in (codec, transcribe):
        hub.add_argument("--revision", help="a branch, tag or commit of the hub name (default: main)")
    for batch in (vad, transcribe):
        batch.add_argument(
            "files", metavar="FILE", nargs="+", help="audio, at any rate and with any channels"
        )
        batch.add_argument("--json", action="store_true", help="print one line of JSON for each file")
        batch.add_argument(
            "--lanes", type=_within(int, 1, 512), default=16, help="files that run at once (default: 16)"
        )
    return parser


def _within(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return kind(text)

    return number
