"""JAX's primitives, sorted by what they do to the axes of their operands."""

from collections.abc import Callable, Iterable
from typing import Any

ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq
    eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne
    neg nextafter not one_minus_square or polygamma polynomial population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi xor zeta
    """.split()
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
REDUCTIONS = frozenset(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor"))
LAYOUT = ("transpose", "broadcast_in_dim", "reshape", "squeeze")
POOLS = ("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min")
SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")

# Where these change or remove the time axis, its size shows it.
_SHOWN_BY_SIZE = frozenset(
    """
    argmax argmin bitcast_convert_type broadcast_in_dim device_put dot_general iota optimization_barrier
    reduce sharding_constraint squeeze stack tile transpose unstack
    """.split()
)
_MATRICES = ("cholesky", "eig", "eigh", "householder_product", "lu", "qr", "svd", "triangular_solve", "geqrf")

# From the parameters and an operand's rank, the axes along which a primitive mixes entries.
MIXED_AXES: dict[str, Callable[[dict[str, Any], int], Iterable[int]]] = {
    **dict.fromkeys(ELEMENTWISE | REDUCTIONS | _SHOWN_BY_SIZE, lambda params, rank: ()),
    **dict.fromkeys(_MATRICES, lambda params, rank: (rank - 2, rank - 1)),
    "lu_pivots_to_permutation": lambda params, rank: (rank - 1,),
    "rev": lambda params, rank: params["dimensions"],
    "sort": lambda params, rank: (params["dimension"],),
    "top_k": lambda params, rank: (params.get("axis", -1) % rank,),
    "fft": lambda params, rank: range(rank - len(params["fft_lengths"]), rank),
}

# Their results are not a function of their operands, so it matters how often they run.
IMPURE = ("io_callback", "rng_uniform")
