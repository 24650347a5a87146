"""Adds nodes to a graph: the small pieces that rules put together."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._convert.graph.nodes import Node, Op, Source, Type, Wire
from jpulse._convert.graph.ops import Apply, Constant, First, Framewise, Gate, Last, Prefix, Resize, Shift
from jpulse._convert.graph.pieces import TIME, traced
from jpulse._convert.jaxprs import Contents
from jpulse._convert.refusal import Refusal, Site, needs_whole_signal, varies


class Builder:
    """Makes nodes at `site`. Lists of sizes have an entry for each of `lengths`.

    Attributes:
        wrapped: how many of a node's first frames come from the signal's end, as after `jnp.roll`.
            They must be dropped or overwritten before anything looks at them.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = lengths
        self.site: Site | None = None
        self.wrapped: dict[Node, int] = {}

    def sizes(self, wire: Wire) -> list[int]:
        """A signal's frames in each trace."""
        return list((wire.node.sizes or {}).values())

    def signals(
        self, op: Op, inputs: Sequence[Wire], types: Sequence[Type], sizes: Sequence[int]
    ) -> list[Wire]:
        """The results of a new node, all signals."""
        hidden = max((self.wrapped.get(wire.node, 0) for wire in inputs), default=0) if self.wrapped else 0
        repeats_them = isinstance(op, Resize) and op.repeats
        if hidden and (repeats_them or not isinstance(op, Framewise | Gate | Shift | Resize | Prefix)):
            raise from_the_end()
        if not isinstance(op, Resize) and any(_is_ending(wire) for wire in inputs):
            raise from_the_end()
        node = Node(op, tuple(inputs), tuple(types), dict(zip(self.lengths, map(int, sizes))), self.site)
        moved = op.frames if isinstance(op, Prefix) else -op.frames if isinstance(op, Shift) else 0
        if hidden:
            self.wrapped[node] = max(0, hidden + moved)
        return node.wires

    def signal(self, op: Op, inputs: Sequence[Wire], type: Type, sizes: Sequence[int]) -> Wire:
        """The one result of a new node, a signal."""
        return self.signals(op, inputs, [type], sizes)[0]

    def fixed(self, op: Op, inputs: Sequence[Wire], type: Type) -> Wire:
        """The one result of a new node, a fixed value."""
        if any(self.wrapped.get(wire.node) for wire in inputs):
            raise from_the_end()
        return Wire(Node(op, tuple(inputs), (type,), None, self.site))

    def constant(self, array: np.ndarray) -> Wire:
        return self.fixed(Constant(Contents(array)), [], Type(array.shape, array.dtype))

    def stream(self, wire: Wire) -> Wire:
        """Gives a generated signal, which has no end of its own, the length that it has in the traces."""
        return self.signal(Resize(), [wire], wire.type, self.sizes(wire)) if wire.node.generated else wire

    def each_frame(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Wire],
        shape: Sequence[int],
        *static: Any,
        dtype: Any = None,
        sizes: Sequence[int] | None = None,
    ) -> Wire:
        """`function(*arrays, shape, *static)`, traced. It must treat each frame by itself.

        The result has `shape`, with `TIME` in it if it is a signal.
        """
        shape = tuple(map(int, shape))
        operation = traced(function, tuple(x.type for x in inputs), shape, static, jax.config.jax_enable_x64)
        dtype = inputs[0].type.dtype if dtype is None else dtype
        if TIME not in shape:
            return self.fixed(Apply(operation), inputs, Type(shape, dtype))
        sizes = sizes or self.sizes(next(wire for wire in inputs if wire.node.is_signal))
        return self.signal(
            Framewise(operation), inputs, Type(tuple(map(abs, shape)), dtype, shape.index(TIME)), sizes
        )

    def reshape(self, wire: Wire, shape: Sequence[int]) -> Wire:
        return wire if tuple(shape) == shape_of(wire) else self.each_frame(_reshaped, [wire], shape)

    def broadcast(self, wire: Wire, shape: Sequence[int], sizes: Sequence[int] | None = None) -> Wire:
        if tuple(shape) == shape_of(wire):
            return wire
        return self.each_frame(jnp.broadcast_to, [wire], shape, sizes=sizes)

    def transpose(self, wire: Wire, order: Sequence[int]) -> Wire:
        if list(order) == sorted(order):
            return wire
        return self.each_frame(_transposed, [wire], [shape_of(wire)[axis] for axis in order], tuple(order))

    def cast(self, wire: Wire, dtype: Any) -> Wire:
        if wire.type.dtype == dtype:
            return wire
        return self.each_frame(_cast, [wire], shape_of(wire), dtype, dtype=dtype)

    def grouped(self, wire: Wire, *groups: Sequence[int]) -> Wire:
        """Puts time first, then merges each group of axes into one."""
        shape = wire.type.shape
        ordered = self.transpose(wire, [wire.axis, *(axis for group in groups for axis in group)])
        return self.reshape(
            ordered, [TIME, *(np.prod([shape[axis] for axis in group], dtype=int) for group in groups)]
        )

    def take(self, wire: Wire, axis: int, picks: Sequence[int]) -> Wire:
        """Some entries along an axis that is not time."""
        shape = replaced(shape_of(wire), axis, len(picks))
        return self.each_frame(_taken, [wire], shape, axis, tuple(map(int, picks)))

    def first(self, wire: Wire, frames: int) -> Wire:
        """The first frames of a signal, as a fixed value."""
        return self.fixed(
            First(frames), [self.stream(wire)], Type(wire.type.of(frames).shape, wire.type.dtype)
        )

    def last(self, wire: Wire, frames: int) -> Wire:
        """The last frames of a signal, as a fixed value."""
        return self.fixed(
            Last(frames), [self.stream(wire)], Type(wire.type.of(frames).shape, wire.type.dtype)
        )

    def cut(self, wire: Wire, starts: Sequence[int], limits: Sequence[int]) -> Wire:
        """Frames `start:limit`: a signal, or a fixed value if there are always as many."""
        counts = [limit - start for start, limit in zip(starts, limits)]
        from_end = [size - start for size, start in zip(self.sizes(wire), starts)]
        if len(set(counts)) == 1 and counts[0] == 0:
            return self.constant(np.zeros(wire.type.of(0).shape, wire.type.dtype))
        if len(set(counts)) == len(set(starts)) == 1:
            return self.take(self.first(wire, limits[0]), wire.axis, range(starts[0], limits[0]))
        if len(set(counts)) == len(set(from_end)) == 1:
            return self.take(self.last(wire, from_end[0]), wire.axis, range(counts[0]))
        if len(set(starts)) > 1:
            raise varies("where the slice starts")
        return self.resize(self.shift(wire, starts[0]), counts)

    def shift(self, wire: Wire, frames: int) -> Wire:
        """Without its first frames."""
        if not frames:
            return wire
        return self.signal(
            Shift(int(frames)), [self.stream(wire)], wire.type, [n - frames for n in self.sizes(wire)]
        )

    def prefix(self, wire: Wire, frames: int, fill: Wire | np.ndarray) -> Wire:
        """With frames in front. `fill` has that many frames or one, or is a scalar."""
        if not frames:
            return wire
        if isinstance(fill, Wire) and _is_ending(fill):
            rolled = self.prefix(wire, frames, np.zeros(()))
            self.wrapped[rolled.node] = max(self.wrapped.get(rolled.node, 0), frames)
            return rolled
        if not isinstance(fill, Wire):
            fill = self.constant(np.full((1,) * len(wire.type.shape), fill, wire.type.dtype))
        sizes = [size + frames for size in self.sizes(wire)]
        return self.signal(Prefix(int(frames)), [self.stream(wire), fill], wire.type, sizes)

    def resize(self, wire: Wire, sizes: Sequence[int], fill: Any = None, least: int = 0) -> Wire:
        """Cropped or extended at its end.

        `fill` is a scalar, a wire with one frame or all that are added, or a tuple that counts back from the
        end to the frame that each new one repeats.
        """
        had = self.sizes(wire)
        if list(sizes) == had and not least:
            return wire
        inputs, op = [self.stream(wire)], Resize(least=least)
        if all(new <= old for new, old in zip(sizes, had)):
            pass
        elif isinstance(fill, Wire):
            inputs, op = [*inputs, fill], Resize(given=True)
        elif isinstance(fill, tuple):
            op = Resize(repeats=fill)
        elif fill is not None:
            op = Resize(value=Contents(np.asarray(fill, wire.type.dtype)), least=least)
        else:
            raise Refusal("it reads past the end of the signal", "pad the signal first")
        return self.signal(op, inputs, wire.type, sizes)


def from_the_end() -> Refusal:
    """The refusal for early frames that depend on the last."""
    repair = "use only earlier or nearby frames: in place of jnp.roll, pad the front and crop the end"
    return needs_whole_signal("it uses the signal's last frames", repair)


def _is_ending(wire: Wire) -> bool:
    return not wire.node.is_signal and wire.node.source == Source.LAST_FRAMES


def shape_of(wire: Wire) -> tuple[int, ...]:
    """Its shape, with `TIME` in it if it is a signal."""
    return replaced(wire.type.shape, wire.axis, TIME) if wire.node.is_signal else wire.type.shape


def replaced(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    """A tuple with one item changed."""
    return (*items[:index], item, *items[index + 1 :])


def _reshaped(x: Any, shape: Any) -> Any:
    return lax.reshape(x, shape)


def _transposed(x: Any, shape: Any, order: tuple[int, ...]) -> Any:
    return lax.transpose(x, order)


def _cast(x: Any, shape: Any, dtype: Any) -> Any:
    return lax.convert_element_type(x, dtype)


def _taken(x: Any, shape: Any, axis: int, picks: tuple[int, ...]) -> Any:
    if picks == tuple(range(picks[0], picks[0] + len(picks))):
        return lax.slice_in_dim(x, picks[0], picks[0] + len(picks), axis=axis)
    return jnp.take(x, np.array(picks, np.int32), axis, mode="clip")
