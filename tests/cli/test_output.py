import os
import stat

import numpy as np
import pytest
import soundfile

from jpulse._cli import output
from jpulse._cli.bad_file import BadFile

TONE = 0.4 * np.sin(2 * np.pi * 300 * np.arange(72000) / 24000)


@pytest.mark.parametrize("extension", ["wav", "FLAC", "ogg", "mp3"])
def test_writes_the_format_of_the_extension(tmp_path, extension):
    with output.writer(str(path := tmp_path / f"out.{extension}"), 24000) as write:
        for block in np.split(TONE, 10):
            write(block)
    assert soundfile.info(path).format == extension.upper()
    np.testing.assert_allclose(soundfile.read(path)[0][1000:-1000], TONE[1000:-1000], atol=0.02)
    assert list(tmp_path.iterdir()) == [path]


def test_a_failure_leaves_the_old_output_alone(tmp_path):
    (path := tmp_path / "out.wav").write_text("old")
    with pytest.raises(KeyboardInterrupt), output.writer(str(path), 24000) as write:
        write(np.zeros(10))
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("mode", [0o600, 0o664])
@pytest.mark.parametrize("name", ["out.wav", "link.wav"])
def test_a_replaced_file_keeps_its_mode_and_owner(tmp_path, mode, name):
    (path := tmp_path / "out.wav").write_text("old")
    (tmp_path / "link.wav").symlink_to(path)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    os.utime(path, (0, 0))
    path.chmod(mode)
    with output.writer(str(tmp_path / name), 24000) as write:
        write(TONE)
    status = path.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (mode, *owner)
    assert status.st_mtime > 0
    assert soundfile.info(path).frames == len(TONE)


def test_a_new_file_follows_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    with output.writer(str(tmp_path / "out.wav"), 24000) as write:
        write(TONE)
    assert (tmp_path / "out.wav").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_file_made_read_only_meanwhile_is_kept(tmp_path):
    (path := tmp_path / "out.wav").write_text("old")
    with pytest.raises(BadFile, match="read-only"), output.writer(str(path), 24000):
        path.chmod(0o444)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
