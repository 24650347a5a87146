"""Contractions, reductions, permutations and elementwise ops over labelled modes, in einsum notation."""

from jpulse.tensor._api import contract, elementwise, permute, reduce

__all__ = ["contract", "elementwise", "permute", "reduce"]
