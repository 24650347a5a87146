import jax
import numpy as np
import pytest

from jpulse.tensor import contract, elementwise, permute, reduce

A, V = np.ones((2, 3), np.float32), np.ones(3, np.float32)

BAD_VALUES = {
    "Mode 'j' has extent 2 in operand 1, but 3 in operand 0": lambda: contract("ij,jk", A, A),
    "Mode '...[-1]' has extent 2 in operand 1, but 3": lambda: contract("...,...", V, A.T),
    "Mode 'i' has extent 3 in the addend, but 2 in operand 0": lambda: reduce("ij->i", A, addend=V),
    "Mode 'i' has extents 1 and 3 in operand 0": lambda: contract("ii", V[None]),
    "'jk' do not fit operand 1, which has shape (3,)": lambda: contract("ij,jk", A, V),
    "'ij...' do not fit operand 0": lambda: contract("ij...", V),
    "has 2 operand(s), but 1 were given": lambda: contract("i,i", V),
    "'i1' of operand 0 have '1'": lambda: contract("i1", A),
    "'...i...' of operand 0 have '.'": lambda: contract("...i...", V),
    "of the output have '-'": lambda: contract("i->i->i", V),
    "has mode 'i' more than once": lambda: contract("i->ii", V),
    "mode 'k', which no operand has": lambda: contract("i->k", V),
    "extents gives 2 for mode 'i'": lambda: contract("i->", V, extents={"i": 2}),
    "Mode 'i' has extent 2 in extents, but 3": lambda: contract("i->i", V, extents={"i": 2}),
    "addend has shape (2, 3), but the output": lambda: reduce("ij->j", A, addend=A),
    "addend has mode 'j', which is not": lambda: reduce("ij->i", A, addend=V, addend_modes="j"),
    "no addend was given": lambda: reduce("i->", V, beta=2.0),
    "alpha must be a real scalar": lambda: reduce("i->", V, alpha=V),
    "beta must be a real scalar": lambda: reduce("i->i", V, addend=V, beta=1j),
    "'j' 1 time(s) in operand 0 and 0 in the output": lambda: permute("ij->i", A),
    "'i' 2 time(s) in operand 0": lambda: permute("ii->i", A),
    "'k' 0 time(s) in operand 0": lambda: permute("i->ik", V),
    "lacks mode 'j' of operand 0": lambda: elementwise("ij,j->i", A, V),
    "lacks mode 'k' of operand 1": lambda: elementwise("j,kj->j", V, V[None]),
    "two or three operands, not 1": lambda: elementwise("i->i", V),
    "scales has 1 entries for 2 operands": lambda: elementwise("i,i->i", V, V, scales=[2.0]),
    "scales takes a scalar for each operand": lambda: elementwise("i,i->i", V, V, scales=2.0),
    "ops takes one name or a sequence of 1": lambda: elementwise("i,i->i", V, V, ops=("add", "mul")),
    "unary takes one name or a sequence of 2": lambda: contract("i,i", V, V, unary=["exp"]),
    "Unknown unary op 'ln'. Choose from identity": lambda: contract("i", V, unary="ln"),
    "Unknown binary op 'sub'": lambda: elementwise("i,i->i", V, V, ops="sub"),
    "Unknown reduction 'mean'": lambda: reduce("i->", V, "mean"),
    "compute_dtype is float16, but must be one of float32": lambda: contract("i", V, compute_dtype="float16"),
    "out_dtype is int32": lambda: permute("i", V, out_dtype=np.int32),
    "compute_dtype is float64, but JAX's x64 mode is off": lambda: contract("i", V, compute_dtype="float64"),
    "out_dtype is float64, but JAX's x64 mode is off": lambda: permute("i", V, out_dtype=np.float64),
    "operand 1 is float64, but JAX's x64 mode is off": lambda: elementwise("i,i->i", V, np.ones(3)),
    "the addend is float64, but JAX's x64 mode is off": lambda: reduce("i->i", V, addend=np.ones(3)),
}
BAD_TYPES = {
    "The spec must be a string": lambda: contract(V, V),
    "operand 1 is int32": lambda: contract("i,i", V, V.astype(np.int32)),
    "operand 0 is complex64": lambda: permute("i", V * 1j),
    "array for operand 0, not a list": lambda: reduce("i->", [1.0]),
    "Ops are given by name": lambda: permute("i", V, unary=np.exp),
}


@pytest.mark.parametrize("message", BAD_VALUES | BAD_TYPES)
def test_the_error_names_the_cause(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError) as error:
        (BAD_VALUES | BAD_TYPES)[message]()
    assert message in str(error.value)


def test_float64_is_refused_again_once_x64_is_off():
    with jax.enable_x64():
        assert permute("i", V, out_dtype=np.float64).dtype == np.float64
    with pytest.raises(ValueError, match="x64 mode is off"):
        permute("i", V, out_dtype=np.float64)
