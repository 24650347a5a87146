"""Sums a product of any number of factors, two at a time."""

import itertools
import math
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse.tensor._arithmetic import plus_zero
from jpulse.tensor._dtypes import NARROW, Types
from jpulse.tensor._modes import Labelled, Modes

_SHORT_SUM = 16


def sum_of_products(factors: Sequence[Labelled], output: Modes, types: Types, final: bool) -> Labelled:
    """Multiplies the factors and sums over the modes that `output` lacks, of which none is empty.

    A factor is in the compute type or, if it is exact there, in 16 bits. The result is in the compute
    type, unless it is `final` (no arithmetic follows) and a matrix product can round it for storage.
    """
    factors = list(factors)
    sums = any(mode not in output for factor in factors for mode in factor.modes)
    by_matrix_product = False
    while len(factors) > 1:
        i, j = min(itertools.combinations(range(len(factors)), 2), key=lambda p: _cost(factors, p, output))
        needed = _needed(factors, (i, j), output)
        a = _sum_except(factors[i], needed | set(factors[j].modes), types.compute)
        b = _sum_except(factors[j], needed | set(factors[i].modes), types.compute)
        by_matrix_product = _is_matrix_product(a, b, needed)
        if by_matrix_product:
            factors[i] = _dot(a, b, needed, output, types, final and len(factors) == 2)
        else:
            factors[i] = _sum_except(_multiply(a, b, types.compute), needed, types.compute)
        del factors[j]
    if by_matrix_product:
        return factors[0]
    array, modes = _sum_except(factors[0], output, types.compute)
    array = array.astype(types.compute)
    return Labelled(plus_zero(array) if sums else array, modes)


def _needed(factors: Sequence[Labelled], pair: tuple[int, int], output: Modes) -> set[str]:
    return set(output).union(*(factor.modes for i, factor in enumerate(factors) if i not in pair))


def _cost(factors: Sequence[Labelled], pair: tuple[int, int], output: Modes) -> tuple[int, int]:
    """Counts modes, not elements, so that a signal of any length is summed in the same order."""
    modes = {mode for i in pair for mode in factors[i].modes}
    return len(modes & _needed(factors, pair, output)), len(modes)


def _sum_except(factor: Labelled, needed: Collection[str], dtype: np.dtype) -> Labelled:
    summed = [mode for mode in factor.modes if mode not in needed]
    if not summed:
        return factor
    kept = tuple(mode for mode in factor.modes if mode in needed)
    return Labelled(jnp.sum(factor.array.astype(dtype), factor.axes(summed)), kept)


def _is_matrix_product(a: Labelled, b: Labelled, needed: Collection[str]) -> bool:
    """Whether terms are summed and elements are used more than once. If not, one fused pass is best."""
    sums_terms = any(mode not in needed and extent != 1 for mode, extent in zip(a.modes, a.array.shape))
    return sums_terms and set(a.modes) != set(b.modes)


def _multiply(a: Labelled, b: Labelled, dtype: np.dtype) -> Labelled:
    if len(b.modes) > len(a.modes):
        a, b = b, a
    modes = (*a.modes, *(mode for mode in b.modes if mode not in a.modes))
    return Labelled(a.aligned(modes).astype(dtype) * b.aligned(modes).astype(dtype), modes)


def _dot(
    a: Labelled, b: Labelled, needed: Collection[str], output: Modes, types: Types, final: bool
) -> Labelled:
    shared = [mode for mode in a.modes if mode in b.modes]
    batch = [mode for mode in shared if mode in needed]
    summed = [mode for mode in shared if mode not in needed]
    free_a, free_b = ([mode for mode in factor.modes if mode not in shared] for factor in (a, b))
    if (*batch, *free_b, *free_a) == output:
        a, b, free_a, free_b = b, a, free_b, free_a

    # Products of 16-bit numbers are exact in float32, which is also what matrix units sum them in.
    narrow = a.array.dtype in NARROW and a.array.dtype == b.array.dtype
    dtype = a.array.dtype if narrow else types.compute
    # XLA may turn a product with a vector into plain arithmetic in the result's dtype.
    rounds = final and dtype == types.out and types.precision is None and bool(free_a and free_b)
    array = lax.dot_general(
        a.array.astype(dtype),
        b.array.astype(dtype),
        ((a.axes(summed), b.axes(summed)), (a.axes(batch), b.axes(batch))),
        precision=types.precision,
        preferred_element_type=dtype if rounds else types.compute,
    )
    # A matrix product sums from +0, but a short sum or a product with a vector starts from its first term.
    if _size(a, summed) in range(_SHORT_SUM) or _size(a, free_a) == 1 or _size(b, free_b) == 1:
        array = plus_zero(array)
    return Labelled(array, (*batch, *free_a, *free_b))


def _size(factor: Labelled, modes: Sequence[str]) -> int:
    return math.prod(factor.array.shape[axis] for axis in factor.axes(modes))
