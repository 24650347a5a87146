"""Which rule each primitive gets, and which of its parameters that rule accounts for."""

from collections.abc import Sequence

from jpulse._convert.graph.nodes import Graph
from jpulse._convert.graph.operations import CUSTOM_DERIVATIVES
from jpulse._convert.graph.ops import CUMULATIVE
from jpulse._convert.graph.primitives import POOLS, SCATTERS
from jpulse._convert.refusal import no_rule
from jpulse._convert.rules import bands, control, edges, gather, marks, positions, reshape, scatter, windows
from jpulse._convert.rules.framewise import empty, framewise, select
from jpulse._convert.rules.lowering import Lowering, Rule
from jpulse._convert.rules.values import Equation, Family
from jpulse._convert.trace.tracer import Trace
from jpulse._stream.arguments import Signature

_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_INDEXING = "dimension_numbers indices_are_sorted unique_indices mode"

# A rule that takes an equation apart names the parameters that it knows. None passes them all on.
_RULES: dict[str, tuple[Rule, str | None]] = {
    "slice": (edges.static_slice, "start_indices limit_indices strides"),
    "dynamic_slice": (edges.dynamic_slice, "slice_sizes"),
    "split": (edges.split, "sizes axis"),
    "pad": (edges.pad, "padding_config"),
    "concatenate": (edges.concatenate, "dimension"),
    "reshape": (reshape.reshape, "new_sizes dimensions"),
    "conv_general_dilated": (
        windows.convolution,
        """
        window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count
        batch_group_count precision preferred_element_type
        """,
    ),
    **dict.fromkeys(POOLS, (windows.pool, f"{_WINDOW} jaxpr consts")),
    "gather": (gather.gather, f"{_INDEXING} slice_sizes fill_value"),
    "dynamic_update_slice": (scatter.dynamic_update_slice, ""),
    **dict.fromkeys(SCATTERS, (scatter.scatter, f"{_INDEXING} update_jaxpr update_consts")),
    **dict.fromkeys(CUMULATIVE, (control.cumulative, "axis reverse")),
    "scan": (control.scan, "jaxpr length reverse unroll ft_in ft_out"),
    "while": (control.while_loop, "cond_jaxpr body_jaxpr cond_nconsts body_nconsts"),
    "cond": (control.cond, "branches branches_platforms"),
    **dict.fromkeys(CUSTOM_DERIVATIVES, (control.custom_derivative, None)),
    "jpulse_marked": (marks.marked, "function"),
    "select_n": (select, None),
    "iota": (positions.iota, "dtype shape dimension"),
    "dot_general": (framewise, "dimension_numbers precision preferred_element_type"),
}
_PLACEMENT = ("sharding", "out_sharding")  # They say where a result lies, and change no value.


def lower(traces: Sequence[Trace], family: Family, signature: Signature) -> Graph:
    """The graph of traces that have one structure. Raises a `Refusal` if an output cannot stream."""
    return Lowering(traces, family, signature, _rule_for).graph()


def _rule_for(equation: Equation) -> Rule:
    """Values with two time axes, such as attention scores, have rules of their own."""
    rule, known = _RULES.get(equation.name, (framewise, None))
    for key, value in equation.params.items() if known is not None else ():
        is_set = value is not None and value is not False and value != ()
        if key not in _PLACEMENT and key not in (known or "").split() and is_set:
            raise no_rule(f"with its parameter `{key}` set, it")
    outputs = equation.outputs
    if len(outputs) == 1 and len(outputs[0].axes) == 1 and 0 in outputs[0].type().shape:
        return empty
    is_square = lambda values: any(len(x.axes) > 1 for x in values)
    if equation.name not in (*CUSTOM_DERIVATIVES, "scan", "jpulse_marked"):
        if is_square(outputs):
            return bands.postpone
        if is_square(equation.inputs):
            return bands.eliminate
    return positions.arithmetic(rule) if positions.applies(equation) else rule
