"""Reads the arrays out of a pickle without importing or calling anything that it names."""

import io
import pickle
from typing import Any

import jax.numpy as jnp
import numpy as np


class Inert:
    """Stands for an object of any class, and keeps what the pickle would have built it from.

    Attributes:
        kind: the name of that class.
        args: its constructor's arguments.
        state: its attributes, or its items if it is a container.
    """

    kind = ""
    args: tuple[Any, ...]
    state: Any

    def __new__(cls, *args: Any, **keywords: Any) -> "Inert":
        self = super().__new__(cls)
        self.args, self.state = args, keywords
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.state[key] = value

    def append(self, value: Any) -> None:
        self.state[len(self.state)] = value


def read(data: bytes) -> Any:
    """The pickle's object, in built-in containers, NumPy arrays and `Inert`s."""
    return _Reader(io.BytesIO(data)).load()


def arrays_in(value: Any, path: str = "") -> dict[str, np.ndarray]:
    """Each array in what `read` gave, by its path of indices, keys and attributes."""
    if isinstance(value, np.ndarray):
        return {path: value}
    if isinstance(value, Inert):
        if value.kind == "PRNGKeyArray":
            return arrays_in(list(arrays_in(value.state).values())[-1], path)
        return arrays_in(value.args, path) | arrays_in(value.state, path)
    if not isinstance(value, dict | tuple | list):
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    below = lambda key: f"{path}/{key}" if path else str(key)
    return {name: x for key, item in items for name, x in arrays_in(item, below(key)).items()}


def _dtype(name: Any, *_: Any) -> np.dtype:
    dtype = np.dtype(name, copy=True)
    if dtype.hasobject or dtype.names:
        raise pickle.UnpicklingError(f"it holds an array of {dtype}")
    return dtype


def _jax_array(_: Any, __: Any, state: Any, ___: Any) -> np.ndarray:
    array = np.empty(0)
    array.__setstate__(state)
    return array


# What NumPy, JAX and the older protocols of pickle call to rebuild their objects.
_BUILDERS = {
    "dtype": _dtype,
    "_reconstruct": lambda *_: np.empty(0),
    "_frombuffer": lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(shape, order=order),
    "scalar": lambda dtype, data: np.frombuffer(data, dtype).reshape(()),
    "_reconstruct_array": _jax_array,
    "_reconstructor": lambda cls, _, items: cls(*items) if isinstance(items, tuple) else cls(),
    "encode": lambda text, _: text.encode("latin-1"),
    "bytes": lambda: b"",
}


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if package == "ml_dtypes":
            return jnp.dtype(name).type
        if package in ("numpy", "jax", "copyreg", "copy_reg", "_codecs", "__builtin__") and name in _BUILDERS:
            return _BUILDERS[name]
        return type("Inert", (Inert,), {"kind": name})
