"""Chooses the types that an op computes in and stores, and converts to them."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jpulse import pointwise

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
NARROW = (np.dtype(np.float16), np.dtype(jnp.bfloat16))
_STORAGE = (*NARROW, FLOAT32, FLOAT64)


class Types(NamedTuple):
    """The dtype of the arithmetic, that of the result, and the precision of matrix products."""

    compute: np.dtype
    out: np.dtype
    precision: lax.Precision | None


def require_x64(what: str) -> None:
    """Refuses float64 when JAX would turn it into float32."""
    if jax.dtypes.canonicalize_dtype(FLOAT64) != FLOAT64:
        raise ValueError(
            f"{what} is float64, but JAX's x64 mode is off. "
            "Use float32, or call jax.config.update('jax_enable_x64', True)."
        )


def choose(inputs: Mapping[str, Any], compute: DTypeLike | None, out: DTypeLike | None) -> Types:
    """The types for these named inputs. As elsewhere in JAX, a Python number adapts to the other inputs."""
    for name, x in inputs.items():
        if not isinstance(x, jax.Array):
            raise TypeError(f"Expected an array for {name}, not a {type(x).__name__}.")
        if x.dtype not in _STORAGE and not (jax.typeof(x).weak_type and _is_real(x)):
            raise TypeError(f"The dtype of {name} is {x.dtype}, but must be one of {_names(_STORAGE)}.")
    stored = {x.dtype for x in inputs.values() if not jax.typeof(x).weak_type} or {jnp.result_type(float)}
    shared = FLOAT64 if FLOAT64 in stored else FLOAT32 if len(stored) > 1 else next(iter(stored))
    out = shared if out is None else _checked("out_dtype", out, _STORAGE)
    if compute is None:
        return Types(FLOAT64 if FLOAT64 in (shared, out) else FLOAT32, out, None)
    compute = _checked("compute_dtype", compute, (FLOAT32, FLOAT64))
    return Types(FLOAT64 if shared == FLOAT64 else compute, out, lax.Precision.HIGHEST)


def scalar(name: str, value: Any, dtype: np.dtype) -> jax.Array:
    """Checks a run-time scalar and converts it."""
    if not isinstance(value, jax.Array) or value.ndim or not _is_real(value):
        raise ValueError(f"{name} must be a real scalar, not {value!r}.")
    return jnp.asarray(value, dtype)


def store(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Converts with one rounding. XLA alone would round float64 to float32 on its way to 16 bits."""
    if x.dtype == FLOAT64 and dtype in NARROW:
        x = _ROUND_TO[dtype](x)
    return x.astype(dtype)


def _round(x: jax.Array, info: Any) -> jax.Array:
    normal = lax.reduce_precision(x, jnp.finfo(FLOAT64).nexp, info.nmant)
    step = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.rint(x / step) * step, normal)


_ROUND_TO = {
    dtype: pointwise.unary(partial(_round, info=jnp.finfo(dtype)), 1.0, "nothing") for dtype in NARROW
}


def _checked(name: str, requested: DTypeLike, allowed: tuple[np.dtype, ...]) -> np.dtype:
    dtype = np.dtype(requested)
    if dtype not in allowed:
        raise ValueError(f"{name} is {dtype}, but must be one of {_names(allowed)}.")
    if dtype == FLOAT64:
        require_x64(name)
    return dtype


def _is_real(x: jax.Array) -> bool:
    return not jnp.iscomplexobj(x)


def _names(dtypes: tuple[np.dtype, ...]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)
