import contextlib
import os
import re

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from models.mimi_reference import RECORDING

from jpulse._cli import audio
from jpulse._cli.bad_file import BadFile

FORMATS = [
    ("wav", "PCM_16", 1e-4),
    ("wav", "PCM_24", 1e-4),
    ("wav", "FLOAT", 1e-4),
    ("flac", "PCM_24", 1e-4),
    ("ogg", "VORBIS", 0.02),
    ("mp3", "MPEG_LAYER_III", 0.05),
]


def read(path, rate=16000):
    with contextlib.closing(audio.Recording(str(path))) as recording:
        return np.concatenate(list(recording.blocks(rate)))


def tone(hertz, rate, seconds=3):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate)


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
@pytest.mark.parametrize(("extension", "subtype", "tolerance"), FORMATS)
def test_stereo_comes_out_as_its_mean_at_the_rate_asked(tmp_path, capfd, extension, subtype, tolerance, rate):
    path = tmp_path / f"tones.{extension}"
    soundfile.write(path, np.stack([tone(300, rate), tone(700, rate)], 1), rate, subtype)
    actual, expected = read(path), (tone(300, 16000) + tone(700, 16000)) / 2
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual[1000:-1000], expected[1000:-1000], atol=tolerance)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("extension", ["flac", "ogg", "mp3"])
def test_speech_has_no_seams_between_blocks(tmp_path, capfd, extension):
    soundfile.write(path := tmp_path / f"speech.{extension}", *soundfile.read(RECORDING))
    np.testing.assert_allclose(read(path), soundfile.read(path)[0], atol=1e-6)
    assert capfd.readouterr().err == ""


@given(frames=st.integers(10, 40_000), rate=st.integers(4000, 96_000), channels=st.integers(1, 6))
def test_blocks_join_into_the_whole_file_resampled(tmp_path_factory, frames, rate, channels):
    samples = np.random.default_rng(0).uniform(-1, 1, (frames, channels)).astype(np.float32)
    soundfile.write(path := tmp_path_factory.getbasetemp() / "noise.wav", samples, rate, "FLOAT")
    np.testing.assert_allclose(read(path), soxr.resample(samples.mean(1), rate, 16000), atol=1e-5)


def test_goes_by_content_and_not_by_name(tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9.raw")).write_bytes(RECORDING.read_bytes())
    np.testing.assert_array_equal(read(path), read(RECORDING))


def test_a_bad_file_is_named_with_its_fault(bad_files):
    for path, fault in bad_files.items():
        with pytest.raises(BadFile, match=fault) as error:
            read(path)
        assert path in str(error.value)


@pytest.mark.parametrize(("extension", "gain"), [("wav", -1), ("wav", -0.8), ("ogg", -1), ("mp3", -1)])
def test_channels_in_opposite_phase_are_refused(tmp_path, extension, gain):
    speech = soundfile.read(RECORDING, frames=48000)[0]
    soundfile.write(path := tmp_path / f"wired.{extension}", np.outer(speech, [1, gain]) + 0.1, 16000)
    with pytest.raises(BadFile, match=r"opposite phase.*Keep one channel"):
        read(path)


def test_a_stretch_in_opposite_phase_gets_a_warning(tmp_path, capfd):
    left = tone(300, 16000, 10)
    right = np.concatenate([left[:128_000], -left[128_000:]])
    soundfile.write(path := tmp_path / "edited.wav", np.stack([left, right], 1), 16000)
    np.testing.assert_allclose(read(path), (left + right) / 2, atol=1e-4)
    assert re.search(r"warning: .* opposite phase.* about 2\.0 s", capfd.readouterr().err)


@pytest.mark.parametrize("gains", [(0, 0), (1, 0), (1, -0.3), (1, *[0] * 15)])
def test_silent_or_faint_channels_are_not_opposite_phase(tmp_path, capfd, gains):
    soundfile.write(path := tmp_path / "uneven.wav", np.outer(tone(300, 16000), gains), 16000)
    np.testing.assert_allclose(read(path), np.mean(gains) * tone(300, 16000), atol=1e-4)
    assert capfd.readouterr().err == ""
