"""What goes into and comes out of a stream, as the host sees it: checks, and the layout of its pulses."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jpulse._lanes.arguments import is_array
from jpulse._pool.record import Record
from jpulse._types import PER_LANE, STREAMED, Chunk, Output, Pulse, role


def is_key(x: Any) -> bool:
    """Whether `x` is a typed PRNG key, which NumPy cannot hold."""
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


class Ports:
    """A stream's inputs, per-lane arguments and outputs. On the host, time is always the first axis.

    Attributes:
        pulses: the streamed leaves.
        per_lane: the `PerLane` arrays, keys as their raw data.
        outputs: the output leaves.
        input_records: one pulse of each streamed leaf.
        output_record: "has a valid frame" and "done", then the data and validity of each output.
    """

    def __init__(self, stream: Any) -> None:
        self.roles = [role(argument) for argument in stream.arguments]
        streamed = [x for x, kind in zip(stream.arguments, self.roles) if kind == STREAMED]
        self.pulses: list[Pulse] = jax.tree.leaves(streamed)
        self.input_trees: list[Any] = [jax.tree.structure(x) for x in streamed]
        examples = tuple(x.example for x, kind in zip(stream.arguments, self.roles) if kind == PER_LANE)
        self.examples = jax.tree.leaves(examples)
        self.per_lane_tree: Any = jax.tree.structure(examples)
        raw = lambda x: jax.random.key_data(x) if is_key(x) else x
        self.per_lane = [jax.eval_shape(raw, x) for x in self.examples if is_array(x)]
        self.outputs: list[Output] = jax.tree.leaves(stream.outputs)
        self.output_tree: Any = jax.tree.structure(stream.outputs)
        self.min_length: int = stream.min_length

        self.input_records = [Record([_time_first(pulse)]) for pulse in self.pulses]
        fields = [jax.ShapeDtypeStruct((2,), np.bool_)]
        for output in self.outputs:
            fields += [_time_first(output), jax.ShapeDtypeStruct((output.pulse,), np.bool_)]
        self.output_record = Record(fields)
        self._frame_shapes = [record.fields[0].shape[1:] for record in self.input_records]
        self._one_array = len(streamed) == 1 and isinstance(streamed[0], Pulse)

    def __str__(self) -> str:
        return f"inputs {self.pulses}, outputs {self.outputs}"

    def frames(self, pieces: Sequence[Any]) -> list[np.ndarray | None]:
        """The arguments of a write as a checked array for each streamed leaf, or None if it gets nothing."""
        if self._one_array and len(pieces) == 1:
            return [self._piece(0, pieces[0])]
        return [self._piece(i, leaf) for i, leaf in enumerate(self._leaves(pieces))]

    def batches(self, pieces: Sequence[Any], count: int) -> list[np.ndarray]:
        """The same for a write of one pulse to each of `count` streams."""
        batches = []
        for leaf, pulse in zip(self._leaves(pieces), self.pulses):
            if np.shape(leaf) != (count, *pulse.shape):
                raise ValueError(
                    f"write: a pulse for each of {count} streams has shape {(count, *pulse.shape)}, not "
                    f"{np.shape(leaf)}. For pieces of other lengths, use each handle's own `write`."
                )
            batch = _with_dtype(leaf, pulse.dtype, "write")
            batches.append(batch.transpose(_moved(batch.ndim, 1 + pulse.axis, 1)))
        return batches

    def final_lengths(self, written: Sequence[int]) -> list[int]:
        """Each input's length once padded to its `multiple`. Raises if the signal cannot end here."""
        if written[0] < self.min_length:
            raise ValueError(
                f"This stream needs at least {self.min_length} frames (min_length), and has {written[0]}. "
                "Write more and end it again, or close it."
            )
        padded = lambda frames, pulse: frames + -frames % pulse.multiple
        totals, first = [padded(*pair) for pair in zip(written, self.pulses)], self.pulses[0]
        for i, pulse in enumerate(self.pulses):
            wanted = [-(-frames * pulse.frames // first.frames) for frames in (written[0], totals[0])]
            if totals[i] not in [padded(frames, pulse) for frames in wanted]:
                raise ValueError(
                    f"Input {i} has {written[i]} frames, but {written[0]} frames of the first input go with "
                    f"{wanted[0]}. Write what is missing and end the stream again, or close it."
                )
        return totals

    def lane_values(self, values: tuple[Any, ...]) -> list[np.ndarray]:
        """The arguments of `open` as checked copies, one for each of `per_lane`."""
        if len(values) != self.roles.count(PER_LANE):
            count = self.roles.count(PER_LANE)
            raise TypeError(f"open takes one value for each PerLane argument: {count}, not {len(values)}.")
        arrays: list[np.ndarray] = []
        for example, value in zip(self.examples, self.per_lane_tree.flatten_up_to(values)):
            if not is_array(example):
                if not np.array_equal(value, example):
                    raise ValueError(
                        f"open: {example!r} in the PerLane example is static, and cannot become {value!r}. "
                        "Only arrays and floats differ between lanes: for an integer, give np.int32(0)."
                    )
                continue
            wanted = self.per_lane[len(arrays)]
            x = _with_dtype(jax.random.key_data(value) if is_key(value) else value, wanted.dtype, "open")
            if x.shape != wanted.shape:
                raise ValueError(f"open: a PerLane value has shape {x.shape}, not {wanted.shape}.")
            arrays.append(x.copy())
        return arrays

    def results(self, fields: Sequence[np.ndarray], pages: list[int]) -> Any:
        """The valid frames of `pages` of the output record, in the structure of the stream's outputs."""
        chosen = pages[0] if len(pages) == 1 else pages  # One page is a view, which saves a copy.
        leaves = []
        for i, output in enumerate(self.outputs):
            frames = fields[2 * i + 1][chosen][fields[2 * i + 2][chosen]]
            leaves.append(frames.transpose(_moved(frames.ndim, 0, output.axis)) if output.axis else frames)
        return self.output_tree.unflatten(leaves)

    def chunks(self, fields: Sequence[np.ndarray], pages: np.ndarray) -> Any:
        """Copies of `pages` of the output record, as a `Chunk` for each output, with a row for each page."""
        leaves = []
        for i, output in enumerate(self.outputs):
            data, valid = fields[2 * i + 1][pages], fields[2 * i + 2][pages]
            leaves.append(Chunk(data.transpose(_moved(data.ndim, 1, 1 + output.axis)), valid))
        return self.output_tree.unflatten(leaves)

    def _leaves(self, pieces: Sequence[Any]) -> list[Any]:
        if len(pieces) != len(self.input_trees):
            count = len(self.input_trees)
            raise TypeError(f"write takes one piece for each streamed argument: {count}, not {len(pieces)}.")
        leaves: list[Any] = []
        for tree, piece in zip(self.input_trees, pieces):
            leaves += [None] * tree.num_leaves if piece is None else tree.flatten_up_to(piece)
        return leaves

    def _piece(self, index: int, piece: Any) -> np.ndarray | None:
        pulse = self.pulses[index]
        if type(piece) is not np.ndarray or piece.dtype != pulse.dtype:
            if piece is None or not np.size(piece):
                return None
            piece = _with_dtype(piece, pulse.dtype, "write")
        if piece.ndim == len(pulse.shape):
            frames = piece.transpose(_moved(piece.ndim, pulse.axis, 0)) if pulse.axis else piece
            if frames.shape[1:] == self._frame_shapes[index]:
                return frames if len(frames) else None
        if piece.shape == (0,):
            return None
        wanted = ", ".join("any" if axis == pulse.axis else str(n) for axis, n in enumerate(pulse.shape))
        raise ValueError(f"write: a piece has shape {piece.shape}, and this stream takes ({wanted}).")


@functools.cache
def _moved(rank: int, source: int, destination: int) -> tuple[int, ...]:
    """The order of axes after `np.moveaxis`, which itself takes longer than the rest of a write."""
    order = list(range(rank))
    order.insert(destination, order.pop(source))
    return tuple(order)


def _time_first(chunk: Pulse | Output) -> jax.ShapeDtypeStruct:
    shape = list(chunk.shape)
    return jax.ShapeDtypeStruct((shape.pop(chunk.axis), *shape), chunk.dtype)


def _with_dtype(value: Any, dtype: Any, caller: str) -> np.ndarray:
    """An array must have the dtype already. Python numbers take it, if it can hold their kind."""
    x = np.asarray(value)
    if x.dtype == dtype:
        return x
    if not hasattr(value, "dtype") and x.dtype.kind in "biufc":
        weak = x.dtype.type().item()
        if jax.numpy.result_type(weak, dtype) == dtype:
            return np.asarray(value, dtype)
    raise ValueError(f"{caller}: got dtype {x.dtype}, and this stream takes {dtype}. Convert it with astype.")
