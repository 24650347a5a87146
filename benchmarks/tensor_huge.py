"""Checks the ops on more than 2^31 elements, where a 32-bit index would wrap. Part of benchmarks.tensor."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.common import seconds_per_call
from jpulse import pointwise, tensor


def prepare(quick):
    """Compiles the ops, and returns a function that checks and times them.

    The operand is `a[i, j] = r[i] + c[j]` for small random integers, so every result is exact and
    NumPy can work it out from `r` and `c`. Results that are as large as `a` are checked on some rows.
    """
    rng = np.random.default_rng(0)
    r, c = (rng.integers(-8, 9, n).astype(np.float32) for n in ((67, 35) if quick else (66_001, 32_771)))
    r[-1] = c[-1] = 20  # The maximum is the very last element.
    levels, level_of_row, counts = np.unique(r, return_inverse=True, return_counts=True)
    distinct = levels[:, None] + c
    picked = [0, 17, -2, -1]
    rows = r[picked, None] + c
    relu_gradient = jax.grad(lambda a: pointwise.relu(a).sum())
    wide = {"out_dtype": np.float32}
    checks = {
        "sum of abs ij->i": (
            lambda a: tensor.reduce("ij->i", a, unary="abs", **wide),
            abs(distinct).sum(1)[level_of_row],
        ),
        "sum of relu ij->j": (
            lambda a: tensor.reduce("ij->j", a, unary="relu", **wide),
            counts @ np.maximum(distinct, 0),
        ),
        "max ij->": (lambda a: tensor.reduce("ij->", a, "max"), 40),
        "contract ij,j->i": (
            lambda a: tensor.contract("ij,j->i", a, c.astype(a.dtype), **wide),
            (distinct @ c)[level_of_row],
        ),
        "permute ij->ji": (lambda a: tensor.permute("ij->ji", a, alpha=2.0), 2 * (c[picked, None] + r)),
        "elementwise ij,j->ij": (
            lambda a: tensor.elementwise("ij,j->ij", a, c.astype(a.dtype), ops="max"),
            np.maximum(rows, c),
        ),
        "gradient of relu": (relu_gradient, rows > 0),
    }
    operand = jax.ShapeDtypeStruct((r.size, c.size), jnp.bfloat16)
    build = jax.jit(lambda r, c: (r[:, None] + c).astype(operand.dtype)).lower(r, c).compile()
    compiled = {name: jax.jit(f).lower(operand).compile() for name, (f, _) in checks.items()}
    pick = jax.jit(lambda y: jnp.stack([y[i] for i in picked]) if y.ndim == 2 else y)

    def run():
        a = build(r, c)
        for name, f in compiled.items():
            np.testing.assert_array_equal(np.float64(pick(f(a))), checks[name][1], err_msg=name)
            seconds = seconds_per_call(lambda f=f: f(a), jax.block_until_ready, calls=2, rounds=3)
            moved = a.nbytes + f.memory_analysis().output_size_in_bytes
            row = {"case": name, "dtype": "bfloat16", "size": "huge", "elements": a.size, "error": 0.0}
            yield {**row, "pass": "forward", "jpulse_us": 1e6 * seconds, "bytes": moved}

    return run
