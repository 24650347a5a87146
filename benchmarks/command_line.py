"""Seconds from start to exit of the `jpulse` command, on short, long and many recordings.

`vad` needs the `silero-vad` package, and `codec` downloads Mimi's weights before it is timed.
"""

import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np
import soundfile

import jpulse
from benchmarks import common, workers

RECORDING = pathlib.Path(jpulse.__file__).parent / "recordings" / "austen.flac"
CASES = [("vad", 1, 1), ("vad", 40, 1), ("vad", 1, 200), ("codec", 1, 1), ("codec", 4, 1)]  # Repeats, files.


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run(
        [pathlib.Path(sys.executable).with_name("jpulse"), *arguments], check=True, stdout=subprocess.DEVNULL
    )
    return round(time.perf_counter() - start, 2)


def main():
    options = common.arguments(__doc__).parse_args()
    audio, rate = soundfile.read(RECORDING, dtype="float32")
    rows = [{"command": "--help", "seconds": seconds("--help")}]
    cases = [case for case in CASES if case[0] != "vad" or common.installed("silero_vad")]
    with tempfile.TemporaryDirectory() as folder:
        source, target = (pathlib.Path(folder, name) for name in ("in.flac", "out.wav"))
        for command, repeats, files in cases[: 1 if options.quick else None]:
            soundfile.write(source, np.tile(audio, repeats), rate)
            arguments = [command, *[source] * files, *[target] * (command == "codec")]
            if repeats == files == 1:
                seconds(*arguments)
            length = round(repeats * len(audio) / rate)
            rows.append(
                {"command": command, "files": files, "audio_s": length, "seconds": seconds(*arguments)}
            )
            workers.show(rows[-1])
    common.save(options.out, "command_line", rows)


if __name__ == "__main__":
    main()
