"""A file gives all of its audio or a message that says why not, from disk and through a pipe."""

import contextlib
import functools
import io
import struct
import subprocess

import numpy as np
import pytest
import soundfile
from models.mimi_reference import RECORDING

from jpulse._cli import audio, container
from jpulse._cli.bad_file import BadFile

SPEECH = soundfile.read(RECORDING, frames=80_001)[0]
NOISE = np.random.default_rng(0).bytes(10_001)
ID3V1 = b"TAG" + b"title".ljust(125)
ID3V2 = b"ID3\4\0\0" + bytes([0, 0, 64, 0]) + bytes(8192)
APE_FIELDS = struct.pack("<II16x", 2000, len(NOISE) + 32)
APE = b"APETAGEX" + APE_FIELDS + NOISE + b"APETAGEX" + APE_FIELDS


@functools.cache
def saved(kind, samples=None):
    """The speech as a file's bytes. `kind` is a format, or a format and a subtype."""
    file, (format, _, subtype) = io.BytesIO(), kind.partition(" ")
    soundfile.write(file, SPEECH[:samples], 16000, subtype or None, format=format)
    return file.getvalue()


def decoded(data):
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


def with_sizes(riff, data):
    wav = saved("WAV")
    return wav[:4] + struct.pack("<I", riff) + wav[8:40] + struct.pack("<I", data) + wav[44:]


def with_chunks(kind, order):
    """Adds two chunks after the samples, as tag editors do. The first has an odd size."""
    data = saved(kind) + b"id3 " + struct.pack(f"{order}I", len(NOISE)) + NOISE + b"\0"
    data += b"JUNK" + struct.pack(f"{order}I", 5000) + NOISE[:5000]
    return data[:4] + struct.pack(f"{order}I", len(data) - 8) + data[8:]


@pytest.fixture(params=["disk", "pipe"])
def read(request, tmp_path):
    def read(data):
        (path := tmp_path / "audio").write_bytes(data)
        with contextlib.ExitStack() as stack:
            if request.param == "pipe":
                cat = stack.enter_context(subprocess.Popen(["cat", path], stdout=subprocess.PIPE))
                path = f"/dev/fd/{cat.stdout.fileno()}"
            recording = stack.enter_context(contextlib.closing(audio.Recording(str(path))))
            return np.concatenate(list(recording.blocks(16000)))

    return read


@pytest.fixture
def messages(capfd):
    """jpulse's own lines on stderr, without the MP3 decoder's."""
    return lambda: [line for line in capfd.readouterr().err.splitlines() if line.startswith("jpulse:")]


@pytest.mark.parametrize(
    "kind", ["WAV", "WAV IMA_ADPCM", "RF64 PCM_24", "W64", "AIFF", "CAF", "FLAC", "OGG", "OGG OPUS", "MP3"]
)
def test_a_clean_file_is_read_whole_with_no_message(read, messages, kind):
    np.testing.assert_allclose(read(saved(kind)), decoded(saved(kind)), atol=1e-6, strict=True)
    assert messages() == []


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("WAV", lambda: with_chunks("WAV", "<")),
        ("AIFF", lambda: with_chunks("AIFF", ">")),
        ("WAV", lambda: saved("WAV") + bytes(10_000)),
        ("WAV", lambda: with_sizes(0xFFFFFFFF, 0xFFFFFFFF)),  # As ffmpeg writes to a pipe.
        ("WAV", lambda: with_sizes(0x7FFFF024, 0x7FFFF000)),  # As sox does.
        ("MP3", lambda: ID3V2 + saved("MP3") + APE + ID3V1),
        ("MP3", lambda: saved("MP3") + b"LYRICSBEGIN" + b"la " * 2000 + b"006011LYRICS200" + ID3V1),
        ("FLAC", lambda: saved("FLAC") + ID3V1),
    ],
)
def test_tags_padding_and_unknown_sizes_change_nothing(read, messages, kind, make):
    np.testing.assert_allclose(read(make()), decoded(saved(kind)), atol=1e-6, strict=True)
    assert messages() == []


@pytest.mark.parametrize(
    "make",
    [
        *(lambda kind=kind: saved(kind) * 2 for kind in ("WAV", "RF64", "W64", "AIFF", "AU", "FLAC", "MP3")),
        lambda: saved("OGG") + saved("OGG OPUS"),
        lambda: saved("OGG OPUS") + saved("OGG OPUS", 1600),
        lambda: saved("OGG")[:15_000] + saved("OGG"),
        lambda: with_sizes(0xFFFFFFFF, 0xFFFFFFFF) * 2,
        lambda: with_chunks("WAV", "<") + saved("MP3"),
        lambda: (ID3V2 + saved("MP3") + ID3V1) * 2,
        lambda: saved("OGG") + saved("WAV"),
    ],
)
def test_joined_files_are_refused(read, make):
    with pytest.raises(BadFile, match="joined"):
        read(make())


@pytest.mark.parametrize("shift", range(-12, 3, 2))
def test_a_join_is_found_between_two_blocks_of_the_search(shift, tmp_path):
    (path := tmp_path / "joined").write_bytes(saved("WAV").ljust(container._BLOCK + shift) + saved("WAV", 1))
    with path.open("rb") as file:
        assert container.is_joined(file)


def test_a_short_unread_rest_gets_a_warning(read, messages):
    assert len(read(saved("MP3") + saved("MP3", 4000))) == len(SPEECH)
    (line,) = messages()
    assert f"{len(saved('MP3', 4000))} bytes after 5.00 s were not read" in line


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: with_sizes(0, 0), "states a size of 0.*-ignore_length"),
        (lambda: with_sizes(36, 0), "states a size of 0"),
        (lambda: with_sizes(32036, 32000), "misstates its length: 128002 bytes after 1.00 s"),
        # Without its first frame, which states the length.
        (lambda: saved("MP3")[saved("MP3").index(saved("MP3")[:2], 20) :], "misstates its length"),
        (lambda: saved("OGG")[:12_000] + bytes(3000) + saved("OGG")[15_000:], "damaged"),
        (lambda: saved("OGG OPUS")[:2000] + bytes(10) + saved("OGG OPUS")[2010:], "damaged"),
        (lambda: saved("FLAC")[:40_000], "cut short"),
    ],
)
def test_a_wrong_size_or_a_gap_is_refused(read, make, fault):
    with pytest.raises(BadFile, match=fault):
        read(make())


@pytest.mark.parametrize("kind", ["WAV", "RF64", "W64", "AIFF", "AU", "OGG", "OGG OPUS", "MP3"])
def test_a_file_cut_short_is_read_as_far_as_it_goes_with_a_warning(read, messages, kind):
    start = read(saved(kind)[: len(saved(kind)) * 3 // 4])
    assert len(SPEECH) / 2 < len(start) < len(SPEECH)
    np.testing.assert_allclose(start, decoded(saved(kind))[: len(start)], atol=1e-6)
    (line,) = messages()
    assert f"is cut short, and was read as far as it goes: {len(start) / 16000:.2f} s" in line


@pytest.mark.parametrize("kept", [0, 3, 10, 30, -1])
def test_a_cut_anywhere_in_the_last_page_of_an_ogg_is_seen(read, messages, kept):
    body, marker, page = saved("OGG").rpartition(b"OggS")
    assert len(read(body + (marker + page)[:kept])) < len(SPEECH)
    assert ["is cut short" in line for line in messages()] == [True]
