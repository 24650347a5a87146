"""Decides whether a body treats each frame by itself, so that it may run on a chunk as it stands.

It looks at the equations alone, whatever values flow through them: those are what a step would run.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from jpulse import _marks
from jpulse._convert.graph.operations import CUSTOM_DERIVATIVES, bodies
from jpulse._convert.graph.ops import CUMULATIVE
from jpulse._convert.graph.primitives import IMPURE, MIXED_AXES, POOLS, SCATTERS
from jpulse._convert.jaxprs import live_equations, time_axes
from jpulse._jax_internals import CALLS, scan_counts


class Mixes(Exception):
    """A result depends on other frames than its own, or on where its frame lies."""


class Kind(NamedTuple):
    """What a variable is.

    Attributes:
        fold: how many signals lie end to end on its time axis. 0 if all its frames are alike, or it has none.
        is_sum: it has no time axis, and is a sum of one term for each frame, as a weight's gradient is.
    """

    fold: int = 0
    is_sum: bool = False


_SUMS = ("reduce_sum", "dot_general", "scatter-add", "conv_general_dilated")
# Linear in all their operands together, and in each by itself.
_ADDITIVE = frozenset(
    """
    add add_any broadcast_in_dim concatenate conj convert_element_type copy imag neg real reduce_sum reshape
    rev slice split squeeze stack sub transpose
    """.split()
)
_MULTIPLICATIVE = ("mul", "dot_general", "div")


def of_equation(eqns: Sequence[Any], operands: Sequence[Kind]) -> list[Kind]:
    """The kinds of an equation's results. Raises `Mixes`."""
    name, params = eqns[0].primitive.name, eqns[0].params
    each = lambda key: [eqn.params[key] for eqn in eqns]
    if name in CALLS or name in CUSTOM_DERIVATIVES:
        return of_body(each(CALLS[name]) if name in CALLS else bodies(eqns), operands)
    ins, outs = (
        [_Variable([x.aval.shape for x in atoms]) for atoms in zip(*(getattr(eqn, side) for eqn in eqns))]
        for side in ("invars", "outvars")
    )
    if name in IMPURE or any(len(x.axes) > 1 for x in (*ins, *outs)):
        raise Mixes
    if any(x.is_sum for x in operands):
        return _of_sums(eqns[0], operands, outs)
    if not any(x.axes for x in (*ins, *outs)):
        return [Kind()] * len(outs)
    if name == "cond":
        branches = [of_body(jaxprs, operands[1:]) for jaxprs in zip(*each("branches"))]
        return [_joined(kinds) for kinds in zip(*branches)]
    if name == "while":
        tested, first = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = _looped(each("body_jaxpr"), operands[tested:first], operands[first:], ())
        going = _joined(of_body(each("cond_jaxpr"), [*operands[:tested], *carry]))
        return [_joined([x, going]) if out.axes else x for x, out in zip(carry, outs)]
    if name == "scan":
        consts, carries = scan_counts(eqns[0])
        if len(set(each("length"))) > 1:
            raise Mixes
        return _looped(
            each("jaxpr"), operands[:consts], operands[consts:][:carries], operands[consts + carries :]
        )
    kind = _joined(operands)
    if outs and not any(x.axes for x in outs):
        _require(name in _SUMS)
        if name == "conv_general_dilated":
            _require([x.axes for x in ins] == [(spec[1],) for spec in params["dimension_numbers"][:2]])
        return [Kind(is_sum=True)]
    if name == "reshape":
        return [_reshaped(params, ins[0], outs[0], kind)]
    signals = [x for x in (*ins, *outs) if x.axes]
    _require(all(x.sizes == signals[0].sizes for x in signals))
    _require(not outs or all(_keeps_frames(eqn, ins, outs[0]) for eqn in eqns))
    return [kind if x.axes else Kind() for x in outs]


def of_body(jaxprs: Sequence[Any], arguments: Sequence[Kind]) -> list[Kind]:
    """The same for a whole body."""
    first = jaxprs[0]
    kinds = dict(zip(first.invars, arguments))
    varying = {xs[0] for xs in zip(*(x.constvars for x in jaxprs)) if time_axes([x.aval.shape for x in xs])}

    def read(atom: Any) -> Kind:
        _require(isinstance(atom, Literal) or atom not in varying)
        return Kind() if isinstance(atom, Literal) else kinds.get(atom, Kind())

    for place in live_equations(first):
        eqns = [jaxpr.eqns[place] for jaxpr in jaxprs]
        kinds.update(zip(eqns[0].outvars, of_equation(eqns, list(map(read, eqns[0].invars)))))
    return list(map(read, first.outvars))


class _Variable:
    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self.shape, self.axes = shapes[-1], time_axes(shapes)
        self.sizes = [shape[axis] for axis in self.axes for shape in shapes]


def _require(condition: Any) -> None:
    if not condition:
        raise Mixes


def _joined(kinds: Sequence[Kind]) -> Kind:
    folds = {kind.fold for kind in kinds} - {0}
    _require(len(folds) <= 1 and not any(kind.is_sum for kind in kinds))
    return Kind(max(folds, default=0))


def _looped(
    jaxprs: Sequence[Any], consts: Sequence[Kind], carry: Sequence[Kind], xs: Sequence[Kind]
) -> list[Kind]:
    """The kinds of a loop's results, over all its rounds."""
    while True:
        results = [_joined([kind]) for kind in of_body(jaxprs, [*consts, *carry, *xs])]
        carry, before = [_joined(pair) for pair in zip(carry, results)], list(carry)
        if carry == before:
            return [*carry, *results[len(carry) :]]


def _of_sums(eqn: Any, operands: Sequence[Kind], outs: Sequence[_Variable]) -> list[Kind]:
    name, sums = eqn.primitive.name, [x.is_sum for x in operands]
    _require(not any(x.axes for x in outs))
    if name in _MULTIPLICATIVE:
        _require(sums == [True, False] or (sums == [False, True] and name != "div"))
    elif name in ("pad", "select_n"):
        _require(sums[0] == (name == "pad"))
    else:
        _require(name in _ADDITIVE)
    return [Kind(is_sum=True)] * len(outs)


def _reshaped(params: dict[str, Any], x: _Variable, out: _Variable, kind: Kind) -> Kind:
    """Axes in front of time may join it or leave it, and what lies behind it must stay there."""
    _require(x.axes and params["dimensions"] is None)
    (outer, inner), (outer_after, inner_after) = (
        (math.prod(y.shape[: y.axes[0]]), math.prod(y.shape[y.axes[0] + 1 :])) for y in (x, out)
    )
    _require(inner == inner_after and outer_after and (kind.fold * outer) % outer_after == 0)
    return Kind(kind.fold * outer // outer_after)


def _keeps_frames(eqn: Any, ins: Sequence[_Variable], out: _Variable) -> bool:
    """Whether a primitive whose signals all have one length leaves each frame to itself."""
    name, params = eqn.primitive.name, eqn.params
    axis = next(iter(ins[0].axes), None) if ins else None
    if name == "iota":
        return params["dimension"] not in out.axes
    if name in MIXED_AXES:
        return not any(set(x.axes) & set(MIXED_AXES[name](params, len(x.shape))) for x in ins if x.axes)
    if name in ("slice", "dynamic_slice", "split", "concatenate", "dynamic_update_slice"):
        return all(x.axes == out.axes for x in ins if x.shape)
    if name in CUMULATIVE:
        return params["axis"] != axis
    if name == "pad":
        return axis is not None and not any(params["padding_config"][axis])
    if name == "conv_general_dilated":
        return (
            not ins[1].axes
            and axis == params["dimension_numbers"].lhs_spec[0]
            and params["batch_group_count"] == 1
        )
    if name in POOLS:
        keys = ("window_dimensions", "window_strides", "base_dilation")
        return (
            axis is not None
            and {params[key][axis] for key in keys} == {1}
            and not any(params["padding"][axis])
        )
    if name == "gather":
        numbers = params["dimension_numbers"]
        is_whole = axis not in numbers.start_index_map and axis not in numbers.collapsed_slice_dims
        return axis is None or axis in numbers.operand_batching_dims or is_whole
    if name in SCATTERS:
        numbers = params["dimension_numbers"]
        is_whole = axis not in (*numbers.scatter_dims_to_operand_dims, *numbers.inserted_window_dims)
        return axis in numbers.operand_batching_dims or (is_whole and bool(ins[2].axes) and not ins[1].axes)
    if name == _marks.marked_p.name:
        return params["function"].leaves_alone([x.axes for x in ins], out.axes[0], len(out.shape))
    return False
