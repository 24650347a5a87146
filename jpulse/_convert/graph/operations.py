"""Equations and bodies, seen at several lengths, as data that applies to any number of frames."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, Literal

from jpulse._convert.jaxprs import Contents, live_equations, structure, time_axes
from jpulse._convert.refusal import varies
from jpulse._jax_internals import CALLS, body_of, has_reverse_rule, literal, scan_counts

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive", "custom_linear_solve")

Sizes = Sequence[int] | None  # The frames that an equation works on in each trace.


class Operation:
    """A function from arrays to a list of arrays. `evaluation.py` runs it."""

    name: str

    def parts(self) -> Sequence["Operation"]:
        """The operations inside it."""
        return ()

    def primitives(self) -> list[str]:
        """The name of each operation in it, or its own."""
        own = [] if isinstance(self, Program | Folded | Widened) else [self.name]
        return own + [name for part in self.parts() for name in part.primitives()]

    def __repr__(self) -> str:
        return f"{self.name}{{{'; '.join(map(repr, self.parts()))}}}"


@dataclasses.dataclass(frozen=True)
class Size:
    """A parameter that is `times * frames + plus`."""

    times: int
    plus: int

    def __repr__(self) -> str:
        return f"{self.times}t".removeprefix("1" if self.times == 1 else "") + (
            f"{self.plus:+}" if self.plus else ""
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Primitive(Operation):
    """One of JAX's. Any integer among its parameters may be a `Size`."""

    primitive: Any
    params: Mapping[str, Any]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.primitive.name

    def at(self, frames: int) -> dict[str, Any]:
        """The parameters for so many frames."""
        return {key: _resolved(value, frames) for key, value in self.params.items()}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Primitive) or self.primitive is not other.primitive:
            return False
        return all(_comparable(value) == _comparable(other.params[key]) for key, value in self.params.items())

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        shown = lambda x: " ".join(str(Contents(x) if isinstance(x, np.ndarray) else x).split())
        settings = [f"{key}={shown(x)}" for key, x in self.params.items() if x is not None and x is not False]
        return f"{self.name}[{', '.join(settings)}]" if settings else self.name


@dataclasses.dataclass(frozen=True, repr=False)
class Widened(Operation):
    """A matrix product whose operands are taken in float32. Its result keeps its dtype."""

    product: Primitive
    name = "widened"

    def parts(self) -> Sequence[Operation]:
        return [self.product]


class Line(NamedTuple):
    """An operand is a constant, or the place of an earlier value."""

    operation: Operation
    operands: tuple[int | Contents, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Program(Operation):
    """A body. Its values are its arguments, and then the results of each line."""

    lines: tuple[Line, ...]
    results: tuple[int | Contents, ...]
    name = "call"

    def parts(self) -> Sequence[Operation]:
        return [line.operation for line in self.lines]

    def __repr__(self) -> str:
        listed = lambda operands: " ".join(f"${x}" if isinstance(x, int) else repr(x) for x in operands)
        lines = [f"{operation} {listed(operands)}".rstrip() for operation, operands in self.lines]
        return f"{{{'; '.join([*lines, listed(self.results)])}}}"


@dataclasses.dataclass(frozen=True, repr=False)
class Loop(Operation):
    """A `lax.scan` whose length does not depend on the signal's."""

    body: Program
    consts: int
    carries: int
    options: tuple[tuple[str, Any], ...]
    name = "scan"

    def parts(self) -> Sequence[Operation]:
        return [self.body]


@dataclasses.dataclass(frozen=True, repr=False)
class While(Operation):
    """A `lax.while_loop`. After a `vmap` its test gives an array, which may have time on `axis`."""

    test: Program
    body: Program
    test_consts: int
    body_consts: int
    axis: int | None
    name = "while"

    def parts(self) -> Sequence[Operation]:
        return [self.test, self.body]


@dataclasses.dataclass(frozen=True, repr=False)
class Switch(Operation):
    """A `lax.switch`, or with `platforms` a `lax.platform_dependent`."""

    branches: tuple[Program, ...]
    platforms: Any
    name = "cond"

    def parts(self) -> Sequence[Operation]:
        return self.branches


@dataclasses.dataclass(frozen=True, repr=False)
class Derived(Operation):
    """A body with a derivative rule of its own.

    Attributes:
        goes_backwards: the rule gives cotangents, and not tangents.
        eqns: the call in two traces, from which the rule is traced when needed, and `sizes` its frames.
        rules: those that have been traced.
    """

    body: Program
    goes_backwards: bool
    eqns: Sequence[Any] = dataclasses.field(compare=False)
    sizes: Sizes = dataclasses.field(compare=False)
    rules: dict[Any, Any] = dataclasses.field(default_factory=dict, compare=False)
    name = "custom_derivative"

    def parts(self) -> Sequence[Operation]:
        return [self.body]


@dataclasses.dataclass(frozen=True, repr=False)
class Folded(Operation):
    """An operation whose time axis holds `fold` signals end to end, on operands that keep them apart.

    Attributes:
        operands: the shape that it takes each in, with -1 for time, or None for a fixed one.
        results: the type of each result as a signal, or None for one that is dropped.
    """

    inner: Operation
    fold: int
    operands: tuple[tuple[int, ...] | None, ...]
    results: tuple[Any, ...]
    name = "folded"

    def parts(self) -> Sequence[Operation]:
        return [self.inner]


def operation(eqns: Sequence[Any], sizes: Sizes = None) -> Operation:
    """One equation from each trace. Refuses if they differ in more than sizes that keep pace with `sizes`."""
    name, params = eqns[0].primitive.name, eqns[0].params
    each = lambda key: [eqn.params[key] for eqn in eqns]
    if name in CALLS:
        return program(each(CALLS[name]), sizes)
    if name == "scan":
        options = tuple((key, _template(key, each(key), None)) for key in ("length", "reverse", "unroll"))
        return Loop(program(each("jaxpr"), sizes), *scan_counts(eqns[0]), options)
    if name == "while":
        test, body = (program(each(key), sizes) for key in ("cond_jaxpr", "body_jaxpr"))
        axes = time_axes([jaxpr.out_avals[0].shape for jaxpr in each("cond_jaxpr")])
        return While(test, body, params["cond_nconsts"], params["body_nconsts"], next(iter(axes), None))
    if name == "cond":
        return Switch(
            tuple(program(x, sizes) for x in zip(*each("branches"))), params.get("branches_platforms")
        )
    if name in CUSTOM_DERIVATIVES:
        # The longest traces are furthest from any special case of short signals.
        last = len(eqns) - 1
        pair = [next((i for i in reversed(range(last)) if not sizes or sizes[i] != sizes[last]), last), last]
        kept = [eqns[i] for i in pair], sizes and [sizes[i] for i in pair]
        return Derived(program(bodies(eqns), sizes), has_reverse_rule(eqns[0]), *kept)
    return Primitive(eqns[0].primitive, {key: _template(key, each(key), sizes) for key in params})


def bodies(eqns: Sequence[Any]) -> list[Any]:
    """What a call with a derivative of its own computes in each trace. Parts of `jnp` are such calls."""
    jaxprs = list(map(body_of, eqns))
    if "call_jaxpr" not in eqns[0].params and len(set(map(structure, jaxprs))) > 1:
        raise varies("what it does")
    return jaxprs


def program(jaxprs: Sequence[Any], sizes: Sizes) -> Program:
    """A whole body from each trace."""
    first = jaxprs[0]
    if all(jaxpr is first for jaxpr in jaxprs):
        jaxprs, sizes = [first], None
    consts = dict(zip(first.constvars, zip(*(jaxpr.consts for jaxpr in jaxprs))))
    places = {var: i for i, var in enumerate(first.invars)}

    def operand(atoms: Sequence[Any]) -> int | Contents:
        if not isinstance(atoms[0], Literal) and atoms[0] in places:
            return places[atoms[0]]
        values = list(
            map(Contents, map(literal, atoms) if isinstance(atoms[0], Literal) else consts[atoms[0]])
        )
        if values.count(values[0]) < len(values):
            raise varies("a constant")
        return values[0].copied()

    lines = []
    for place in live_equations(first):
        eqns = [jaxpr.eqns[place] for jaxpr in jaxprs]
        lines.append(Line(operation(eqns, sizes), tuple(map(operand, zip(*(eqn.invars for eqn in eqns))))))
        places.update((var, len(places)) for var in eqns[0].outvars)
    return Program(tuple(lines), tuple(map(operand, zip(*(jaxpr.outvars for jaxpr in jaxprs)))))


def _template(key: str, values: Sequence[Any], sizes: Sizes) -> Any:
    first = values[0]
    if all(value is first for value in values):
        return first
    if type(first) in (tuple, list) and all(len(value or ()) == len(first) for value in values):
        return tuple(_template(key, column, sizes) for column in zip(*values))
    if (listed := list(map(_comparable, values))).count(listed[0]) == len(listed):
        return first
    if sizes is not None and isinstance(first, int | np.integer) and sizes[-1] != sizes[0]:
        times = int(values[-1] - first) // (sizes[-1] - sizes[0])
        plus = int(first) - times * sizes[0]
        if all(value == times * frames + plus for value, frames in zip(values, sizes)):
            return Size(times, plus)
    raise varies(f"its parameter `{key}`")


def _resolved(value: Any, frames: int) -> Any:
    if isinstance(value, Size):
        return value.times * frames + value.plus
    return tuple(_resolved(item, frames) for item in value) if type(value) is tuple else value


def _comparable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.inexact | float | complex):
        return Contents(value)
    if type(value) in (tuple, list):
        return tuple(map(_comparable, value))
    return str(value) if isinstance(value, Jaxpr) else value
