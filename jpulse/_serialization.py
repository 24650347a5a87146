"""Names jpulse's pytrees for `jax.export`. Stored programs hold these names, so they must not change."""

import json

import jax

from jpulse._ops.delay import DelayState
from jpulse._ops.pad import PulsePadState
from jpulse._ops.ring_attention import RingAttentionState
from jpulse._ops.ring_gemm import RingGemmState
from jpulse._ops.trim import AffineChunkTrimState
from jpulse._stream.arguments import Prepared
from jpulse._stream.packing import from_lists
from jpulse._stream.state import StreamState
from jpulse._types import Chunk

_OP_STATES = (AffineChunkTrimState, DelayState, PulsePadState, RingAttentionState, RingGemmState)

for _record in (Chunk, StreamState, *_OP_STATES):
    jax.export.register_namedtuple_serialization(_record, serialized_name=f"jpulse.{_record.__name__}")

jax.export.register_pytree_node_serialization(
    Prepared,
    serialized_name="jpulse.Prepared",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda data: tuple(json.loads(data)),
    from_children=lambda static, children: Prepared(children[0], static[0], from_lists(static[1])),
)
