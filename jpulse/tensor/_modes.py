"""Reads a spec against its operands, and lays arrays out by mode."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# A mode is a letter, or "...[-n]" for the nth axis from the end of an ellipsis.
Modes = tuple[str, ...]


class Labelled(NamedTuple):
    """An array with the mode of each axis."""

    array: jax.Array
    modes: Modes

    def axes(self, modes: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.modes.index(mode) for mode in modes)

    def aligned(self, modes: Modes) -> jax.Array:
        """The array with one axis for each of `modes`, of extent 1 where it lacks the mode."""
        ordered = lax.transpose(self.array, self.axes([mode for mode in modes if mode in self.modes]))
        return lax.expand_dims(ordered, [axis for axis, mode in enumerate(modes) if mode not in self.modes])


class Problem(NamedTuple):
    """Operands in which each mode occurs at most once, and then at its full extent."""

    operands: list[Labelled]
    addend: Labelled | None
    output: Modes
    extents: dict[str, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.extents[mode] for mode in self.output)

    @property
    def reduced(self) -> Modes:
        return tuple(mode for mode in self.extents if mode not in self.output)


def parse(spec: str, arrays: Sequence[jax.Array]) -> tuple[list[Labelled], Modes]:
    """Labels each array, and gives the output's modes."""
    inputs, arrow, written = "".join(spec.split()).partition("->")
    terms = inputs.split(",")
    if len(terms) != len(arrays):
        raise ValueError(f"The spec {spec!r} has {len(terms)} operand(s), but {len(arrays)} were given.")
    operands = [_label(f"operand {i}", term, array) for i, (term, array) in enumerate(zip(terms, arrays))]
    counts = collections.Counter(mode for operand in operands for mode in operand.modes)
    if not arrow:
        written = "..." + "".join(sorted(m for m, count in counts.items() if count == 1 and m.isalpha()))
    output = _expand("the output", written, sum(not mode.isalpha() for mode in counts))
    if (mode := repeated(output)) is not None:
        raise ValueError(f"The output of {spec!r} has mode {mode!r} more than once.")
    return operands, output


def repeated(modes: Modes) -> str | None:
    """The first mode that occurs more than once."""
    return next((mode for mode in modes if modes.count(mode) > 1), None)


def label_addend(array: jax.Array, term: str | None, output: Modes) -> Labelled:
    """Labels the addend by `term`, or else with the last modes of the output."""
    if term is None:
        if array.ndim > len(output):
            raise ValueError(f"The addend has shape {array.shape}, but the output has only modes {output}.")
        return Labelled(array, output[len(output) - array.ndim :])
    addend = _label("the addend", "".join(term.split()), array)
    for mode in addend.modes:
        if mode not in output:
            raise ValueError(f"The addend has mode {mode!r}, which is not among the output's {output}.")
    return addend


def resolve(
    operands: Sequence[Labelled], addend: Labelled | None, output: Modes, given: Mapping[str, int]
) -> Problem:
    """Finds the extent of each mode, takes diagonals and drops the axes that broadcast."""
    named = {f"operand {i}": operand for i, operand in enumerate(operands)}
    if addend is not None:
        named["the addend"] = addend
    for mode, extent in given.items():
        if mode not in output or extent < 0:
            raise ValueError(f"extents gives {extent} for mode {mode!r}: it takes sizes of output modes.")
    claims = {name: _extents_of(name, operand) for name, operand in named.items()}
    extents = _broadcast({**claims, "extents": given})
    for mode in output:
        if mode not in extents:
            raise ValueError(
                f"The output has mode {mode!r}, which no operand has. "
                f"To broadcast along it, pass extents={{{mode!r}: n}}."
            )
    simple = [_without_broadcasts(_diagonals(operand), extents) for operand in named.values()]
    return Problem(simple[: len(operands)], None if addend is None else simple[-1], output, extents)


def _expand(name: str, term: str, ellipsis_rank: int) -> Modes:
    before, dots, after = term.partition("...")
    for character in before + after:
        if not character.isalpha():
            raise ValueError(f"The modes {term!r} of {name} have {character!r}: use letters and one '...'.")
    return (*before, *(f"...[{axis}]" for axis in range(-ellipsis_rank, 0) if dots), *after)


def _label(name: str, term: str, array: jax.Array) -> Labelled:
    modes = _expand(name, term, array.ndim - len(term.replace("...", "")))
    if len(modes) != array.ndim:
        raise ValueError(f"The modes {term!r} do not fit {name}, which has shape {array.shape}.")
    return Labelled(array, modes)


def _extents_of(name: str, operand: Labelled) -> dict[str, int]:
    extents: dict[str, int] = {}
    for mode, extent in zip(operand.modes, operand.array.shape):
        if extents.setdefault(mode, extent) != extent:
            raise ValueError(
                f"Mode {mode!r} has extents {extents[mode]} and {extent} in {name}. "
                "A diagonal needs them equal."
            )
    return extents


def _broadcast(claims: Mapping[str, Mapping[str, int]]) -> dict[str, int]:
    extents: dict[str, int] = {}
    sources: dict[str, str] = {}
    for name, claim in claims.items():
        for mode, extent in claim.items():
            if extents.get(mode, 1) == 1:
                extents[mode], sources[mode] = extent, name
            elif extent not in (1, extents[mode]):
                raise ValueError(
                    f"Mode {mode!r} has extent {extent} in {name}, but {extents[mode]} in {sources[mode]}."
                )
    return extents


def _diagonals(operand: Labelled) -> Labelled:
    array, modes = operand
    while (mode := repeated(modes)) is not None:
        first = modes.index(mode)
        second = modes.index(mode, first + 1)
        n = array.shape[first]
        array = lax.collapse(jnp.moveaxis(array, second, first + 1), first, first + 2)
        array = lax.slice_in_dim(array, 0, n * n, n + 1, first)
        modes = modes[:second] + modes[second + 1 :]
    return Labelled(array, modes)


def _without_broadcasts(operand: Labelled, extents: Mapping[str, int]) -> Labelled:
    dropped = [mode for mode, extent in zip(operand.modes, operand.array.shape) if extent != extents[mode]]
    kept = tuple(mode for mode in operand.modes if mode not in dropped)
    return Labelled(lax.squeeze(operand.array, operand.axes(dropped)), kept)
