"""The device's side of a pool: the lanes' state, and the few compiled programs that change it."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jpulse._lanes.lanes import Lanes
from jpulse._pool.pinned import PINNED
from jpulse._pool.ports import DRAINED, Ports
from jpulse._pool.staging import Size, Staging
from jpulse._stream.arguments import Prepared
from jpulse._stream.engine import Named
from jpulse._stream.fingerprint import checksum, digest
from jpulse._stream.progress import failure_of
from jpulse._stream.stream import Stream
from jpulse._types import PER_LANE, STREAMED, array_type, from_raw_bits

_ADMISSION_SIZES = (2, 32)


class Weights:
    """The prepared arrays on the pool's devices."""

    def __init__(self, prepared: Prepared, place: Any) -> None:
        self.prepared, self._checksums = jax.device_put(prepared, place), prepared.checksums

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of the arrays as prepared and, where that is known, as the user had them."""
        of = lambda checksums: digest(*(x.tolist() for x in jax.device_get(checksums)))
        prepared = {"prepared": of(list(map(checksum, self.prepared.unpacked().arrays)))}
        return prepared if self._checksums is None else {"given": of(self._checksums), **prepared}


class Programs:
    """Holds the state of all lanes, and donates it to each call. One thread changes it at a time.

    A lane's state is the stream's own, then the record of its `PerLane` values.

    Attributes:
        weights: those of the next batch.
        named: the types of one stream's state, by name.
    """

    def __init__(
        self,
        stream: Stream,
        ports: Ports,
        shared: Sequence[Any],
        lanes: int,
        sizes: Sequence[Size],
        devices: Any,
    ) -> None:
        self._stream, self._ports = stream, ports
        self._precision, self._x64 = jax.config.jax_default_matmul_precision, jax.config.jax_enable_x64
        mesh = jax.sharding.Mesh(np.array(devices), "lanes") if len(devices) > 1 else None
        self._lanes = Lanes(self._init_lane, self._step_lane, lanes, in_axes=(None, 0, 0, 0), mesh=mesh)
        self._states = Lanes(stream.init, stream.step, lanes, mesh=mesh)
        self._values = Lanes(lambda: self._init_lane()[1], stream.step, lanes, mesh=mesh)
        self._split = self._lanes.sharding or jax.sharding.make_single_device_sharding(devices[0])
        self._whole = jax.NamedSharding(mesh, jax.P()) if mesh else self._split
        self.weights = self.prepare(shared)
        self._state = jax.jit(self._lanes.init, out_shardings=self._split)()
        self._staging = Staging(ports.input_records, devices, sizes)
        self._compile(sizes, sorted({min(n, lanes) for n in _ADMISSION_SIZES}))

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Those under which the pool was made, for work that is done later or on another thread."""
        with jax.default_matmul_precision(self._precision), jax.enable_x64(self._x64):
            yield

    def prepare(self, shared: Sequence[Any], like: Weights | None = None) -> Weights:
        """Programs are compiled for one layout, so later weights must be `like` the first."""
        # On a CPU, JAX would go on reading a NumPy array that its owner may change.
        own = lambda x: x.copy() if isinstance(x, np.ndarray) else x
        shared = jax.tree.map(own, shared, is_leaf=lambda x: isinstance(x, Prepared))
        with self.settings():
            prepared = self._stream.weights(shared)
            return Weights(prepared.packed(like.prepared.packing) if like else prepared, self._whole)

    @property
    def is_lost(self) -> bool:
        """Whether a call that failed has taken the state with it."""
        return any(x.is_deleted() for x in jax.tree.leaves(self._state))

    def sections(self, size: Size) -> list[np.ndarray]:
        """Where to put the next batch."""
        return self._staging.current(size)[1]

    def turn(self, size: Size) -> jax.Array:
        """Starts the batch in `sections`. The result has an output record for each pulse of each seat."""
        packed = self._staging.current(size)[0]
        self._state, records = self._turns[size](self._state, self.weights.prepared, packed)
        self._staging.swap()
        return records

    def admit(self, values: Mapping[int, np.ndarray], fresh: set[int]) -> None:
        """Stores some lanes' `PerLane` values, and starts the `fresh` ones from the first state."""
        waiting, largest = list(values), max(self._admissions)
        for start in range(0, len(waiting), largest):
            lanes = waiting[start : start + largest]
            size = min(n for n in self._admissions if n >= len(lanes))
            packed = self._no_admissions(size)
            for row, lane in zip(packed, lanes):
                row[:2].view(np.int32)[:], row[2:] = (lane, lane if lane in fresh else -1), values[lane]
            self._state, _ = self._admissions[size](self._state, packed)

    def take(self, lane: int) -> Named:
        """One lane's state, on the host."""
        return jax.device_get(self._take(self._state, np.int32(lane)))

    def put(self, lane: int, named: Named) -> None:
        """Replaces one lane's state."""
        with self.settings():
            self._state, _ = self._put(self._state, np.int32(lane), jax.device_put(named, self._whole))

    def prepare_take(self) -> None:
        """Compiles `take`. Any thread may call this, so that turns need not wait for it."""
        _ = self._take

    def prepare_put(self, named: Named) -> None:
        """Checks a state for `put`, and compiles `put`. Any thread may call this."""
        wanted, given = (
            {name: array_type(x) for name, x in arrays.items()} for arrays in (self.named, named)
        )
        if wanted != given:
            name = min(set(wanted.items()) ^ set(given.items()))[0]
            raise ValueError(
                f"This snapshot is not of this pool's stream: for {name!r} it has "
                f"{given.get(name, 'nothing')}, and the stream has {wanted.get(name, 'nothing')}."
            )
        _ = self._put

    @functools.cached_property
    def named(self) -> Named:
        with self.settings():
            return jax.eval_shape(lambda: self._stream.to_named(self._stream.init()))

    @functools.cached_property
    def _take(self) -> Any:
        take = lambda state, lane: self._stream.to_named(self._states.take(state[0], lane))
        with self.settings():
            return jax.jit(take).lower(self._state_type(), np.int32(0)).compile()

    @functools.cached_property
    def _put(self) -> Any:
        def put(state: Any, lane: jax.Array, named: Named) -> tuple[Any, Any]:
            return (self._states.put(state[0], lane, self._stream.from_named(named)), state[1]), ()

        with self.settings():
            return self._lower(put, np.int32(0), self.named).compile()

    def _state_type(self) -> Any:
        lanes = lambda x: jax.ShapeDtypeStruct((self._lanes.n, *x.shape), x.dtype, sharding=self._split)
        return jax.tree.map(lanes, jax.eval_shape(self._init_lane))

    def _lower(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function` gives the next state, and whatever goes to the host."""
        args = self._state_type(), *args
        # JAX cannot lower ordered effects, such as a callback's, together with a result in pinned memory.
        has_effects = jax.make_jaxpr(function)(*args).effects
        places = self._split, self._split if has_effects else self._split.with_memory_kind(PINNED)
        return jax.jit(function, donate_argnums=0, out_shardings=places).lower(*args)

    def _compile(self, sizes: Sequence[Size], admission_sizes: Sequence[int]) -> None:
        """Traces on this thread, where the caller's JAX settings hold, and compiles side by side."""
        # On a GPU, XLA's autotuner stalls and mistimes its candidates when threads compile at once.
        on_cpu = all(device.platform == "cpu" for device in self._split.device_set)
        with concurrent.futures.ThreadPoolExecutor(None if on_cpu else 1) as threads:
            start = lambda *job: threads.submit(self._lower(*job).compile)
            turns = {}
            for size in reversed(sizes):
                packed = jax.ShapeDtypeStruct(
                    self._staging.current(size)[0].shape, np.uint32, sharding=self._split
                )
                turns[size] = start(functools.partial(self._trace_turn, size), self.weights.prepared, packed)
            admissions = {n: start(self._trace_admit, self._no_admissions(n)) for n in admission_sizes}
        self._turns = {size: job.result() for size, job in turns.items()}
        self._admissions = {n: job.result() for n, job in admissions.items()}
        # A program's first run loads its kernels, which no stream should wait for.
        for n, admit in self._admissions.items():
            self._state, _ = admit(self._state, self._no_admissions(n))
        for size in sizes:
            self._staging.current(size)[0].fill(0)
            self.sections(size)[0].fill(-1)
            self.turn(size).block_until_ready()

    def _no_admissions(self, size: int) -> np.ndarray:
        """A row has the lane that takes the values, the lane to reset, and the values."""
        return np.full((size, 2 + self._ports.values_record.words), -1, np.int32).view(np.uint32)

    def _init_lane(self) -> Any:
        return self._stream.init(), jnp.zeros(self._ports.values_record.words, np.uint32)

    def _step_lane(
        self, lane: Any, weights: Any, frames: Any, length: jax.Array, pulses: Any
    ) -> tuple[Any, Any]:
        stream, ports, (state, values), signature = self._stream, self._ports, lane, self._stream.signature
        inputs = {}
        for index, pulse, record, words in zip(
            signature.indices(STREAMED), ports.pulses, ports.input_records, frames
        ):
            inputs[index] = jnp.moveaxis(lax.collapse(record.unpack(words)[0], 0, 2), 0, pulse.axis)
        for index, x in zip(signature.indices(PER_LANE), ports.values_record.unpack(values[None])):
            inputs[index] = from_raw_bits(x[0], signature.slots[index].type)
        state, chunks = stream.advance(state, weights, dict(sorted(inputs.items())), length, pulses)
        by_pulse = lambda x: x.reshape(len(frames[0]), len(x) // len(frames[0]), *x.shape[1:])
        fields = []
        for chunk, output in zip(chunks, ports.outputs):
            fields += [by_pulse(jnp.moveaxis(chunk.data, output.axis, 0)), by_pulse(chunk.valid)]
        any_valid = jnp.concatenate(fields[1::2], axis=1).any(axis=1).astype(np.int16)
        status = jnp.where(
            stream.failed(state), DRAINED + 1 + failure_of(state.ending), stream.done(state).astype(np.int32)
        )
        flags = jnp.stack([any_valid, jnp.broadcast_to(status.astype(np.int16), any_valid.shape)], axis=1)
        return (state, values), ports.output_record.pack([flags, *fields])

    def _trace_turn(self, size: Size, state: Any, weights: Any, packed: jax.Array) -> tuple[Any, jax.Array]:
        seats, lengths, pulses, *inputs = (lax.collapse(x, 0, 2) for x in self._staging.split(packed, size))
        return self._lanes.step(
            state, weights, inputs, lengths, pulses if size.width > 1 else None, seats=seats
        )

    def _trace_admit(self, state: Any, packed: jax.Array) -> tuple[Any, Any]:
        lanes, fresh = packed[:, :2].view(np.int32).T
        return (self._states.reset(state[0], fresh), self._values.put(state[1], lanes, packed[:, 2:])), ()
