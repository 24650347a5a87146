"""What goes into and comes out of a stream, as the host sees it: checks, and the layout of its pulses."""

import functools
from collections.abc import Buffer, Sequence
from typing import Any

import jax
import numpy as np

from jpulse._pool.record import Record
from jpulse._stream.progress import TOO_SHORT
from jpulse._stream.stream import Stream
from jpulse._types import PER_LANE, STREAMED, Chunk, Output, Pulse, StreamFailed, raw_bits

# A stream's status. One above these numbers a cause of failure.
LIVE, DRAINED = 0, 1


class Ports:
    """A stream's inputs, per-lane arguments and outputs. On the host, time is always the first axis.

    Attributes:
        pulses: the streamed leaves.
        outputs: the output leaves.
        input_records: one pulse of each streamed leaf.
        values_record: the `PerLane` arrays, keys as their raw data.
        output_record: "has a valid frame" and the status, then the data and validity of each output.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream, self._signature = stream, stream.signature
        self.pulses, self.outputs = stream.signature.pulses, stream.engine.outputs
        self._streamed = stream.signature.positions(STREAMED)
        self.input_records = [Record([_time_first(pulse)]) for pulse in self.pulses]
        per_lane = [stream.signature.slots[index].type for index in stream.signature.indices(PER_LANE)]
        self.values_record = Record([jax.eval_shape(raw_bits, x) for x in per_lane])
        fields = [jax.ShapeDtypeStruct((2,), np.int16)]
        for output in self.outputs:
            fields += [_time_first(output), jax.ShapeDtypeStruct((output.pulse,), np.bool_)]
        self.output_record = Record(fields)
        self._frame_shapes = [record.fields[0].shape[1:] for record in self.input_records]
        self._one_array = len(self._streamed) == 1 and isinstance(stream.arguments[self._streamed[0]], Pulse)

    def error(self, status: int) -> StreamFailed:
        """Why a stream with this status has stopped."""
        return self._stream.error(status - DRAINED - 1)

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
        if written[0] < self._stream.min_length:
            raise self._stream.error(TOO_SHORT, written[0])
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

    def lane_values(self, values: tuple[Any, ...], caller: str) -> np.ndarray:
        """A value for each `PerLane` argument, checked and copied into one `values_record`."""
        positions = self._signature.positions(PER_LANE)
        if len(values) != len(positions):
            raise TypeError(
                f"{caller} takes one value for each PerLane argument: {len(positions)}, not {len(values)}."
            )
        leaves = [leaf for pair in zip(positions, values) for leaf in self._signature.loose_arrays(*pair)]
        arrays = [
            _with_dtype(raw_bits(x), field.dtype, caller)
            for x, field in zip(leaves, self.values_record.fields)
        ]
        for x, field in zip(arrays, self.values_record.fields):
            if x.shape != field.shape:
                raise ValueError(f"{caller}: a PerLane value has shape {x.shape}, not {field.shape}.")
        return self.values_record.rows(1, arrays)[0]

    def results(self, fields: Sequence[np.ndarray], pages: list[int]) -> Any:
        """The valid frames of `pages` of the output record, in the structure of the stream's outputs."""
        chosen = pages[0] if len(pages) == 1 else pages  # One page is a view, which saves a copy.
        leaves = []
        for i, output in enumerate(self.outputs):
            frames = fields[2 * i + 1][chosen][fields[2 * i + 2][chosen]]
            leaves.append(frames.transpose(_moved(frames.ndim, 0, output.axis)) if output.axis else frames)
        return self._stream.engine.out_tree.unflatten(leaves)

    def chunks(self, fields: Sequence[np.ndarray], pages: np.ndarray) -> Any:
        """Copies of `pages` of the output record, as a `Chunk` for each output, with a row for each page."""
        leaves = []
        for i, output in enumerate(self.outputs):
            data, valid = fields[2 * i + 1][pages], fields[2 * i + 2][pages]
            leaves.append(Chunk(data.transpose(_moved(data.ndim, 1, 1 + output.axis)), valid))
        return self._stream.engine.out_tree.unflatten(leaves)

    def _leaves(self, pieces: Sequence[Any]) -> list[Any]:
        if len(pieces) != (count := len(self._streamed)):
            raise TypeError(f"write takes one piece for each streamed argument: {count}, not {len(pieces)}.")
        return [leaf for pair in zip(self._streamed, pieces) for leaf in self._signature.loose_arrays(*pair)]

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
    is_array, is_pcm = hasattr(value, "dtype"), x.dtype.kind in "iu" and x.dtype.itemsize < 8
    if isinstance(value, Buffer) and not is_array and x.dtype.kind != "i":
        raise ValueError(
            f"{caller}: got a {type(value).__name__}, whose bytes could mean anything, and this stream takes "
            f"{dtype}. Say what they hold, with np.frombuffer(data, dtype)."
        )
    if not (is_array or is_pcm or isinstance(value, Buffer)) and x.dtype.kind in "biufc":
        weak = x.dtype.type().item()
        with jax.numpy_dtype_promotion("standard"):
            if jax.numpy.result_type(weak, dtype) == dtype:
                return np.asarray(value, dtype)
    advice = "Convert it with astype."
    if is_pcm and jax.numpy.issubdtype(dtype, np.floating):
        peak = 2 ** (8 * x.dtype.itemsize - 1)
        centred = (
            f"np.asarray(x, np.{dtype})" if x.dtype.kind == "i" else f"(np.asarray(x, np.{dtype}) - {peak})"
        )
        advice = f"If these are audio samples, scale them as well as cast them: {centred} / {peak}."
    raise ValueError(f"{caller}: got dtype {x.dtype}, and this stream takes {dtype}. {advice}")
