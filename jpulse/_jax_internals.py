"""All that jpulse relies on in JAX beyond its documented API. Look here first when a new release fails."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation, jaxpr_as_fun

# The parameter that holds the body of each primitive that merely calls one.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "remat2": "jaxpr",
    "remat": "jaxpr",
}


def literal(atom: Any) -> np.ndarray:
    """A literal's value, with its dtype."""
    return np.asarray(atom.val, atom.aval.dtype)


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many carries. The others have one more axis."""
    body = eqn.params["jaxpr"]
    unstacked = lambda outer, inner: sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner))
    carries = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carries, carries


def bind(primitive: Any, params: Any, operands: Sequence[Any]) -> list[Any]:
    """Applies a primitive with the parameters that an equation has, and lists its results."""
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def is_jax(file: str) -> bool:
    """Whether a source file is JAX's own."""
    return file.startswith(os.path.dirname(jax.__file__) + os.sep)


def defining_file(traced: Any) -> str:
    """The file of the function that a jaxpr, or a rule in an equation, was made from."""
    return (traced.debug_info.func_src_info or "").partition(" at ")[2].rpartition(":")[0]


def stack_of(traceback: Any) -> list[tuple[str, int]]:
    """Each file and line of an equation's traceback, innermost first."""
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def body_of(eqn: Any) -> Any:
    """The jaxpr of what a call with a derivative rule of its own computes."""
    if "call_jaxpr" in eqn.params:
        return eqn.params["call_jaxpr"]

    def expand(*operands: Any) -> Any:
        if eqn.primitive.name != "custom_linear_solve":
            return bind(eqn.primitive, eqn.params, operands)
        counts = eqn.params["const_lengths"]
        consts = operands[counts.matvec + counts.vecmat :][: counts.solve]
        return jaxpr_as_fun(eqn.params["jaxprs"].solve)(*consts, *operands[sum(counts) :])

    with jax.default_matmul_precision(None):
        return jax.jit(expand).trace(*types_of(eqn.invars)).lojax.jaxpr


def types_of(atoms: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """What it takes to trace an equation anew."""
    return [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in atoms]


def _hi_class(eqn: Any) -> type | None:
    """The class behind one of JAX's high-level primitives, such as `searchsorted`."""
    is_hi = eqn.primitive.name == "call_hi_primitive"
    return next((type(x) for x in eqn.params.values() if hasattr(x, "expand")), None) if is_hi else None


def has_reverse_rule(eqn: Any) -> bool:
    """Whether a call's own derivative rule goes backwards only."""
    return eqn.primitive.name == "custom_vjp_call" or "VJP" in getattr(_hi_class(eqn), "__name__", "")


def has_standard_rule(eqn: Any) -> bool:
    """Whether a call's derivative rule is JAX's own, and so is the derivative of its body."""
    if kind := _hi_class(eqn):
        return kind.__module__.startswith("jax.") and "Custom" not in kind.__name__
    if eqn.primitive.name != "custom_jvp_call":
        return False
    body, rule = defining_file(eqn.params["call_jaxpr"]), defining_file(eqn.params["jvp_jaxpr_fun"])
    return is_jax(body) and is_jax(rule) and "control_flow" not in body


def is_relu(eqn: Any) -> bool:
    """Whether a call is `jax.nn.relu`."""
    is_standard = eqn.primitive.name == "custom_jvp_call" and has_standard_rule(eqn)
    return is_standard and eqn.params["call_jaxpr"].debug_info.func_name == "relu"


def is_undecided_comparison(error: Exception) -> bool:
    """Whether a trace with a symbolic size failed because Python compared that size with a number."""
    return isinstance(error, InconclusiveDimensionOperation) and "comparison" in str(error)


def is_symbolic_arithmetic(file: str) -> bool:
    """Whether a source file is the one in which JAX raises that error."""
    return file.endswith("shape_poly.py")


def is_partitioned(lowering_context: Any) -> bool:
    """Whether XLA will split the program that is being lowered among devices."""
    return getattr(lowering_context.module_context.axis_context, "num_devices", 1) > 1


# Makes Mosaic take a tiled layout that is not in its canonical form.
ANY_LAYOUT = {"_check_canonical": False}


def with_layout(fragments: Any, layout: Any) -> Any:
    """The same registers of a Mosaic array of floats, taken to be in another layout."""
    registers = fragments.registers.reshape(layout.registers_shape(fragments.shape))
    return type(fragments)(_registers=registers, _layout=layout, _is_signed=None)
