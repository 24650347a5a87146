import huggingface_hub
import pytest

from jpulse.models import _checkpoint


def test_the_weights_file_stands_for_its_folder(tmp_path):
    (tmp_path / "config.json").write_text('{"size": 3}')
    (tmp_path / "renamed.safetensors").touch()
    assert _checkpoint.config(tmp_path) == _checkpoint.config(tmp_path / "renamed.safetensors") == {"size": 3}


@pytest.mark.parametrize("source", ["./absent", "absent", "/absent/too", "a/b/c"])
def test_a_missing_path_is_not_sought_on_the_hub(source):
    with pytest.raises(FileNotFoundError, match="neither a file"):
        _checkpoint.config(source)


def test_missing_and_broken_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        _checkpoint.config(tmp_path)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("<html>")
    with pytest.raises(ValueError, match="not JSON"):
        _checkpoint.config(tmp_path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        _checkpoint.tensors(tmp_path)


def test_a_failed_download_is_one_line(monkeypatch):
    def fail(*_):
        raise RuntimeError("403 Forbidden\n\nand advice")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(OSError, match=r"^owner/model .* could not be downloaded: 403 Forbidden$"):
        _checkpoint.config("owner/model")


def test_a_missing_extra_is_named():
    with pytest.raises(ModuleNotFoundError, match=r'absent_module is missing.*pip install "\.\[models\]"'):
        _checkpoint.require("absent_module")
