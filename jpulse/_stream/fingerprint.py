"""Digests that tell one function, or one set of weights, from another in any process.

Stored snapshots hold them, so they must not change between releases. They are taken from the user's trace and
the user's arrays, before jpulse does anything to either.
"""

import dataclasses
import enum
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal

from jpulse import _marks
from jpulse._jax_internals import CALLS, literal
from jpulse._types import array_type, raw_bits
from jpulse.pallas.primitive import Call

# JAX's releases put these in and leave them out, and no value changes.
_BODIES = CALLS | {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_NO_OPS = frozenset("copy device_put name optimization_barrier sharding_constraint stop_gradient".split())
_INCIDENTAL = frozenset(
    """
    accuracy devices ft_in ft_out implementation indices_are_sorted name out_sharding precision sharding
    unique_indices unroll update_consts weak_type
    """.split()
)


class Fingerprint(NamedTuple):
    """Of what a function does, and of the float arrays that it closes over."""

    function: str
    constants: str


def digest(*parts: Any) -> str:
    """Of plain Python values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def of_trace(jaxpr: Any, inputs: Sequence[str], outputs: Sequence[int] | None = None) -> Fingerprint:
    """Follows the data from the named inputs, so that dead code and the order of equations do not count."""
    hasher = _Hasher()
    results = hasher.call(jaxpr, [Fingerprint(name, "") for name in inputs])
    return _joined("", results if outputs is None else [results[i] for i in outputs])


def _joined(what: Any, operands: Sequence[Fingerprint]) -> Fingerprint:
    constants = [x.constants for x in operands if x.constants]
    return Fingerprint(digest(what, *(x.function for x in operands)), digest(*constants) if constants else "")


class _Hasher:
    def __init__(self) -> None:
        self._arrays: dict[int, tuple[Any, Fingerprint]] = {}

    def call(self, jaxpr: Any, arguments: Sequence[Fingerprint]) -> list[Fingerprint]:
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(self._constant, jaxpr.consts), *arguments])
        )
        read = lambda atom: self._constant(literal(atom)) if isinstance(atom, Literal) else values[atom]
        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars)))))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, operands: list[Fingerprint]) -> list[Fingerprint]:
        name, results = eqn.primitive.name, [var.aval for var in eqn.outvars]
        if name in _BODIES:
            return self.call(eqn.params[_BODIES[name]], operands)
        if name in _NO_OPS or (name == "broadcast_in_dim" and not eqn.invars[0].aval.shape):
            return operands
        if name == "convert_element_type" and eqn.invars[0].aval.dtype == results[0].dtype:
            return operands
        if isinstance(marked := eqn.params.get("function"), _marks.Marked):
            operands += [self._body(body) for body in marked.bodies([var.aval for var in eqn.invars])]
        whole = _joined((name, self._settings(eqn.params, operands)), operands)
        typed = lambda aval: array_type(aval) if hasattr(aval, "dtype") else ""
        return [whole._replace(function=digest(whole.function, i, typed(x))) for i, x in enumerate(results)]

    def _body(self, jaxpr: Any) -> Fingerprint:
        return _joined("", self.call(jaxpr, [Fingerprint(str(i), "") for i in range(len(jaxpr.invars))]))

    def _settings(self, params: dict[str, Any], operands: list[Fingerprint]) -> list[Any]:
        """Those that are set. A parameter that a later release adds is off by default."""
        plain = {key: self._plain(params[key], operands) for key in sorted(params) if key not in _INCIDENTAL}
        return [pair for pair in plain.items() if pair[1] not in (None, False, [])]

    def _plain(self, value: Any, operands: list[Fingerprint]) -> Any:
        """A parameter in built-in types. Bodies and arrays in it join the operands."""
        if isinstance(value, Jaxpr | np.ndarray):
            operands.append(self._body(value) if isinstance(value, Jaxpr) else self._constant(value))
            return None
        if isinstance(value, enum.Enum):
            return value.value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, bool | int | float | complex | str | None):
            return value
        if isinstance(value, tuple | list):
            return [self._plain(item, operands) for item in value]
        if isinstance(value, Call):
            return self._settings(dict(value.static), operands)
        if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jpulse"):
            fields = [x.name for x in dataclasses.fields(value) if x.compare and x.repr]
            return [type(value).__name__, *self._settings({x: getattr(value, x) for x in fields}, operands)]
        return str(value) if isinstance(value, np.dtype) else type(value).__name__

    def _constant(self, array: Any) -> Fingerprint:
        if id(array) not in self._arrays:
            contents = "traced"
            if not isinstance(array, jax.core.Tracer):
                contents = hashlib.sha256(np.asarray(raw_bits(array)).tobytes()).hexdigest()
            is_weight = array.size > 1 and jnp.issubdtype(array.dtype, jnp.inexact)
            parts = ("", contents) if is_weight else (contents, "")
            self._arrays[id(array)] = array, Fingerprint(digest(array_type(array), parts[0]), parts[1])
        return self._arrays[id(array)][1]


@jax.jit
def checksum(x: Any) -> jax.Array:
    """Two words that depend on each bit of an array and on its place. The array stays on its device."""
    x = raw_bits(x).reshape(-1)
    x = x.astype(np.uint8) if x.dtype == bool or jax.dtypes.itemsize_bits(x.dtype) < 8 else x
    words = x.view(f"uint{8 * min(x.dtype.itemsize, 4)}").astype(np.uint32)
    first = _mixed(words ^ _mixed(lax.iota(np.uint32, len(words)) + np.uint32(1)))
    return jnp.stack([first.sum(dtype=np.uint32), _mixed(first).sum(dtype=np.uint32)])


def _mixed(x: jax.Array) -> jax.Array:
    """A permutation of the uint32s in which each bit changes about half of the others."""
    for factor in (0x9E3779B1, 0x85EBCA77):
        x = (x ^ (x >> np.uint32(15))) * np.uint32(factor)
    return x ^ (x >> np.uint32(16))
