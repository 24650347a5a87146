import contextlib
import os

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from models.mimi_reference import RECORDING

from jpulse._cli import audio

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


@pytest.mark.parametrize(
    ("extension", "damage"),
    [
        ("ogg", lambda data: data[:30_000] + bytes(3000) + data[33_000:]),
        ("mp3", lambda data: data[data.index(data[:2], 20) :]),  # Drops the frame that states the length.
        ("mp3", lambda data: data + data),
    ],
)
def test_audio_is_never_lost_in_silence(tmp_path, extension, damage):
    soundfile.write(path := tmp_path / f"speech.{extension}", *soundfile.read(RECORDING))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(audio.BadFile, match="damaged or misstates its length"):
        read(path)


def test_a_trailing_tag_is_not_lost_audio(tmp_path):
    soundfile.write(path := tmp_path / "tagged.mp3", tone(300, 16000), 16000)
    path.write_bytes(path.read_bytes() + b"APETAGEX" + bytes(10_000))
    assert len(read(path)) == 3 * 16000


def test_goes_by_content_and_not_by_name(tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9.raw")).write_bytes(RECORDING.read_bytes())
    np.testing.assert_array_equal(read(path), read(RECORDING))


def test_reads_a_pipe(tmp_path):
    soundfile.write(tmp_path / "tone.wav", tone(300, 8000, 1), 8000)
    source, sink = os.pipe()
    os.write(sink, (tmp_path / "tone.wav").read_bytes())
    os.close(sink)
    np.testing.assert_array_equal(read(f"/dev/fd/{source}"), read(tmp_path / "tone.wav"))
    os.close(source)


def test_a_bad_file_is_named_with_its_fault(bad_files):
    for path, fault in bad_files.items():
        with pytest.raises(audio.BadFile, match=fault) as error:
            read(path)
        assert path in str(error.value)


@pytest.mark.parametrize("extension", ["wav", "FLAC", "ogg", "mp3"])
def test_writes_the_format_of_the_extension(tmp_path, extension):
    with audio.writer(str(path := tmp_path / f"out.{extension}"), 24000) as write:
        for block in np.split(tone(300, 24000), 10):
            write(block)
    assert soundfile.info(path).format == extension.upper()
    np.testing.assert_allclose(soundfile.read(path)[0][1000:-1000], tone(300, 24000)[1000:-1000], atol=0.02)
    assert list(tmp_path.iterdir()) == [path]


def test_a_failure_leaves_the_old_output_alone(tmp_path):
    (path := tmp_path / "out.wav").write_text("old")
    with pytest.raises(KeyboardInterrupt), audio.writer(str(path), 24000) as write:
        write(np.zeros(10))
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
