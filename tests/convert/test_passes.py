"""Each pass by itself: what it does to a small graph, and that it leaves the graph it was given alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert.streams import conv, pad, weights

import jpulse
from jpulse._convert.domain import Domain
from jpulse._convert.graph import ops, printing, windows
from jpulse._convert.passes.barriers import place_barriers
from jpulse._convert.passes.copying import copy_constants
from jpulse._convert.passes.fuse import fuse
from jpulse._convert.passes.hoist import hoist
from jpulse._convert.passes.layout import turn_time_first
from jpulse._convert.passes.measure import measure
from jpulse._convert.passes.merge import merge
from jpulse._convert.passes.schedule import schedule
from jpulse._convert.refusal import Refusal
from jpulse._convert.rules.table import lower
from jpulse._convert.rules.values import Family
from jpulse._convert.trace.tracer import Tracer
from jpulse._stream.arguments import Signature

PULSE = jpulse.Pulse((4, 3))


def lowered(fn, *args, lengths=(64, 65, 66, 67, 256)):
    signature = Signature(args)
    traces = list(map(Tracer(fn, signature, None), lengths))
    return lower(traces, Family(lengths, signature.frames, frozenset(), set()), signature)


def applied(rewrite, graph, *args, **options):
    before = printing.text(graph)
    result = rewrite(graph, *args, **options)
    assert printing.text(graph) == before
    return result


def scheduled(fn, *args):
    graph = applied(measure, lowered(fn, *args), Signature(args))
    return applied(schedule, graph, 4, Domain(graph, 64, 1).padded, 1, None)


def only(graph, kind):
    (node,) = (node for node in graph.nodes if isinstance(node.op, kind))
    return node


def test_products_and_convolutions_are_nodes_that_cannot_change():
    graph = lowered(lambda x: conv(x @ weights(3, 3), 5, (4, 0), dilation=2), PULSE)
    assert only(graph, ops.Product).op.operation.name == "dot_general"
    assert "Convolution1D(size=5, dilation=2, before=4)" in printing.text(graph)
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.nodes[0].pulse = 1


def test_merge_puts_back_a_pad_that_some_lengths_leave_out():
    evened = lambda x: jnp.sin(pad(x, 0, 1) if len(x) % 2 else x)
    even, odd = (lowered(evened, PULSE, lengths=lengths) for lengths in ((64, 256), (65, 257)))
    assert only(applied(merge, even, odd), ops.Resize).sizes == {64: 64, 65: 66, 256: 256, 257: 258}
    with pytest.raises(Refusal, match="different things"):
        merge(even, lowered(jnp.cos, PULSE, lengths=(65, 257)))


def test_measure_finds_pulses_and_lengths():
    graph = applied(measure, lowered(lambda x: conv(x, 5, "VALID", 2), PULSE), Signature([PULSE]))
    node = graph.outputs[0].node
    assert (node.pulse, graph.fit.period) == (2, 2)
    assert [node.length(n) for n in (5, 6, 7, 10**9)] == [1, 1, 2, (10**9 - 3) // 2]


def test_schedule_gives_least_delays_and_one_history_for_a_signal():
    graph = scheduled(lambda x: x[3:] * x[:-3] * x[1:-2], PULSE)
    assert graph.outputs[0].node.timing.delay == 3
    assert [max(x.windows)[0] for node in graph.nodes for x in node.histories.values()] == [3]


def test_copying_leaves_no_array_of_the_users():
    table = weights(3, 3)
    graph = applied(copy_constants, lowered(lambda x: x @ table, PULSE))
    assert not np.shares_memory(only(graph, ops.Constant).op.contents.array, table)


def test_hoist_moves_work_on_weights_out_but_leaves_broadcasts():
    graph = applied(
        hoist, scheduled(lambda w, x: x * jnp.broadcast_to(jnp.exp(w), (1, 3)), np.float32(1), PULSE)
    )
    work = lambda graph: [node.op.operation.name for node in graph.nodes if isinstance(node.op, ops.Apply)]
    assert "exp" in work(graph.weights) and work(graph) == ["broadcast_in_dim"]


def test_layout_turns_the_work_between_convolutions_only_if_time_is_last():
    layer = lambda x: jnp.tanh(jax.lax.conv(x, weights(3, 3, 2), (1,), "SAME"))
    turned = lambda graph: [x.op.operation.name for x in graph.nodes if getattr(x.op, "turned", False)]
    last = scheduled(lambda x: layer(layer(x)), jpulse.Pulse((1, 3, 4), axis=2))
    assert turned(applied(turn_time_first, last)) == ["tanh", "tanh"]
    assert turned(turn_time_first(scheduled(lambda x: jnp.tanh(conv(x, 2, "SAME")), PULSE))) == []


def test_barriers_cut_a_chain_of_shifts_unless_products_do():
    def chain(mix, x):
        for _ in range(17):
            x = mix(x + pad(x, 1, 0)[:-1])
        return x

    for mix, count in ((jnp.sin, 2), (lambda x: x @ weights(3, 3), 0)):
        graph = applied(place_barriers, scheduled(functools.partial(chain, mix), PULSE))
        assert sum(node.timing.is_barrier for node in graph.nodes) == count


def test_fuse_makes_a_jaxpr_of_the_work_between_products():
    fn = lambda x: jax.nn.standardize(conv(x, 3, (2, 0), groups=128) + x) @ weights(128, 128)
    graph = hoist(scheduled(fn, jpulse.Pulse((4, 128))))
    single, wide = (applied(fuse, graph, filters=filters) for filters in (True, False))
    assert only(single, ops.Fused).op.region.has_history and only(single, ops.Product)
    assert only(wide, windows.Convolution1D)
    rows = [np.ones(aval.shape, aval.dtype) for aval in only(wide, ops.Fused).op.region.jaxpr.in_avals]
    assert jax.extend.core.jaxpr_as_fun(only(wide, ops.Fused).op.region.jaxpr)(*rows)[0].shape == (1, 128)


def test_a_stream_shows_its_graph_after_each_stage():
    stream = jpulse.pulsify(lambda x: x[1:] - x[:-1], jpulse.Pulse(2))
    assert "delay" not in stream.graph("measure") and "history/0 of 1" in stream.graph("schedule")
    with pytest.raises(ValueError, match="stage must be one of"):
        stream.graph("emit")
