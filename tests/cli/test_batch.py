import argparse
import json
import pathlib
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from models.hub_cache import publish
from models.mimi_reference import RECORDING
from nemotron import variants

from jpulse._cli import batch
from jpulse._cli.vad import Segments
from jpulse.models import silero

NEMOTRON = pathlib.Path(__file__).parents[1] / "nemotron"
SPEECH = soundfile.read(RECORDING, dtype="float32")[0]
# What `get_speech_timestamps` of silero-vad 6.3 finds in the recording, in samples, by threshold.
STRETCHES = {
    0.5: [(3104, 110048), (117280, 159200), (165408, 244192)],
    0.95: [(4640, 109536), (117792, 158688), (165408, 243680)],
}


def samples(fields):
    return [(round(span["start"] * 16000), round(span["end"] * 16000)) for span in fields["speech"]]


def test_vad_serves_good_files_in_order_and_reports_bad_ones(jpulse, tmp_path, bad_files):
    good = [str(RECORDING), *(str(tmp_path / name) for name in ("cut.wav", "stereo.mp3", "low.ogg"))]
    soundfile.write(good[1], SPEECH[:40_000], 16000, "PCM_24")
    soundfile.write(good[2], np.tile(soxr.resample(SPEECH, 16000, 48000)[:, None], 2), 48000)
    soundfile.write(good[3], soxr.resample(SPEECH, 16000, 8000), 8000)
    status, out, err = jpulse("vad", "--json", "--lanes", 2, good[0], *bad_files, *good[1:])

    assert status == 1
    assert len(err) == len(bad_files)
    assert all(path in line and fault in line for line, (path, fault) in zip(err, bad_files.items()))
    results = [json.loads(line) for line in out]
    assert [result["file"] for result in results] == good
    assert samples(results[0]) == STRETCHES[0.5]
    assert samples(results[1]) == [(3104, 40_000)]
    for result in results[2:]:
        np.testing.assert_allclose(samples(result), STRETCHES[0.5], atol=1600)


def test_vad_prints_a_line_for_each_stretch(jpulse, tmp_path):
    soundfile.write(tmp_path / "two\nlines\x1b.wav", np.zeros(100), 16000)
    status, out, err = jpulse("vad", "--threshold", 0.95, "--progress", RECORDING, *tmp_path.iterdir())
    assert status == 0
    assert out[:-1] == [
        f"{RECORDING}\t{start / 16000:.3f}\t{end / 16000:.3f}" for start, end in STRETCHES[0.95]
    ]
    assert out[-1] == f"{tmp_path}/two\\nlines\\x1b.wav\tno speech"
    assert any("/2.0 files" in line for line in err)


@given(st.lists(st.integers(0, 60), max_size=5))
def test_segments_bridge_lulls_and_drop_blips_however_they_are_fed(cuts):
    probabilities = np.repeat([0, 0.9, 0.1, 0.9, 0.4, 0.1, 0.9, 0.1], [5, 10, 4, 10, 6, 10, 7, 8])
    segments = Segments(0.5)
    for piece in np.split(probabilities, sorted(cuts)):
        segments.hear(piece)
    assert samples(segments.finish(60 * 0.032)[0]) == [(5 * silero.FRAME - 480, 35 * silero.FRAME + 480)]


def test_memory_does_not_grow_with_the_file(tmp_path, capsys):
    class Peak:
        """Watches the host's memory from the first output, by when the step has compiled."""

        def hear(self, frames):
            if not tracemalloc.is_tracing():
                tracemalloc.start()

        def finish(self, seconds):
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return {"peak": peak, "seconds": seconds}, []

    soundfile.write(path := str(tmp_path / "long.flac"), np.zeros(8000 * 600, np.int16), 8000)
    options = argparse.Namespace(files=[path], lanes=1, json=True, progress=False)
    assert batch.run(options, lambda: batch.Model(lambda gain, x: gain * x, 2.0, 16000, 16000, Peak)) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["seconds"] == 600
    assert result["peak"] < 4 * 16000 * 60  # One minute of samples.


def test_transcribe_gives_the_text_of_transformers(jpulse, tmp_path, monkeypatch):
    publish(monkeypatch, tmp_path, "owner/model", main=NEMOTRON / "unusual", v1=NEMOTRON / "checkpoint")
    with np.load(NEMOTRON / "reference.npz") as reference:
        soundfile.write(path := str(tmp_path / "words.wav"), reference["audio"], 16000, "FLOAT")
        text = str(reference["text"])
    status, out, err = jpulse(
        "transcribe", "--json", "--model", "owner/model", "--revision", "v1", path, "missing.wav", path
    )
    assert (status, len(err)) == (1, 1)
    assert [json.loads(line) for line in out] == 2 * [{"file": path, "text": text}]


@pytest.mark.filterwarnings("default::UserWarning")
def test_transcribe_follows_the_checkpoint_and_warns_in_one_line(jpulse, tmp_path):
    name = "processor's look-ahead"
    model = variants.edited(tmp_path / "model", variants.VARIANTS[name] | {"config/novelty": 2})
    with np.load(NEMOTRON / "reference.npz") as reference, np.load(NEMOTRON / "variants.npz") as expected:
        soundfile.write(path := tmp_path / "a.wav", reference["audio"][: variants.SAMPLES], 16000, "FLOAT")
        text = str(expected[f"{name}/text"])
    status, out, (line,) = jpulse("transcribe", "--model", model, path)
    assert (status, out) == (0, [f"{path}\t{text}"])
    assert line.startswith(f"jpulse: warning: {model} sets novelty")


@pytest.mark.parametrize("command", ["vad", "transcribe"])
def test_a_bad_model_gets_one_line_unless_no_file_needs_it(jpulse, tmp_path, command):
    for path, fault in ((RECORDING, "the checkpoint in"), ("missing.wav", "No such file")):
        status, out, (line,) = jpulse(command, "--model", tmp_path, path)
        assert (status, out) == (1, [])
        assert fault in line


@pytest.mark.parametrize("option", [("--lanes", 0), ("--lanes", "two"), ("--threshold", "nan")])
def test_a_bad_option_is_named(jpulse, capfd, option):
    with pytest.raises(SystemExit, match="2"):
        jpulse("vad", *option, RECORDING)
    assert f"argument {option[0]}" in capfd.readouterr().err
