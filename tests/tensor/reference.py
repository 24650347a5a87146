"""The tensor ops in float64 NumPy, by brute force over every mode, and hypothesis strategies for them."""

import functools

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

UNARY = {
    "identity": lambda x: x,
    "conjugate": np.conjugate,
    "negate": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "reciprocal": np.reciprocal,
}
BINARY = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
FOLDS = {
    "sum": np.sum,
    "product": np.prod,
    "min": functools.partial(np.min, initial=np.inf),
    "max": functools.partial(np.max, initial=-np.inf),
}
DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64]


def spread(spec, operands, unary):
    """Each operand at every point of the space of all modes, and the axes of those that the output lacks."""
    inputs, output = spec.split("->")
    modes = output + "".join(sorted(set(inputs) - set(output) - {","}))
    terms = []
    for term, x, name in zip(inputs.split(","), operands, unary):
        index = tuple(
            np.arange(extent).reshape([-1 if m == mode else 1 for m in modes])
            for mode, extent in zip(term, np.shape(x))
        )
        terms.append(UNARY[name](np.asarray(x, np.float64)[index]))
    return terms, tuple(range(len(output), len(modes)))


def fold(spec, operands, unary, op="sum"):
    terms, axes = spread(spec, operands, unary)
    return FOLDS[op](functools.reduce(np.multiply, terms), axes)


def values(rng, shape, dtype=np.float32, unary="identity"):
    """Random values that are away from zero, and positive where the unary op needs it."""
    signs = 1 if unary in ("sqrt", "log") else rng.choice([-1, 1], shape)
    return np.asarray(signs * rng.uniform(0.5, 1.5, shape)).astype(dtype)


@st.composite
def problems(draw, counts, reduces=True, dtypes=DTYPES, extents=(2, 3, 4, 5, 2, 3, 1, 0)):
    """A spec with diagonals and broadcasts, its operands, their unary ops, and a random generator."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    sizes = {mode: rng.choice(extents) for mode in "ijkI"}
    terms = ["".join(rng.choice(list(sizes), rng.choice([0, 1, 2, 2, 3, 3]))) for _ in range(draw(counts))]
    modes = rng.permutation(sorted(set("".join(terms))))
    output = "".join(mode for mode in modes if not reduces or rng.random() < 0.5)
    unary = [draw(st.sampled_from(list(UNARY))) for _ in terms]
    shared = draw(st.sampled_from(dtypes))
    operands = []
    for term, name in zip(terms, unary):
        own = {mode: 1 if rng.random() < 0.15 else size for mode, size in sizes.items()}
        dtype = shared if rng.random() < 0.8 else dtypes[rng.integers(len(dtypes))]
        operands.append(values(rng, [own[mode] for mode in term], dtype, name))
    return ",".join(terms) + "->" + output, operands, unary, rng


def assert_rounded_once(actual, expected, inputs):
    """Checks the default output dtype, and that the error is one rounding to it beyond the arithmetic's."""
    dtypes = {x.dtype for x in inputs}
    wide = np.dtype(np.float64) in dtypes
    assert actual.dtype == (dtypes.pop() if len(dtypes) == 1 else np.float64 if wide else np.float32)
    assert actual.shape == np.shape(expected)
    slack = 1e-12 if wide else 2e-5
    rtol = float(jnp.finfo(actual.dtype).eps) / 2 + slack
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=rtol, atol=slack)
