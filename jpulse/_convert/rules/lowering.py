"""Walks a family of traces in step, and builds the streaming graph of what they compute."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jpulse._convert.graph.nodes import Graph, Node, Source, Type, Wire, upstream
from jpulse._convert.graph.operations import operation
from jpulse._convert.graph.ops import Apply, Argument, Constant, Input
from jpulse._convert.graph.primitives import IMPURE
from jpulse._convert.jaxprs import Contents
from jpulse._convert.refusal import Refusal, Site, needs_whole_signal, no_rule, varies
from jpulse._convert.rules import patterns, sampling
from jpulse._convert.rules.builder import Builder, from_the_end
from jpulse._convert.rules.memo import memoized
from jpulse._convert.rules.values import Equation, Family, Value
from jpulse._convert.trace.tracer import Trace
from jpulse._jax_internals import CALLS, literal
from jpulse._stream.arguments import Signature
from jpulse._types import SHARED

Rule = Callable[["Lowering", Equation], Sequence[Wire | Value | Refusal]]


class Lowering(Builder):
    """Lowers a family of traces.

    A value that cannot stream is given the refusal as its form, which counts only if an output needs it.
    Known values are lowered only when a wire is asked of them, since most are indices and masks.

    Attributes:
        checks: for some nodes, the assumptions about data under which they are right.
    """

    def __init__(
        self,
        traces: Sequence[Trace],
        family: Family,
        signature: Signature,
        rule_for: Callable[[Equation], Rule],
    ) -> None:
        super().__init__(family.lengths)
        self._traces, self.family, self._signature, self._rule_for = traces, family, signature, rule_for
        self.checks: dict[Node, list[Wire]] = {}
        self._constants: dict[Any, list[Value]] = {}
        self._known: dict[Any, list[Equation]] = {}

    def graph(self) -> Graph:
        """What the function's results need."""
        jaxprs = [trace.jaxpr for trace in self._traces]
        arguments = []
        for position, (slot, *variables) in enumerate(
            zip(self._signature.slots, *(j.invars for j in jaxprs))
        ):
            value = Value([var.aval.shape for var in variables], slot.type.dtype)
            if slot.pulse:
                value.form = self.signal(Input(position), [], value.type(), value.sizes(slot.pulse.axis))
            else:
                source = Source.WEIGHTS if slot.role == SHARED else Source.LANE
                value.form = self.fixed(Argument(position, source), [], value.type())
            arguments.append(value)
        outputs = tuple(self._output(value) for value in self.call(jaxprs, arguments, None))
        checks = (
            [check for node in upstream(outputs) for check in self.checks.get(node, ())]
            if self.checks
            else []
        )
        return Graph(outputs, tuple(dict.fromkeys(checks)))

    def _output(self, value: Value) -> Wire:
        self.site = value.equation.site if value.equation else None
        try:
            wire = self.wire(value)
            if self.wrapped.get(wire.node):
                raise from_the_end()
            if not value.axes:
                raise Refusal(
                    f"an output of shape {value.shape} has no time axis",
                    "return a value for every frame",
                    provisional=wire.node.source >= Source.FIRST_FRAMES or not value.known,
                )
        except Refusal as refusal:
            raise refusal.at(self.site) from None
        return self.stream(wire)

    def call(self, jaxprs: Sequence[Any], arguments: Sequence[Value], caller: Site | None) -> list[Value]:
        """The results of a body, given from each trace."""
        first, outer = jaxprs[0], self.site
        values = dict(zip(first.invars, arguments))
        values.update(zip(first.constvars, map(self.constant_value, zip(*(j.consts for j in jaxprs)))))

        def read(atoms: Sequence[Any]) -> Value:
            if isinstance(atoms[0], Literal):
                return self.constant_value([literal(atom) for atom in atoms])
            return values[atoms[0]]

        for eqns in zip(*(jaxpr.eqns for jaxpr in jaxprs)):
            site = Site(eqns[0].primitive.name, eqns[0].source_info.traceback, caller, first)
            inputs = [read(atoms) for atoms in zip(*(eqn.invars for eqn in eqns))]
            if site.name in CALLS:
                results = self.call([eqn.params[CALLS[site.name]] for eqn in eqns], inputs, site)
            else:
                results = self._equation(Equation(eqns, inputs, site))
            values.update(zip(eqns[0].outvars, results))
        self.site = outer
        return [read(atoms) for atoms in zip(*(jaxpr.outvars for jaxpr in jaxprs))]

    def constant_value(self, arrays: Sequence[Any]) -> Value:
        """A constant. Equal ones share a value, so that a mask in every layer is recognised once."""
        shapes, dtype = tuple(np.shape(array) for array in arrays), arrays[0].dtype
        known = not isinstance(arrays[0], jax.core.Tracer) and isinstance(dtype, np.dtype)
        new = lambda: Value(shapes, dtype, known=known, family=self.family, arrays=arrays)
        if not known or (shapes[0] and len(set(shapes)) == 1):
            return new()
        key = (shapes, dtype, *(() if shapes[0] else (np.asarray(array).tobytes() for array in arrays)))
        for other in self._constants.setdefault(key, []):
            if not shapes[0] or all(Contents(a) == Contents(b) for a, b in zip(arrays, other.arrays or ())):
                return other
        self._constants[key].append(new())
        return self._constants[key][-1]

    def _equation(self, equation: Equation) -> list[Value]:
        eqns = equation.eqns
        if not all(type(x.aval) is jax.core.ShapedArray for x in (*eqns[0].invars, *eqns[0].outvars)):
            raise no_rule("a mutable array").at(equation.site)
        if not eqns[0].outvars:
            return []
        avals = [[var.aval for var in variables] for variables in zip(*(eqn.outvars for eqn in eqns))]
        known = all(x.known for x in equation.inputs) and all(isinstance(a[0].dtype, np.dtype) for a in avals)
        known = known and equation.name not in _UNKNOWABLE
        alike = self._known.setdefault((equation.name, *equation.inputs), []) if known else []
        for other in alike:
            if all(map(other.has_params_of, eqns, range(len(eqns)))):
                return other.outputs
        equation.outputs = [
            Value(
                [x.shape for x in aval],
                aval[0].dtype,
                known=known,
                family=self.family,
                equation=equation,
                output=output,
            )
            for output, aval in enumerate(avals)
        ]
        if known:
            alike.append(equation)
        else:
            self._lower(equation)
        return equation.outputs

    def _lower(self, equation: Equation) -> None:
        outer, self.site = self.site, equation.site
        results: Sequence[Wire | Value | Refusal]
        try:
            timeless = not any(x.axes for x in (*equation.inputs, *equation.outputs))
            results = self.apply(equation) if timeless else self._rule_for(equation)(self, equation)
        except Refusal as refusal:
            results = [refusal] * len(equation.outputs)
        finally:
            self.site = outer
        for output, (value, result) in enumerate(zip(equation.outputs, results)):
            if not isinstance(result, Value):
                value.form = result.at(equation.site) if isinstance(result, Refusal) else result
            elif value.known:
                value.form, value.fold = self.attempt(result), result.fold
            else:
                # What a body returns stands in for its call, so that rules can see what made it.
                equation.outputs[output] = result

    def attempt(self, value: Value) -> Wire | Refusal:
        """Its wire, folded or not, or why it has none."""
        try:
            return self.wire(value, folded=True)
        except Refusal as refusal:
            return refusal

    def fold_of(self, value: Value) -> int:
        """Its `fold`, which a known value gets only once it is lowered."""
        self.wire(value, folded=True)
        return value.fold

    def apply(self, equation: Equation) -> list[Wire]:
        """The rule for an equation in which nothing has a time axis."""
        inputs, types = tuple(map(self.wire, equation.inputs)), tuple(x.type() for x in equation.outputs)
        applied = operation(equation.eqns)
        if any(name in IMPURE for name in applied.primitives()):
            raise Refusal(
                "it may give another result each time that it runs", "pass its result as an argument"
            )
        return Node(Apply(applied), inputs, types, None, self.site).wires

    def wire(self, value: Value, *, folded: bool = False) -> Wire:
        """The wire that carries `value`. Raises the refusal if there is none."""
        if not isinstance(value.form, Wire) and (value.known or value.arrays):
            memoized(value.facts, "lowered", lambda: self._lower_known(value))
        if isinstance(value.form, Refusal):
            raise value.form.with_traceback(None)
        if value.fold > 1 and not folded:
            raise Refusal(
                "a batch axis has been merged with time", "reshape them apart before working along time"
            )
        assert value.form is not None
        return value.form

    def _lower_known(self, value: Value) -> None:
        """As it is written if that streams, and else from its contents."""
        if value.form is None and value.equation is not None:
            self._lower(value.equation)
        if not isinstance(value.form, Wire):
            try:
                value.form = self._by_contents(value)
            except Refusal as refusal:
                value.form = value.form or refusal

    def _by_contents(self, value: Value) -> Wire:
        if len(value.axes) > 1:
            raise needs_whole_signal("it uses a constant with two time axes", "keep to a band of it")
        if value.axes:
            return patterns.signal(self, value)
        arrays = value.arrays or [array for _, array in sampling.samples(value)]
        is_checked = value.known and not value.varies
        if not is_checked and any(Contents(array) != Contents(arrays[0]) for array in arrays[1:]):
            raise varies("a constant")
        return self.fixed(Constant(Contents(arrays[0])), [], Type(value.shape, value.dtype))

    def value(self, wire: Wire, like: Value | None = None) -> Value:
        """A value for a wire that a rule has built. It may stand `like` another, which may be folded."""
        if like is not None:
            value = Value(like.shapes, like.dtype, form=wire)
            value.fold = like.fold
            return value
        sizes = self.sizes(wire) if wire.node.is_signal else [0] * len(self.lengths)
        return Value([wire.type.of(frames).shape for frames in sizes], wire.type.dtype, form=wire)


# Their bodies may close over traced values, or their results are not a function of their operands.
_UNKNOWABLE = frozenset(
    "axis_index cond jpulse_marked platform_index pure_callback scan while".split()
) | set(IMPURE)
