"""The device's side of a pool: the lanes' state, and the few compiled programs that change it."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jpulse._lanes.arguments import is_array, split
from jpulse._lanes.lanes import Lanes
from jpulse._lanes.structure import require_fit, shapes_of
from jpulse._pool.pinned import PINNED
from jpulse._pool.ports import Ports, is_key
from jpulse._pool.staging import Staging
from jpulse._types import PER_LANE, SHARED, STREAMED, Chunk

_ADMISSION_SIZES = (2, 32)


class Programs:
    """Holds the state of all lanes, and donates it to each call. One thread uses it at a time.

    A lane's state is the stream's own, then its `PerLane` values.
    """

    def __init__(
        self,
        stream: Any,
        ports: Ports,
        shared: Sequence[Any],
        lanes: int,
        seat_counts: Sequence[int],
        devices: Sequence[Any],
    ) -> None:
        self._stream, self._ports = stream, ports
        mesh = jax.sharding.Mesh(np.array(devices), "lanes") if len(devices) > 1 else None
        self._lanes = Lanes(self._init_lane, self._step_lane, lanes, in_axes=(None, 0, 0), mesh=mesh)
        self._split = self._lanes.sharding or jax.sharding.make_single_device_sharding(devices[0])
        self._whole = jax.NamedSharding(mesh, jax.P()) if mesh else self._split
        prepared = stream.prepare(*shared) if shared else ()
        self._shared_layout, _, arrays = split([prepared] if len(shared) == 1 else list(prepared), None)
        self._shared = jax.device_put(arrays, self._whole)
        self._state = jax.jit(self._lanes.init, out_shardings=self._split)()
        self._one = jax.eval_shape(self._init_lane)
        self._staging = Staging(ports.input_records, devices, seat_counts)
        self._compile(seat_counts, sorted({min(n, lanes) for n in _ADMISSION_SIZES}))

    def sections(self, seats: int) -> list[np.ndarray]:
        """Where to put the next batch, which has `seats` on each device."""
        return self._staging.current(seats)[1]

    def turn(self, seats: int) -> jax.Array:
        """Starts the batch in `sections`. The result has one output record for each seat."""
        self._state, records = self._turns[seats](self._state, self._shared, self._staging.current(seats)[0])
        self._staging.swap()
        return records

    def admit(self, arrivals: dict[int, list[np.ndarray]]) -> None:
        """Resets lanes for new streams, and stores their `PerLane` values."""
        waiting, largest = list(arrivals.items()), max(self._admissions)
        for start in range(0, len(waiting), largest):
            group = dict(waiting[start : start + largest])
            size = min(n for n in self._admissions if n >= len(group))
            self._state, _ = self._admissions[size](self._state, *self._admission(group, size))

    def take(self, lane: int) -> Any:
        """One lane's state, on the host."""
        return jax.device_get(self._take(self._state, np.int32(lane)))

    def put(self, lane: int, one: Any) -> None:
        """Replaces one lane's state."""
        self._state, _ = self._put(self._state, np.int32(lane), jax.device_put(one, self._whole))

    def prepare_take(self) -> None:
        """Compiles `take`. Any thread may call this, so that turns need not wait for it."""
        _ = self._take

    def prepare_put(self, one: Any) -> None:
        """Checks a state for `put`, and compiles `put`. Any thread may call this."""
        require_fit(one, self._one, "This snapshot is not of this pool's stream.")
        _ = self._put

    @functools.cached_property
    def _take(self) -> Any:
        return jax.jit(self._lanes.take).lower(self._state_type(), np.int32(0)).compile()

    @functools.cached_property
    def _put(self) -> Any:
        put = lambda state, lane, one: (self._lanes.put(state, lane, one), ())
        return self._lower(put, np.int32(0), shapes_of(self._one)).compile()

    def _state_type(self) -> Any:
        lanes = lambda x: jax.ShapeDtypeStruct((self._lanes.n, *x.shape), x.dtype, sharding=self._split)
        return jax.tree.map(lanes, self._one)

    def _lower(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function` gives the next state, and whatever goes to the host."""
        args = self._state_type(), *args
        # JAX cannot lower ordered effects, such as a callback's, together with a result in pinned memory.
        has_effects = jax.make_jaxpr(function)(*args).effects
        places = self._split, self._split if has_effects else self._split.with_memory_kind(PINNED)
        return jax.jit(function, donate_argnums=0, out_shardings=places).lower(*args)

    def _compile(self, seat_counts: Sequence[int], admission_sizes: Sequence[int]) -> None:
        """Traces on this thread, where the caller's JAX settings hold, and compiles side by side."""
        # On a GPU, XLA's autotuner stalls and mistimes its candidates when threads compile at once.
        on_cpu = all(device.platform == "cpu" for device in self._split.device_set)
        with concurrent.futures.ThreadPoolExecutor(None if on_cpu else 1) as threads:
            start = lambda *job: threads.submit(self._lower(*job).compile)
            turns = {}
            for n in reversed(seat_counts):
                packed = jax.ShapeDtypeStruct(
                    self._staging.current(n)[0].shape, np.uint32, sharding=self._split
                )
                turns[n] = start(self._trace_turn, self._shared, packed)
            admissions = {n: start(self._trace_admit, *self._admission({}, n)) for n in admission_sizes}
        self._turns = {n: job.result() for n, job in turns.items()}
        self._admissions = {n: job.result() for n, job in admissions.items()}
        # A program's first run loads its kernels, which no stream should wait for.
        for n, admit in self._admissions.items():
            self._state, _ = admit(self._state, *self._admission({}, n))
        for n in seat_counts:
            self._staging.current(n)[0].fill(0)
            self.sections(n)[0].fill(-1)
            self.turn(n).block_until_ready()

    def _admission(self, arrivals: dict[int, list[np.ndarray]], size: int) -> tuple[np.ndarray, list[Any]]:
        lanes = np.full(size, -1, np.int32)
        lanes[: len(arrivals)] = list(arrivals)
        values = [np.zeros((size, *x.shape), x.dtype) for x in self._ports.per_lane]
        for row, arrays in enumerate(arrivals.values()):
            for stacked, x in zip(values, arrays):
                stacked[row] = x
        return lanes, values

    def _init_lane(self) -> Any:
        return self._stream.init(), [jnp.zeros(x.shape, x.dtype) for x in self._ports.per_lane]

    def _step_lane(
        self, lane: Any, shared: Any, frames: list[jax.Array], length: jax.Array
    ) -> tuple[Any, Any]:
        ports, (state, values) = self._ports, lane
        chunks = (jnp.moveaxis(x, 0, pulse.axis) for x, pulse in zip(frames, ports.pulses))
        stored = iter(values)
        restore = lambda x, like: jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like) else x
        per_lane = [restore(next(stored), x) if is_array(x) else x for x in ports.examples]
        arguments = {
            STREAMED: (
                tree.unflatten([next(chunks) for _ in range(tree.num_leaves)]) for tree in ports.input_trees
            ),
            PER_LANE: iter(ports.per_lane_tree.unflatten(per_lane)),
            SHARED: iter(self._shared_layout.join((), shared)),
        }
        state, out = self._stream.step(state, *(next(arguments[kind]) for kind in ports.roles), length=length)
        outs: list[Chunk] = ports.output_tree.flatten_up_to(out)
        any_valid = jnp.concatenate([chunk.valid for chunk in outs]).any()
        fields = [jnp.stack([any_valid, self._stream.done(state)])]
        for chunk, output in zip(outs, ports.outputs):
            fields += [jnp.moveaxis(chunk.data, output.axis, 0), chunk.valid]
        return (state, values), fields

    def _trace_turn(self, state: Any, shared: Any, packed: jax.Array) -> tuple[Any, jax.Array]:
        seats, lengths, *inputs = (x.reshape(-1, *x.shape[2:]) for x in self._staging.split(packed))
        frames = [record.unpack(x)[0] for record, x in zip(self._ports.input_records, inputs)]
        state, fields = self._lanes.step(state, shared, frames, lengths, seats=seats)
        return state, self._ports.output_record.pack(fields)

    def _trace_admit(self, state: Any, lanes: jax.Array, values: list[jax.Array]) -> tuple[Any, Any]:
        fresh = jax.vmap(lambda values: (self._stream.init(), values), axis_size=len(lanes))(values)
        return self._lanes.put(state, lanes, fresh), ()
