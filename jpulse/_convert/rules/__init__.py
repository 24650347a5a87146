"""One rule for each primitive that meets a time axis. A rule builds the wires of an equation's results."""

from jpulse._convert.lowering import Rule
from jpulse._convert.nodes.recurrences import CUMULATIVE
from jpulse._convert.operations import CUSTOM_DERIVATIVES
from jpulse._convert.rules import bands, control, edges, gather, marks, positions, reshape, scatter, windows
from jpulse._convert.rules.framewise import empty, framewise, select
from jpulse._convert.values import Equation

_RULES: dict[str, Rule] = {
    "slice": edges.static_slice,
    "dynamic_slice": edges.dynamic_slice,
    "split": edges.split,
    "pad": edges.pad,
    "concatenate": edges.concatenate,
    "reshape": reshape.reshape,
    "conv_general_dilated": windows.convolution,
    **dict.fromkeys(
        ("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"), windows.pool
    ),
    "gather": gather.gather,
    "dynamic_update_slice": scatter.dynamic_update_slice,
    **dict.fromkeys(scatter.COMBINERS, scatter.scatter),
    **dict.fromkeys(CUMULATIVE, control.cumulative),
    "scan": control.scan,
    "while": control.while_loop,
    "cond": control.cond,
    **dict.fromkeys(CUSTOM_DERIVATIVES, control.custom_derivative),
    "jpulse_marked": marks.marked,
    "select_n": select,
    "iota": positions.iota,
}


def rule_for(equation: Equation) -> Rule:
    """Values with two time axes, such as attention scores, have rules of their own."""
    if (
        len(equation.outputs) == 1
        and len(equation.outputs[0].axes) == 1
        and 0 in equation.outputs[0].type().shape
    ):
        return empty
    is_square = lambda values: any(len(x.axes) > 1 for x in values)
    if equation.name not in (*CUSTOM_DERIVATIVES, "scan", "jpulse_marked"):
        if is_square(equation.outputs):
            return bands.postpone
        if is_square(equation.inputs):
            return bands.eliminate
    if positions.applies(equation):
        return positions.arithmetic(_RULES.get(equation.name, framewise))
    return _RULES.get(equation.name, framewise)
