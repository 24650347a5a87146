import json

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from models.hub_cache import publish

from jpulse.models import _checkpoint, mimi
from jpulse.models._checkpoint import Checkpoint

INDEX = "model.safetensors.index.json"
ARRAYS = {name: np.full(100, n, np.float32) for n, name in enumerate("abc")}


@pytest.fixture
def sharded(tmp_path):
    """Split and named by the helper that transformers saves with."""
    (folder := tmp_path / "sharded").mkdir()
    split = huggingface_hub.split_state_dict_into_shards_factory(
        ARRAYS,
        get_storage_size=lambda array: array.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=800,
    )
    for file, names in split.filename_to_tensors.items():
        safetensors.numpy.save_file({name: ARRAYS[name] for name in names}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": split.tensor_to_filename}))
    return folder


def test_the_weights_file_stands_for_its_folder(sharded):
    (sharded / "config.json").write_text('{"size": 3}')
    safetensors.numpy.save_file({"own": np.ones(1)}, sharded / "renamed.safetensors")
    checkpoint = Checkpoint(sharded / "renamed.safetensors")
    assert checkpoint.settings("config.json") == {"size": 3}
    assert checkpoint.tensors() == {"own": 1}


@pytest.mark.parametrize("name", ["", INDEX, "model-00002-of-00002.safetensors"])
def test_shards_load_from_their_folder_or_any_of_their_files(sharded, name):
    np.testing.assert_equal(dict(Checkpoint(sharded / name).tensors()), ARRAYS)


def test_a_missing_shard_is_named(sharded):
    (sharded / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="has no model-00002-of-00002"):
        Checkpoint(sharded).tensors()


def test_a_revision_chooses_the_files(sharded, tmp_path, monkeypatch):
    (latest := tmp_path / "latest").mkdir()
    safetensors.numpy.save_file({"new": np.ones(1)}, latest / "model.safetensors")
    commits = publish(monkeypatch, tmp_path, "owner/model", main=latest, v1=sharded)
    assert Checkpoint("owner/model").tensors() == {"new": 1}
    for revision in ("v1", commits["v1"]):
        np.testing.assert_equal(dict(Checkpoint("owner/model", revision).tensors()), ARRAYS)
    with pytest.raises(OSError, match=r"owner/model at v2 .* model\.safetensors could not be downloaded"):
        Checkpoint("owner/model", "v2").tensors()


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(ValueError, match="only a hub name has a revision"):
        mimi.load(tmp_path, revision="v1")


@pytest.mark.parametrize("source", ["./absent", "absent", "/absent/too", "a/b/c"])
def test_a_missing_path_is_not_sought_on_the_hub(source):
    with pytest.raises(FileNotFoundError, match="neither a file"):
        Checkpoint(source)


def test_missing_and_broken_files(tmp_path):
    checkpoint = Checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        checkpoint.settings("config.json")
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors$"):
        checkpoint.tensors()
    for text in ("<html>", "[]"):
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(ValueError, match=r"is not .*JSON"):
            checkpoint.settings("config.json", optional=True)
    (tmp_path / "model.safetensors").write_text("<html>")
    with pytest.raises(ValueError, match="not a safetensors file"):
        checkpoint.tensors()


def test_a_failed_download_is_one_line_and_not_an_absent_file(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("404 Client Error.\n\nRevision Not Found")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(OSError, match=r"^owner/model .* downloaded: 404 Client Error\. Revision Not Found$"):
        Checkpoint("owner/model").settings("config.json", optional=True)


def test_a_missing_extra_is_named():
    with pytest.raises(ModuleNotFoundError, match=r'absent_module is missing.*pip install "\.\[models\]"'):
        _checkpoint.require("absent_module")
