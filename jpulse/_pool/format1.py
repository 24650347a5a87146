"""Reads the host's part of a snapshot of format 1, which release 0.1.0 pickled.

It has each queue as rows of words, the last of which is partly filled, and the state as it lay on the device.
"""

from typing import Any

import numpy as np

from jpulse._pool.ledger import Entry, Update
from jpulse._pool.ports import DRAINED, LIVE, Ports
from jpulse._stream import pickles
from jpulse._stream.engine import Named
from jpulse._stream.stream import Stream
from jpulse._stream.trees import under


def unpickled(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A header and arrays, from the fields of the pickled object. They mean nothing without the stream."""
    buffers = fields["buffers"].state
    header = {
        "format": 1,
        "ports": str(fields["ports"]),
        "written": int(buffers["written"][0]),
        "each written": list(map(int, buffers["written"])),
        "fills": [int(fill) for _, fill in buffers["queues"]],
        "ended": bool(buffers["ended"]),
        "draining": bool(buffers["draining"]),
    }
    state, values = fields["state"]
    queues = [rows for rows, _ in buffers["queues"]]
    return header, pickles.arrays_in({"state": state, "values": values, "queues": queues})


def migrated(header: dict[str, Any], arrays: Named, stream: Stream, ports: Ports) -> tuple[Entry, Named]:
    """The stream's entry and its named state."""
    *queues, unread = under("queues", arrays).values()
    inputs = []
    for rows, fill, record in zip(queues, header["fills"], ports.input_records):
        pages = record.unpack(rows)[0]
        inputs.append(np.concatenate([*pages[:-1], pages[-1, :fill]]))
    length = ports.final_lengths(header["each written"])[0] if header["ended"] else None
    frames = ports.pulses[0].frames
    steps = ((header["written"] if length is None else length + -length % frames) - len(inputs[0])) // frames
    named = stream.engine.from_format_1(under("state", arrays), steps, length)
    values = ports.values_record.rows(1, list(under("values", arrays).values()))[0]
    status = DRAINED if header["ended"] and not header["draining"] else LIVE
    return Entry(steps, length, status, inputs, unread[:-1], [Update(steps, values)]), named
