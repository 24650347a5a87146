"""Finds and reads a checkpoint, on the Hugging Face hub or on disk."""

import dataclasses
import importlib
import json
import os
import pathlib
from types import ModuleType
from typing import Any

import numpy as np

from jpulse._extras import needs_extra

Source = str | os.PathLike[str]


def require(module: str) -> ModuleType:
    """Imports a module of the `models` extra, or says how to install it."""
    with needs_extra("models"):
        return importlib.import_module(module)


class Tensors(dict[str, np.ndarray]):
    """A checkpoint's arrays by name. A missing one means that it holds some other model."""

    def __missing__(self, name: str) -> np.ndarray:
        raise ValueError(f"the checkpoint has no tensor {name!r}: is it for another model?")

    def read(self, name: str, *shape: int) -> np.ndarray:
        """The array `name` as float32, after a check that it has this shape."""
        if self[name].shape != shape:
            raise ValueError(f"the checkpoint's {name!r} has shape {self[name].shape}, not {shape}")
        return self[name].astype(np.float32, copy=False)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The files of a model. Those on the hub are downloaded on first use.

    Attributes:
        source: a folder, the weights file in such a folder, or a hub name such as `"kyutai/mimi"`.
        revision: a branch, tag or commit of a hub name.
    """

    source: Source
    revision: str | None = None

    def __post_init__(self) -> None:
        source = self.source
        if os.path.exists(source):
            if self.revision is not None:
                raise ValueError(f"{source} is on disk, and only a hub name has a revision")
        elif not isinstance(source, str) or source.count("/") != 1 or source.startswith((".", "/", "~")):
            raise FileNotFoundError(f"{source} is neither a file, a folder nor a hub name like owner/model")

    def __str__(self) -> str:
        return str(self.source) if self.revision is None else f"{self.source} at {self.revision}"

    def find(self, name: str) -> pathlib.Path:
        """The file `name`.

        Raises:
            FileNotFoundError: if the checkpoint has no such file.
            OSError: if the hub has no such model or revision, or the download breaks off.
        """
        path = pathlib.Path(self.source)
        if path.exists():
            folder = path if path.is_dir() else path.parent
            if not (folder / name).is_file():
                raise FileNotFoundError(f"the checkpoint in {folder} has no {name}")
            return folder / name
        hub = require("huggingface_hub")
        try:
            return pathlib.Path(hub.hf_hub_download(self.source, name, revision=self.revision))
        except Exception as error:  # The hub's client lets its HTTP library's own errors through.
            kind = FileNotFoundError if isinstance(error, hub.errors.EntryNotFoundError) else OSError
            reason = " ".join(str(error).split())
            raise kind(f"{self} is not on disk, and its {name} could not be downloaded: {reason}") from error

    def settings(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        """The JSON file `name`. An optional one that is absent has no settings."""
        try:
            path = self.find(name)
        except FileNotFoundError:
            if optional:
                return {}
            raise
        try:
            settings = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from error
        if not isinstance(settings, dict):
            raise ValueError(f"{path} is not a JSON object")
        return settings

    def tensors(self, name: str = "model.safetensors") -> Tensors:
        """The arrays in `name` or in its shards, in the dtypes that they are stored in."""
        safetensors, tensors = require("safetensors"), Tensors()
        for path in self._weight_files(name):
            try:
                tensors.update(require("safetensors.numpy").load_file(path))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is not a safetensors file: {error}") from error
        return tensors

    def _weight_files(self, name: str) -> list[pathlib.Path]:
        path, index = pathlib.Path(self.source), f"{name}.index.json"
        if path.is_file():
            shards = self._shards(index)
            if path.name not in (index, *shards):
                return [path]
        else:
            try:
                return [self.find(name)]
            except FileNotFoundError:
                if not (shards := self._shards(index)):
                    raise
        return [self.find(shard) for shard in shards]

    def _shards(self, index: str) -> list[str]:
        return sorted(set(self.settings(index, optional=True).get("weight_map", {}).values()))
