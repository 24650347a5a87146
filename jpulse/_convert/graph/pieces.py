"""Makes operations from small functions, for the nodes that rules and passes add."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jpulse._convert.graph.nodes import Type
from jpulse._convert.graph.operations import Operation, Program, program

TIME = -1  # Stands for the time axis in a shape.


@functools.lru_cache(maxsize=4096)  # A model's layers repeat the same pieces.
def traced(
    function: Any, operands: Sequence[Type], shape: Sequence[int], static: Any, x64: bool
) -> Operation:
    """`function(*arrays, shape, *static)`, which must treat each frame by itself."""

    def at(frames: int) -> Any:
        call = lambda *arrays: function(*arrays, tuple(frames if n == TIME else n for n in shape), *static)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return jax.make_jaxpr(call)(*(kind.of(frames) for kind in operands))

    # At sizes that no other axis has, JAX cannot take a reshape or a broadcast for one that does nothing.
    sizes = [10_007, 10_009] if TIME in shape else [0]
    body: Operation = program(list(map(at, sizes)), sizes)
    just_one = [tuple(range(len(operands)))], (len(operands),)
    while isinstance(body, Program) and ([line.operands for line in body.lines], body.results) == just_one:
        body = body.lines[0].operation
    return body
