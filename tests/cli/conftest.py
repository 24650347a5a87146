import numpy as np
import pytest
import soundfile
from models.mimi_reference import RECORDING

from jpulse._cli.main import main


@pytest.fixture
def jpulse(capfd):
    """Runs the command, and returns its status and the lines of its stdout and stderr."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *(text.splitlines() for text in capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def bad_files(tmp_path_factory):
    """Paths, each with words from the message that it should get. The last two go wrong part-way."""
    folder = tmp_path_factory.mktemp("bad")
    (folder / "folder.wav").mkdir()
    (folder / "empty.wav").touch()
    (folder / "text.mp3").write_text("<html>Not found</html>\n" * 100)
    (folder / "memo.m4a").write_bytes(b"\0\0\0\x1cftypM4A \0\0\2\0M4A isomiso2" + bytes(1000))
    (folder / "call.webm").write_bytes(b"\x1a\x45\xdf\xa3\x87\x42\x82\x84webm" + bytes(1000))
    soundfile.write(folder / "header.wav", np.zeros(0), 16000)
    (folder / "cut.flac").write_bytes(RECORDING.read_bytes()[:50_000])
    soundfile.write(folder / "nan.wav", np.append(np.zeros(40_000), np.nan), 16000, "FLOAT")
    faults = {
        "missing.wav": "No such file",
        "folder.wav": "Is a directory",
        "empty.wav": "is empty",
        "text.mp3": "not recognised",
        "memo.m4a": "ffmpeg -i IN OUT.wav",
        "call.webm": "ffmpeg -i IN OUT.wav",
        "header.wav": "holds no audio",
        "cut.flac": "cut short",
        "nan.wav": "NaN",
    }
    return {str(folder / name): fault for name, fault in faults.items()}
