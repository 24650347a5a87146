"""The cases of benchmarks.tensor. It imports neither JAX nor PyTorch, so that both sides can read it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ALPHA, BETA = 0.5, 0.25
# Every array repeats this many random values. It is prime, so no two rows are alike.
PERIOD = 1_000_003


class Case(NamedTuple):
    """`ours(jpulse, alpha, beta, *operands)` and `torch(torch, *operands)` compute the same thing.

    `modes` labels the operands' axes, and `extents` gives each mode's size in the large run.
    `reads` counts the passes that the gradient must make over the operands; None if compute-bound.
    `einsum` is the spec of the plain `jnp.einsum` to compare with, if there is one.
    """

    name: str
    dtype: str
    modes: str
    extents: dict
    ours: Callable
    torch: Callable
    reads: int | None = 1
    einsum: str | None = None
    mean: float = 0.0
    deviation: float = 1.0


class Job(NamedTuple):
    case: Case
    size: str
    shapes: list


def matrix(dtype):
    """512 MiB, ten times the H100's cache."""
    return {"i": 16384, "j": 8192 if dtype == "float32" else 16384}


def pointwise(name, dtype, modes, peer):
    ours = lambda jp, alpha, beta, *xs: getattr(jp.pointwise, name)(*xs)
    return Case(f"{name} {modes}", dtype, modes, matrix(dtype), ours, peer)


def reduction(spec, op, dtype, peer, unary=None, **options):
    ours = lambda jp, alpha, beta, a: jp.tensor.reduce(spec, a, op, unary=unary)
    name = f"{op} of {unary} {spec}" if unary else f"{op} {spec}"
    return Case(name, dtype, "ij", matrix(dtype), ours, peer, **options)


def permutation(spec, dtype, extents):
    source, target = spec.split("->")
    order = [source.index(mode) for mode in target]
    ours = lambda jp, alpha, beta, a: jp.tensor.permute(spec, a, alpha=alpha)
    peer = lambda t, a: a.permute(order).contiguous().mul_(ALPHA)
    return Case(f"permute {spec}", dtype, source, extents, ours, peer, reads=0)


def fused(spec, dtype, extents, product, reads=1):
    """`alpha * sum(exp(A) * tanh(B)) + beta * C`."""

    def ours(jp, alpha, beta, a, b, c):
        return jp.tensor.contract(spec, a, b, unary=("exp", "tanh"), alpha=alpha, addend=c, beta=beta)

    peer = lambda t, a, b, c: t.add(BETA * c, product(a.exp(), b.tanh()), alpha=ALPHA)
    return Case(f"fused {spec}", dtype, spec.replace("->", ","), extents, ours, peer, reads)


def contraction(spec, dtype, extents, reads=None):
    ours = lambda jp, alpha, beta, a, b: jp.tensor.contract(spec, a, b)
    peer = lambda t, a, b: t.einsum(spec, a, b)
    return Case(f"contract {spec}", dtype, spec.split("->")[0], extents, ours, peer, reads, spec)


def trinary(jp, alpha, beta, a, b, c):
    options = {"ops": ("add", "mul"), "scales": (alpha, beta, 1), "unary": ("tanh", None, None)}
    return jp.tensor.elementwise("ij,ji,j->ij", a, b, c, **options)


F32, BF16 = "float32", "bfloat16"
CASES = [
    pointwise("sigmoid", F32, "ij", lambda t, a: a.sigmoid()),
    pointwise("accurate_gelu", BF16, "ij", lambda t, a: t.nn.functional.gelu(a)),
    pointwise("fast_gelu", BF16, "ij", lambda t, a: t.nn.functional.gelu(a, approximate="tanh")),
    pointwise("mul", F32, "ij,j", lambda t, a, b: a * b),
    pointwise("maximum", F32, "ij,j", lambda t, a, b: t.maximum(a, b)),
    pointwise(
        "bce_with_logits",
        F32,
        "ij,ij",
        lambda t, a, b: t.nn.functional.binary_cross_entropy_with_logits(a, b, reduction="none"),
    ),
    permutation("ij->ji", F32, matrix(F32)),
    permutation("ijk->kij", BF16, {"i": 512, "j": 512, "k": 1024}),
    reduction("ij->i", "sum", F32, lambda t, a: a.abs().sum(1), unary="abs"),
    reduction("ij->j", "sum", BF16, lambda t, a: a.sum(0), reads=0),
    # JAX's gradient starts from the operand, so it first has to find the maximum again.
    reduction("ij->i", "max", F32, lambda t, a: a.amax(1), reads=2),
    reduction("ij->i", "product", F32, lambda t, a: a.prod(1), reads=2, mean=1.0, deviation=0.01),
    Case(
        "elementwise ij,ji,j->ij",
        F32,
        "ij,ji,j",
        matrix(F32),
        trinary,
        lambda t, a, b, c: t.add(ALPHA * a.tanh(), b.T, alpha=BETA) * c,
    ),
    fused("ij,ij->i", F32, matrix(F32), lambda a, b: (a * b).sum(1)),
    fused("ij,ij->j", BF16, matrix(BF16), lambda a, b: (a * b).sum(0)),
    fused("ij,j->i", F32, matrix(F32), lambda a, b: a @ b),
    fused("ij,jk->ik", F32, dict.fromkeys("ijk", 4096), lambda a, b: a @ b, reads=None),
    contraction("ij,jk->ik", BF16, dict.fromkeys("ijk", 8192)),
    contraction("ij,jk->ik", F32, dict.fromkeys("ijk", 4096)),
    contraction("bqhd,bkhd->bhqk", BF16, {"b": 8, "h": 16, "q": 1024, "k": 1024, "d": 128}),
    contraction("ij,j->i", F32, matrix(F32), reads=1),
]


def jobs(quick):
    """Each case at a large size, and at a small one where only the cost of a call is left."""

    def job(case, size, shrink):
        shapes = [[max(2, case.extents[mode] // shrink) for mode in term] for term in case.modes.split(",")]
        return Job(case, size, shapes)

    if quick:
        return [job(case, "small", 256) for case in CASES]
    return [job(case, size, shrink) for size, shrink in (("large", 1), ("small", 64)) for case in CASES]


def period(case, seed):
    """The values that an array repeats. Operands take seeds 0, 1, 2 and the output's cotangent 3."""
    noise = np.random.default_rng(seed).standard_normal(PERIOD, np.float32)
    return case.mean + case.deviation * noise


def sample(x):
    """About a thousand elements from all over a JAX or PyTorch array."""
    return x.reshape(-1)[:: math.prod(x.shape) // 1021 | 1]


def error(samples, references):
    """The greatest relative error, in the 2-norm, among some arrays."""
    pairs = [(np.float64(x), np.float64(y)) for x, y in zip(samples, references, strict=True)]
    return float(np.max([np.linalg.norm(x - y) / (np.linalg.norm(y) or 1) for x, y in pairs]))


def repetitions(job):
    return {"calls": 20 if job.size == "large" else 50, "rounds": 3}
