"""Turns a pool's stream into a snapshot, and a snapshot into a stream if it is the right one."""

from typing import Any

import jax
import numpy as np

from jpulse._pool import format1
from jpulse._pool.ledger import Entry, Update
from jpulse._pool.ports import DRAINED, LIVE, Ports
from jpulse._pool.programs import Weights
from jpulse._pool.record import Record
from jpulse._pool.snapshot import FORMAT, Snapshot
from jpulse._stream.engine import Named
from jpulse._stream.progress import failure_of
from jpulse._stream.stream import Stream
from jpulse._stream.trees import under
from jpulse._types import array_type

_FOREIGN = "This snapshot is not of this pool's stream"


def snapshot_of(entry: Entry, state: Named, stream: Stream, ports: Ports, weights: Weights) -> Snapshot:
    header = {
        "format": FORMAT,
        "jax": jax.__version__,
        "name": stream.engine.name,
        "ports": _spelled(ports),
        "function": stream.fingerprint.function,
        "constants": stream.fingerprint.constants,
        "weights": weights.fingerprints,
        "steps": entry.steps,
        "written": entry.length or entry.steps * ports.pulses[0].frames + len(entry.inputs[0]),
        "length": entry.length,
        "done": entry.status != LIVE,
        "values from": [update.step for update in entry.updates],
    }
    _, *unread = ports.output_record.unpack(entry.unread)
    groups = {
        "input": entry.inputs,
        "output": unread[::2],
        "valid": unread[1::2],
        "per lane": ports.values_record.unpack(np.stack([update.values for update in entry.updates])),
    }
    arrays = {f"{group}/{i}": np.array(x) for group, listed in groups.items() for i, x in enumerate(listed)}
    return Snapshot(header, arrays | {f"state/{name}": np.array(x) for name, x in state.items()})


def require_same_function(snapshot: Snapshot, stream: Stream, ports: Ports, *, traced: bool) -> None:
    """Compares the inputs and outputs and, if `traced` and the snapshot has one, the fingerprint."""
    header = snapshot.header
    if header["ports"] != _spelled(ports):
        raise ValueError(f"{_FOREIGN}.\n  expected: {_spelled(ports)}\n  given:    {header['ports']}")
    if traced and header["format"] > 1 and header["function"] != stream.fingerprint.function:
        hint = ""
        if header["jax"] != jax.__version__:
            hint = f" It was taken under jax {header['jax']}, which may trace the same code differently."
        raise ValueError(
            f"{_FOREIGN}: its function, {header['name']}, does something else than {stream.engine.name} does."
            f"{hint} If the two keep the same state, pass check_function=False."
        )


def require_same_weights(snapshot: Snapshot, stream: Stream, weights: Weights) -> None:
    header = snapshot.header
    if header["format"] > 1:
        form = "given" if "given" in header["weights"] and "given" in weights.fingerprints else "prepared"
        same_constants = header["function"] != stream.fingerprint.function or (
            header["constants"] == stream.fingerprint.constants
        )
        if header["weights"][form] != weights.fingerprints[form] or not same_constants:
            raise ValueError(
                "This snapshot was taken under other weights than this pool has. To go on with it under "
                "these on purpose, pass check_weights=False."
            )


def restored(snapshot: Snapshot, stream: Stream, ports: Ports) -> tuple[Entry, Named]:
    """The entry and the named state in a snapshot that has passed the checks above."""
    header, arrays = snapshot.header, snapshot.arrays
    if header["format"] == 1:
        try:
            return format1.migrated(header, arrays, stream, ports)
        except (KeyError, IndexError, ValueError) as error:
            raise ValueError(f"{_FOREIGN}: its state does not fit ({error}).") from error
    group = lambda name: list(under(name, arrays).values())
    inputs, state = group("input"), under("state", arrays)
    for x, record in zip(inputs, ports.input_records, strict=True):
        _require_type(x, (len(x), *record.fields[0].shape[1:]), record.fields[0].dtype)
    count = len(group("output")[0])
    unread = [
        np.ones((count, 2), np.int16),
        *(x for pair in zip(group("output"), group("valid")) for x in pair),
    ]
    values = _rows(ports.values_record, len(header["values from"]), group("per lane"))
    status = DRAINED + 1 + max(int(failure_of(state["end"])), -1) if header["done"] else LIVE
    updates = list(map(Update, header["values from"], values))
    return Entry(
        header["steps"], header["length"], status, inputs, _rows(ports.output_record, count, unread), updates
    ), state


def _spelled(ports: Ports) -> str:
    return f"inputs {ports.pulses}, outputs {ports.outputs}"


def _rows(record: Record, count: int, arrays: list[np.ndarray]) -> np.ndarray:
    if len(arrays) != len(record.fields):
        raise ValueError(
            f"{_FOREIGN}: it has {len(arrays)} arrays where the stream has {len(record.fields)}."
        )
    for x, field in zip(arrays, record.fields):
        _require_type(x, (count, *field.shape), field.dtype)
    return record.rows(count, arrays)


def _require_type(x: np.ndarray, shape: tuple[int, ...], dtype: Any) -> None:
    if (x.shape, x.dtype) != (shape, dtype):
        wanted = array_type(jax.ShapeDtypeStruct(shape, dtype))
        raise ValueError(f"{_FOREIGN}: it has {array_type(x)} where the stream has {wanted}.")
