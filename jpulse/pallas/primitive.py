"""Joins a Pallas kernel and its XLA twin into one JAX primitive.

The operands are `ring, lanes, *rows, *shared`. The first `lane_axes` axes of `ring` count lanes. `lanes` has
any shape, holds flat indices into those axes, and every row starts with that shape. One stream has no lane
axes and a scalar lane 0; each `vmap` adds an axis. Only lowering flattens them, so in a jaxpr a ring goes
into the primitive and out of it untouched, which is what lets `Lanes` leave it where it lies.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jpulse._jax_internals import is_partitioned
from jpulse._varying import vary_alike
from jpulse.pallas.platform import device_unsupported, lowering_unsupported

Implementation = Literal["xla", "pallas", "interpret"] | None


def check_implementation(implementation: object) -> None:
    """Raises unless `implementation` is one of the four choices."""
    names = get_args(get_args(Implementation)[0])
    if implementation is not None and not (isinstance(implementation, str) and implementation in names):
        raise ValueError(f"implementation must be None or one of {names}, not {implementation!r}.")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """An op on per-lane rings that runs as one launch under any nest of vmaps.

    The four functions take `(ring, lanes, rows, shared, **static)`. `ring` is `[lanes, ...]`. `lanes` is
    `int32[seats]`, with -1 for an empty seat, and distinct if the op writes. `rows` is a tuple of
    `[seats, ...]` arrays, and `shared` a tuple of arrays common to all seats.

    Attributes:
        name: the primitive is `jpulse_{name}`.
        twin: gives `(ring, out)` in plain JAX. It also supplies the derivatives.
        pallas: gives the same with a kernel. It also takes `interpret`, a bool.
        unsupported: from shapes alone, why the kernel cannot serve them, or None.
        slower: from shapes alone, why the default should take the twin anyway, or None.
        writes: False if `ring` is a read-only table, which a vmap then shares without a copy.
        many_results: whether `out` is a list of arrays.
        is_optional: the twin runs kernels of its own, so it also serves those who ask for a kernel by name.
    """

    name: str
    twin: Callable[..., Any]
    pallas: Callable[..., Any]
    unsupported: Callable[..., str | None]
    slower: Callable[..., str | None]
    writes: bool = True
    many_results: bool = False
    is_optional: bool = False

    def __call__(
        self,
        ring: Any,
        rows: Sequence[Any],
        shared: Sequence[Any] = (),
        *,
        implementation: Implementation = None,
        **static: Hashable,
    ) -> tuple[jax.Array, Any]:
        """Runs the op for one stream: nothing here has a lane or seat axis."""
        check_implementation(implementation)
        call = Call(self, implementation, tuple(sorted(static.items())), len(rows))
        return call.bind(jnp.asarray(ring), np.int32(0), *map(jnp.asarray, (*rows, *shared)))

    def in_twin(
        self,
        ring: Any,
        lanes: Any,
        rows: Any,
        shared: Any,
        *,
        implementation: Implementation,
        **static: Hashable,
    ) -> tuple[jax.Array, Any]:
        """Runs the op inside another's twin, on operands that have a lane or seat axis as its own do."""
        call = Call(self, implementation, tuple(sorted(static.items())), len(rows), 1, is_one_stream(lanes))
        return call.bind(ring, jnp.asarray(lanes), *rows, *shared)

    def explain(
        self,
        ring: Any,
        rows: Sequence[Any],
        shared: Sequence[Any] = (),
        *,
        implementation: Implementation = None,
        **static: Hashable,
    ) -> str:
        """What the default device runs for these shapes: `"pallas"`, or `"xla (reason)"`."""
        check_implementation(implementation)
        call = Call(self, implementation, tuple(sorted(static.items())), len(rows))
        operands = [x if hasattr(x, "shape") else jax.typeof(x) for x in (ring, 0, *rows, *shared)]
        reason = call.unsupported(operands, device_unsupported())
        if implementation in ("pallas", "interpret"):
            return implementation if reason is None else f"{implementation} (will fail: {reason})"
        return "pallas" if reason is None else f"xla ({reason})"

    @functools.cached_property
    def primitive(self) -> Primitive:
        """The primitive. Its one parameter is a `Call`; it returns the ring, unless a table, then `out`."""
        primitive = Primitive(f"jpulse_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(jax.disable_jit(False)(jax.jit(primitive.bind, static_argnames="call")))
        primitive.def_effectful_abstract_eval(_abstract_eval)
        mlir.register_lowering(primitive, functools.partial(_lower, cuda=False))
        mlir.register_lowering(primitive, functools.partial(_lower, cuda=True), platform="cuda")
        ad.primitive_jvps[primitive] = _jvp
        batching.fancy_primitive_batchers[primitive] = _batch
        return primitive


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything static about one use of a kernel.

    Attributes:
        kernel: the op.
        implementation: the caller's choice.
        static: the op's own settings, as sorted items.
        row_count: how many operands after `lanes` are rows.
        lane_axes: how many leading axes of the ring count lanes.
        in_order: whether seat `i` is lane `i`, as it is under plain vmaps.
        seat_axis: the name of a vmap whose elements all write to one unbatched ring, each to its own lanes.
    """

    kernel: Kernel
    implementation: Implementation
    static: tuple[tuple[str, Hashable], ...]
    row_count: int
    lane_axes: int = 0
    in_order: bool = True
    seat_axis: Hashable = None

    def __repr__(self) -> str:
        settings = (("implementation", self.implementation), *self.static)
        return f"({', '.join(f'{name}={value!r}' for name, value in settings)})"

    def bind(self, *operands: Any) -> tuple[jax.Array, Any]:
        """Applies the primitive, and gives `(ring, out)`."""
        return self.paired(operands[0], self.kernel.primitive.bind(*vary_alike(operands), call=self))

    def paired(self, ring: Any, results: Sequence[Any]) -> tuple[jax.Array, Any]:
        """The primitive's results as `(ring, out)`, given the ring that went in."""
        ring, *outs = results if self.kernel.writes else (ring, *results)
        return ring, outs if self.kernel.many_results else outs[0]

    def listed(self, ring: Any, out: Any) -> list[Any]:
        """The inverse of `paired`."""
        return [ring] * self.kernel.writes + (list(out) if self.kernel.many_results else [out])

    def run(self, function: Callable[..., Any], *operands: Any) -> list[jax.Array]:
        """Computes the primitive's results with the twin or the kernel."""
        ring, out = function(*self._flatten(operands, lambda x, shape: x.reshape(shape)), **dict(self.static))
        out = jax.tree.map(lambda y: y.reshape(*jnp.shape(operands[1]), *y.shape[1:]), out)
        return self.listed(ring.reshape(operands[0].shape), out)

    def run_twin(self, *operands: Any) -> list[jax.Array]:
        """`run` with the twin. Lanes in order are mapped over, which XLA can shard and need not gather."""
        ring, lanes, *rest = operands
        if not self.in_order:
            return self.run(self.kernel.twin, ring, jnp.asarray(lanes), *rest)
        if lanes.size == 1:
            return self.run(self.kernel.twin, ring, np.zeros(lanes.shape, np.int32), *rest)
        rows, shared = rest[: self.row_count], rest[self.row_count :]
        alone = dataclasses.replace(self, lane_axes=0)
        one = lambda ring, rows: alone.run(self.kernel.twin, ring, np.int32(0), *rows, *shared)
        for _ in range(self.lane_axes):
            one = jax.vmap(one)
        return one(ring, rows)

    def unsupported(self, operands: Sequence[Any], platform_unsupported: str | None) -> str | None:
        """Why this call does not get the kernel, or None if it does."""
        if self.implementation == "xla":
            return "asked for"
        if platform_unsupported and self.implementation != "interpret":
            return platform_unsupported
        shapes = self._flatten(operands, lambda x, shape: jax.ShapeDtypeStruct(shape, x.dtype))
        reason = self.kernel.unsupported(*shapes, **dict(self.static))
        if reason is None and self.implementation is None:
            return self.kernel.slower(*shapes, **dict(self.static))
        return reason

    def _flatten(self, operands: Sequence[Any], reshape: Callable[..., Any]) -> tuple[Any, ...]:
        """The operands as a kernel takes them, with one lane axis and one seat axis."""
        ring, lanes, *rest = operands
        merge = lambda x, axes: reshape(x, (math.prod(x.shape[:axes]), *x.shape[axes:]))
        seat_axes = len(lanes.shape)
        rows = tuple(merge(x, seat_axes) for x in rest[: self.row_count])
        shared = tuple(reshape(x, x.shape) for x in rest[self.row_count :])
        return merge(ring, self.lane_axes), merge(lanes, seat_axes), rows, shared


def is_one_stream(lanes: Any) -> bool:
    """Whether a twin is given one lane that is known to be seated, for which XLA has cheaper ops.

    Only then does `run_twin` pass the lanes as NumPy.
    """
    return isinstance(lanes, np.ndarray)


def read_lanes(pool: jax.Array, lanes: jax.Array) -> jax.Array:
    """`pool[lanes]`, with lane 0 for -1."""
    return pool.at[lanes].get(mode="clip", wrap_negative_indices=False)


def write_lanes(pool: jax.Array, lanes: jax.Array, rows: jax.Array) -> jax.Array:
    """`pool[lanes] = rows` for distinct lanes, skipping -1."""
    return pool.at[lanes].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)


def nested_lanes(outer: Any, inner: Any, count: int) -> Any:
    """The flat index of lane `inner` in block `outer`, for blocks of `count` lanes. Empty stays empty."""
    return jnp.where((outer < 0) | (inner < 0), -1, outer * count + inner)


def _plain(avals: Sequence[Any]) -> tuple[Any, ...]:
    """Shapes and dtypes alone: a kernel's refs reject `shard_map`'s varying types."""
    return tuple(jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals)


def _abstract_eval(*avals: Any, call: Call) -> tuple[list[Any], Any]:
    typed = lambda y: avals[1].update(shape=y.shape, dtype=y.dtype, weak_type=False)
    effects = _interpreter_effects() if call.implementation == "interpret" else frozenset()
    return call.listed(avals[0], jax.tree.map(typed, _out_shapes(call, _plain(avals)))), effects


@functools.lru_cache(maxsize=1024)  # A model's layers repeat the same calls.
def _out_shapes(call: Call, avals: tuple[Any, ...]) -> Any:
    return call.paired(None, jax.eval_shape(functools.partial(call.run, call.kernel.twin), *avals))[1]


@functools.cache
def _interpreter_effects() -> Any:
    """The interpreter runs on ordered callbacks, so lowering it needs their token."""
    return jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))().effects


def _lower(ctx: Any, *operands: Any, call: Call, cuda: bool) -> Any:
    avals = _plain(ctx.avals_in)
    reason = call.unsupported(avals, lowering_unsupported(cuda))
    if call.implementation is None and is_partitioned(ctx):
        reason = "outside shard_map, XLA cannot split a launch among devices"
    if reason is not None and call.implementation in ("pallas", "interpret") and not call.kernel.is_optional:
        raise NotImplementedError(
            f"{call.kernel.name} cannot run with implementation={call.implementation!r}: {reason}. "
            "With implementation=None it falls back to XLA."
        )
    function: Callable[..., Any] = call.run_twin
    if reason is None and avals[1].size:
        function = functools.partial(_launch, call)
    inner = ctx.replace(avals_in=avals)
    results = mlir.lower_fun(function)(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    return results


def _launch(call: Call, *operands: Any) -> list[jax.Array]:
    pallas = functools.partial(call.kernel.pallas, interpret=call.implementation == "interpret")
    # XLA would fold a slice of any operand, or an update by any result, into the launch. It then hands Mosaic
    # addresses that are not aligned, and in a loop it forgets that the kernel writes in place.
    return lax.optimization_barrier(call.run(pallas, *lax.optimization_barrier(operands)))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def twin(chosen: dict[int, Any]) -> list[jax.Array]:
        return call.run_twin(*(chosen.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(twin, ({i: primals[i] for i in moving},), (moving,))


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    kernel, end_of_rows = call.kernel, 2 + call.row_count
    seated = call.seat_axis is not None and axis.name == call.seat_axis
    if seated:
        call = dataclasses.replace(call, seat_axis=None)
    if all(dim is None for dim in dims):
        results = kernel.primitive.bind(*operands, call=call)
        return results, [None] * len(results)
    if axis.explicit_mesh_axis and not seated:
        results = _on_each_device(call, axis.explicit_mesh_axis, operands, dims)
        return results, [0] * len(results)
    front = lambda i: batching.bdim_at_front(operands[i], dims[i], axis.size)
    one_ring = dims[0] is None and (seated or not kernel.writes)
    if one_ring:
        call = dataclasses.replace(call, in_order=False)
    ring = operands[0] if one_ring else front(0)
    lanes, *rows = map(front, range(1, end_of_rows))
    shared = operands[end_of_rows:]
    if any(dim is not None for dim in dims[end_of_rows:]):
        own = {i - end_of_rows: front(i) for i in range(end_of_rows, len(dims)) if dims[i] is not None}
        ring, out = _with_own_tables(call, one_ring, ring, lanes, rows, shared, own)
    elif one_ring:
        ring, out = call.bind(ring, lanes, *rows, *shared)
    else:
        lanes = nested_lanes(_row_numbers(lanes), lanes, math.prod(ring.shape[1 : 1 + call.lane_axes]))
        ring, out = dataclasses.replace(call, lane_axes=call.lane_axes + 1).bind(ring, lanes, *rows, *shared)
    return call.listed(ring, out), call.listed(None if one_ring else 0, jax.tree.map(lambda _: 0, out))


def _on_each_device(call: Call, names: Any, operands: Sequence[Any], dims: Sequence[int | None]) -> Any:
    """Batches along an explicitly sharded axis: each device launches for its own lanes."""
    mesh = next(jax.typeof(x).sharding.mesh for x, dim in zip(operands, dims) if dim is not None)
    specs = tuple(jax.P() if dim is None else jax.P(*[None] * dim, names) for dim in dims)
    local = jax.vmap(lambda *xs: call.listed(*call.bind(*xs)), tuple(dims))
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=jax.P(names), axis_names=set(names))(
        *operands
    )


def _row_numbers(x: jax.Array) -> Any:
    """`0, 1, ...` along the first axis of `x`: a constant where possible, which XLA folds at compile time."""
    arange = np.arange if isinstance(x.shape[0], int) else jnp.arange
    return arange(x.shape[0], dtype=np.int32).reshape(x.shape[0], *[1] * (x.ndim - 1))


def _with_own_tables(
    call: Call,
    one_ring: bool,
    ring: jax.Array,
    lanes: jax.Array,
    rows: Sequence[jax.Array],
    shared: Sequence[jax.Array],
    own: dict[int, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """Batches a call whose elements differ in a `shared` operand, which one launch cannot express.

    The twin is vectorised. A kernel that was asked for by name is launched once for each element.
    """

    def element(call: Call, ring: Any, lanes: Any, rows: Any, own: Any) -> tuple[jax.Array, jax.Array]:
        operands = (ring, lanes, *rows, *(own.get(i, x) for i, x in enumerate(shared)))
        if call.implementation in ("pallas", "interpret"):
            return call.bind(*operands)
        return call.paired(ring, call.run_twin(*operands))

    def each(function: Callable[..., Any], *xs: Any) -> Any:
        if call.implementation in ("pallas", "interpret"):
            return lax.map(lambda x: function(*x), xs)
        return jax.vmap(function)(*xs)

    if not one_ring:
        return each(functools.partial(element, call), ring, lanes, rows, own)
    if not call.kernel.writes:
        return ring, each(lambda *xs: element(call, ring, *xs)[1], lanes, rows, own)
    flat = ring.reshape(-1, *ring.shape[call.lane_axes :])
    flat, mine = lax.optimization_barrier((flat, flat[jnp.maximum(lanes, 0)]))
    local = jnp.where(lanes < 0, -1, np.arange(lanes[0].size, dtype=np.int32).reshape(1, *lanes.shape[1:]))
    apart = functools.partial(element, dataclasses.replace(call, lane_axes=lanes.ndim - 1))
    mine, out = each(apart, mine, local, rows, own)
    return flat.at[jnp.where(lanes < 0, len(flat), lanes)].set(
        mine, mode="drop", unique_indices=True
    ).reshape(ring.shape), out
