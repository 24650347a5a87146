"""Finds and reads a checkpoint, on the Hugging Face hub or on disk."""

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


def find(source: Source, name: str) -> pathlib.Path:
    """The file `name` of a checkpoint, which is downloaded on first use if `source` is a hub name.

    Args:
        source: a folder, the weights file in such a folder, or a hub name such as `"kyutai/mimi"`.
        name: the file's name in that folder or repository.

    Raises:
        OSError: with a message of one line, if the file cannot be had.
    """
    path = pathlib.Path(source)
    if path.is_file() and name.endswith(".safetensors"):
        return path
    if path.exists():
        path = (path if path.is_dir() else path.parent) / name
        if not path.is_file():
            raise FileNotFoundError(f"the checkpoint in {path.parent} has no {name}")
        return path
    if not isinstance(source, str) or source.count("/") != 1 or source.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{source} is neither a file, a folder nor a hub name like owner/model")
    hub = require("huggingface_hub")
    try:
        return pathlib.Path(hub.hf_hub_download(source, name))
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"{source} is not on disk, and its {name} could not be downloaded: {reason}") from error


def config(source: Source) -> dict[str, Any]:
    """The checkpoint's `config.json`."""
    path = find(source, "config.json")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error


class Tensors(dict[str, np.ndarray]):
    """A checkpoint's arrays by name. A missing one means that it holds some other model."""

    def __missing__(self, name: str) -> np.ndarray:
        raise ValueError(f"the checkpoint has no tensor {name!r}: is it for another model?")

    def read(self, name: str, *shape: int) -> np.ndarray:
        """The array `name` as float32, after a check that it has this shape."""
        if self[name].shape != shape:
            raise ValueError(f"the checkpoint's {name!r} has shape {self[name].shape}, not {shape}")
        return self[name].astype(np.float32, copy=False)


def tensors(source: Source, name: str = "model.safetensors") -> Tensors:
    """The checkpoint's arrays, in the dtypes that it stores."""
    safetensors, path = require("safetensors"), find(source, name)
    try:
        return Tensors(require("safetensors.numpy").load_file(path))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from error
