"""Each op of the catalogue with a float64 NumPy reference, and inputs that stay off its kinks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jpulse import pointwise


class Case(NamedTuple):
    name: str
    saves: str
    reference: Callable
    parameters: tuple = ()
    positive: bool = False
    arity: int = 1

    def op(self, *operands):
        return getattr(pointwise, self.name)(*operands, *self.parameters)

    def expected(self, *operands):
        return self.reference(*(np.asarray(x, np.float64) for x in operands))

    def inputs(self, seed, shapes, dtype=np.float32):
        """Left operands lie near odd eighths and right ones near odd halves. Kinks are at quarters."""
        rng = np.random.default_rng(seed)
        a = (rng.integers(0 if self.positive else -12, 12, shapes[0]) + rng.uniform(0.3, 0.7, shapes[0])) / 4
        b = rng.choice([-1.5, -0.5, 0.5, 1.5], shapes[1]) + rng.uniform(-0.02, 0.02, shapes[1])
        return [np.asarray(x, dtype) for x in (a, b)[: self.arity]]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def huber(a, b):
    return np.where(abs(a - b) < 0.75, (a - b) ** 2 / 2, 0.75 * abs(a - b) - 0.75**2 / 2)


CASES = [
    Case("negate", "nothing", np.negative),
    Case("exp", "output", np.exp),
    Case("sqrt", "output", np.sqrt, positive=True),
    Case("recip", "output", np.reciprocal),
    Case("sigmoid", "output", sigmoid),
    Case("tanh", "output", np.tanh),
    Case("abs", "input", np.abs),
    Case("relu", "input", lambda x: np.maximum(x, 0)),
    Case("square", "input", np.square),
    Case("ln", "input", np.log, positive=True),
    Case("sin", "input", np.sin),
    Case("cos", "input", np.cos),
    Case("powf", "input", lambda x: x**1.5, (1.5,), positive=True),
    Case("powi", "input", lambda x: x**-3, (-3,)),
    Case("clamp", "input", lambda x: np.clip(x, -1, 0.5), (-1.0, 0.5)),
    Case("nans_to", "input", lambda x: np.where(np.isnan(x), 2, x), (2.0,)),
    Case("fast_gelu", "input", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
    Case("accurate_gelu", "input", lambda x: x / 2 * np.vectorize(math.erfc)(-x / 2**0.5)),
    Case("add", "nothing", np.add, arity=2),
    Case("sub", "nothing", np.subtract, arity=2),
    Case("mul", "input", np.multiply, arity=2),
    Case("div", "input", np.divide, arity=2),
    Case("maximum", "input", np.maximum, arity=2),
    Case("minimum", "input", np.minimum, arity=2),
    Case("huber_error", "input", huber, (0.75,), arity=2),
    Case(
        "bce_with_logits",
        "input",
        lambda x, p: -p * np.log(sigmoid(x)) - (1 - p) * np.log(sigmoid(-x)),
        arity=2,
    ),
    Case("prelu", "input", lambda x, slope: np.maximum(x, 0) + slope * np.minimum(x, 0), arity=2),
]
BINARY = [case for case in CASES if case.arity == 2]

# The op, where it is evaluated, and its gradient there.
KINKS = {
    "abs at 0": (pointwise.abs, [0.0], [0.0]),
    "relu at 0": (pointwise.relu, [0.0], [0.0]),
    "maximum tie": (pointwise.maximum, [1.0, 1.0], [0.5, 0.5]),
    "minimum tie": (pointwise.minimum, [1.0, 1.0], [0.5, 0.5]),
    "clamp on the lower bound": (pointwise.clamp, [-1.0, -1.0, 2.0], [1.0, 0.0, 0.0]),
    "clamp on the upper bound": (pointwise.clamp, [2.0, -1.0, 2.0], [1.0, 0.0, 0.0]),
    "bce at 0": (pointwise.bce_with_logits, [0.0, 0.25], [0.25, 0.0]),
    "huber at delta": (pointwise.huber_error, [3.0, 1.0, 2.0], [2.0, -2.0, 0.0]),
    "prelu at 0": (pointwise.prelu, [0.0, 0.25], [1.0, 0.0]),
}


def name_of(case):
    return case.name


def finite_difference(f, arguments, i, step=1e-6):
    """The derivative of each element of `f` by argument `i`."""
    moved = lambda h: f(*(np.asarray(x, np.float64) + h * (j == i) for j, x in enumerate(arguments)))
    return (moved(step) - moved(-step)) / (2 * step)


def sum_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, extent in enumerate(shape) if extent == 1), keepdims=True)
