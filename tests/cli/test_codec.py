import re
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import soundfile
from models.mimi_reference import RECORDING, SHORT, speech

from jpulse._cli import codec
from jpulse.models import mimi


@pytest.mark.slow
def test_writes_the_whole_signal_result(jpulse, tmp_path, monkeypatch):
    monkeypatch.setattr(codec, "_COMPARED_SAMPLES", 2 * mimi.FRAME)
    signal = speech(SHORT + 2 * mimi.FRAME)
    soundfile.write(tmp_path / "in.wav", np.stack([2 * signal, 0 * signal], 1), 24000, "FLOAT")
    status, out, err = jpulse("codec", tmp_path / "in.wav", tmp_path / "out.flac", "--codebooks", 4)
    assert (status, err) == (0, [])

    params = mimi.load()
    decoded, rate = soundfile.read(tmp_path / "out.flac")
    assert rate == 24000
    np.testing.assert_allclose(
        decoded, mimi.decode(params, mimi.encode(params, signal, 4))[: len(signal)], atol=1e-4
    )
    printed = "\n".join(out)
    assert "Real-time factor" in printed and "first 0.16 s" in printed and "0 of 8 differ" in printed
    assert [float(x) < 1e-4 for x in re.findall(r"(\S+) at most", printed)] == [True, True]


def test_a_bad_input_gets_one_line_and_writes_nothing(jpulse, tmp_path, bad_files):
    for path, fault in list(bad_files.items())[:-2]:
        status, out, (line,) = jpulse("codec", path, tmp_path / "out.wav")
        assert (status, out) == (1, [])
        assert path in line and fault in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("output", "fault"),
    [
        ("out", "extension"),
        ("out.raw", "extension"),
        ("no/out.wav", "No such file"),
        ("in.flac", "is the input"),
    ],
)
def test_a_bad_output_gets_one_line(jpulse, tmp_path, output, fault):
    (source := tmp_path / "in.flac").write_bytes(RECORDING.read_bytes())
    status, out, (line,) = jpulse("codec", source, tmp_path / output)
    assert (status, out) == (1, [])
    assert fault in line
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [RECORDING.read_bytes()]


def test_a_read_only_output_is_refused_before_any_work(jpulse, tmp_path):
    (path := tmp_path / "out.wav").write_text("old")
    path.chmod(0o444)
    result = jpulse("codec", RECORDING, path, "--model", "absent")
    assert result == (1, [], [f"jpulse: cannot write {path}: it is read-only"])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_failed_download_gets_one_line(jpulse, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("no route\nto host")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    status, out, (line,) = jpulse("codec", RECORDING, tmp_path / "out.wav", "--revision", "v2")
    assert (status, out) == (1, [])
    assert "kyutai/mimi at v2" in line and "could not be downloaded" in line
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_gets_one_line():
    script = (
        "import sys; sys.modules['soundfile'] = None; from jpulse._cli.main import main; sys.exit(main())"
    )
    result = subprocess.run([sys.executable, "-c", script, "codec", "a", "b"], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert 'pip install ".[models]"' in line
