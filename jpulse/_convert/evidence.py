"""The traces that a graph is built from, and checks of that graph against traces at other lengths."""

import collections
import math
from collections.abc import Iterable, Sequence

from jpulse._convert.graph.nodes import Graph
from jpulse._convert.passes.measure import measure
from jpulse._convert.passes.merge import confirm, merge
from jpulse._convert.refusal import Refusal, Site, branches
from jpulse._convert.rules.table import lower
from jpulse._convert.rules.values import Family
from jpulse._convert.trace.comparison import check_same_arithmetic
from jpulse._convert.trace.tracer import Trace, Tracer


class Evidence:
    """Rules find the time axes by comparing traces, so each trace is kept with another of its structure.

    Attributes:
        base: the first trace. Lengths that differ from its own by a multiple of `grid` are accepted too.
        long: one that is long enough to show any pattern that rules can recognise.
        traces: all that the graph is built from, by length.
        sampled: the places where contents could not be proved to go on as they were seen.
    """

    def __init__(self, tracer: Tracer, base: Trace, long: Trace, grid: int, spread: int) -> None:
        self.tracer, self.base, self.long, self.grid = tracer, base, long, grid
        self.traces: dict[int, Trace] = {}
        self.sampled: set[Site | None] = set()
        self._spread = min(spread, long.length - base.length)

    def add(self, lengths: Iterable[int]) -> None:
        """Takes in the traces at those of the lengths that the function accepts."""
        self.traces = self._with(lengths)

    def graph(self) -> Graph:
        """One measured graph for all the traces."""
        first, *others = (self._lowered(family, ()) for family in self._families(self.traces))
        for other in others:
            first = merge(first, other)
        if not first.outputs:
            raise Refusal("it returns no array", "return a value for every frame")
        return measure(first, self.tracer.signature)

    def confirm(self, graph: Graph, lengths: Sequence[int]) -> None:
        """Refuses unless the function is this graph at these lengths too. Their traces are not kept."""
        traces = self._with(lengths)
        new = traces.keys() - self.traces.keys()
        for family in self._families(traces):
            if known := [trace for trace in family if trace.length not in new]:
                # The first and the last are enough to hold the others against.
                family = [trace for trace in family if trace.length in new or trace in (known[0], known[-1])]
            if any(trace.length in new for trace in family):
                rungs = (
                    [x.length for x in family if x.length > self.base.length and x.length in new]
                    if known
                    else ()
                )
                confirm(graph, self._lowered(family, rungs))

    def has_structure_of(self, trace: Trace) -> bool:
        return any(other.structure == trace.structure for other in self.traces.values())

    def _with(self, lengths: Iterable[int]) -> dict[int, Trace]:
        traces = {trace.length: trace for trace in filter(None, map(self.tracer, lengths))} | self.traces
        for family in self._families(traces):
            if family[-1].length - family[0].length < self._spread:
                partner = self._partner(family[0])
                traces[partner.length] = partner
        return traces

    def _partner(self, trace: Trace) -> Trace:
        reach, round_step = self.long.length - self.base.length, math.lcm(self.grid, 2**6)
        nearby = (reach + n * self.grid for n in range(8))
        for distance in (*nearby, -(-reach // round_step) * round_step, self.base.length, self.grid):
            other = self.tracer(trace.length + distance // self.grid * self.grid)
            if other and other.structure == trace.structure:
                return other
        check_same_arithmetic(trace, self.long)
        raise branches(provisional=True)

    def _families(self, traces: dict[int, Trace]) -> list[list[Trace]]:
        families = collections.defaultdict(list)
        for length in sorted(traces):
            families[traces[length].structure].append(traces[length])
        return sorted(families.values(), key=lambda family: family[0].structure != self.long.structure)

    def _lowered(self, traces: Sequence[Trace], rungs: Iterable[int]) -> Graph:
        if traces[0].out_tree != self.base.out_tree:
            raise branches()
        signature = self.tracer.signature
        family = Family([trace.length for trace in traces], signature.frames, frozenset(rungs), self.sampled)
        return lower(traces, family, signature)
