import itertools
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from lanes.toy_kernel import SLOTS, WIDTH, reference, window_sum

from jpulse.pallas.primitive import Kernel


def op(implementation=None):
    return lambda ring, head, x, gain: window_sum(ring, (head, x), (gain,), implementation=implementation)


def operands(*batches, width=WIDTH, dtype=np.float32):
    rng = np.random.default_rng(0)
    ring, head, x, gain = batches or [()] * 4
    draw = lambda *shape: jnp.asarray(rng.normal(size=shape), dtype)
    heads = jnp.asarray(rng.integers(SLOTS, size=head), jnp.int32)
    return draw(*ring, SLOTS, width), heads, draw(*x, width), draw(*gain, width)


def assert_same(a, b):
    chex.assert_trees_all_close(a, b, atol=1e-4, rtol=1e-5)


def launches(f, *args):
    text = jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return text.count("custom_call @mosaic_gpu")


@pytest.mark.parametrize("axes", list(itertools.product([0, None], repeat=4))[:-1])
def test_vmap_over_any_operands(axes):
    args = operands(*[() if axis is None else (3,) for axis in axes])
    assert_same(jax.jit(jax.vmap(op(), axes))(*args), jax.jit(jax.vmap(reference, axes))(*args))


@pytest.mark.parametrize("implementation", [None, "interpret"])
@pytest.mark.parametrize("gain_axis", [None, 0])
def test_nested_vmaps(implementation, gain_axis):
    nest = lambda f: jax.vmap(jax.vmap(f, (0, 0, 0, None)), (1, None, 0, gain_axis))
    args = operands((3, 2), (3,), (2, 3), () if gain_axis is None else (2,))
    assert_same(jax.jit(nest(op(implementation)))(*args), nest(reference)(*args))


def test_nested_vmaps_are_one_launch():
    axes = (0, 0, 0, None)
    assert launches(jax.vmap(jax.vmap(op(), axes), axes), *operands((2, 3), (2, 3), (2, 3), ())) == 1


@pytest.mark.parametrize("implementation", [None, "interpret"])
def test_eager_and_with_jit_disabled(implementation):
    args = operands()
    assert_same(op(implementation)(*args), reference(*args))
    with jax.disable_jit():
        assert_same(op(implementation)(*args), reference(*args))


@pytest.mark.parametrize("implementation", [None, "interpret"])
def test_gradient_of_a_scan_under_vmap(implementation):
    def gradients(f):
        def loss(ring, head, x, gain):
            body = lambda ring, i: f(ring, (head + i) % SLOTS, x * i.astype(x.dtype), gain)
            return (jax.lax.scan(body, ring, jnp.arange(3))[1] ** 2).mean()

        total = lambda *args: jax.vmap(loss, (0, 0, 0, None))(*args).sum()
        return jax.jit(jax.grad(total, (0, 2, 3)))(*operands((2,), (2,), (2,), ()))

    assert_same(gradients(op(implementation)), gradients(reference))


@jax.numpy_dtype_promotion("standard")
def test_integer_ring_under_jvp():
    ring, head, x, gain = operands()
    ring, x = (ring * 9).astype(jnp.int32), (x * 9).astype(jnp.int32)
    tangent = lambda f: jax.jvp(lambda gain: f(ring, head, x, gain), (gain,), (gain,))[1][1]
    assert_same(tangent(op()), tangent(reference))


def test_shard_map():
    mesh = jax.sharding.Mesh(jax.devices(), "lanes")
    specs, axes, batch = (P("lanes"),) * 3 + (P(),), (0, 0, 0, None), (2 * mesh.size,)
    sharded = jax.shard_map(jax.vmap(op(), axes), mesh=mesh, in_specs=specs, out_specs=P("lanes"))
    args = operands(batch, batch, batch, ())
    gradient = lambda f: jax.jit(jax.grad(lambda gain: f(*args[:3], gain)[1].sum()))(args[3])
    assert_same(jax.jit(sharded)(*args), jax.vmap(reference, axes)(*args))
    assert_same(gradient(sharded), gradient(jax.vmap(reference, axes)))
    assert launches(sharded, *args) == 1


def test_a_table_is_shared_without_a_copy():
    def twin(table, lanes, rows, shared):
        assert len(table) == 1
        return table, table[lanes, rows[0]]

    lookup = Kernel("lookup", twin, twin, lambda *_: "no kernel", lambda *_: None, writes=False)
    table, indices = jnp.arange(10.0) * 2, jnp.array([[3, 1], [4, 9]])
    assert_same(jax.vmap(jax.vmap(lambda i: lookup(table, (i,))[1]))(indices), 2.0 * np.asarray(indices))


def test_the_default_falls_back_and_a_named_choice_fails_aloud():
    narrow, half = operands(width=8), operands(dtype=np.float16)
    assert [launches(op(), *args) for args in (operands(), narrow, half)] == [1, 0, 0]
    assert launches(op("pallas"), *half) == 1
    assert launches(op("xla"), *operands()) == 0
    with pytest.raises(NotImplementedError, match="another ring shape"):
        launches(op("pallas"), *narrow)
    traced = jax.jit(op("pallas")).trace(*operands())
    with pytest.raises(NotImplementedError, match="Hopper"):
        traced.lower(lowering_platforms=("cpu",))


def test_other_gpus_get_xla(monkeypatch):
    ampere = types.SimpleNamespace(compute_capability="8.0", device_kind="NVIDIA A100")
    ring, head, x, gain = args = operands()
    monkeypatch.setattr(jax, "local_devices", lambda **_: [ampere])
    jax.clear_caches()
    assert launches(op(), *args) == 0
    assert "A100" in window_sum.explain(ring, (head, x), (gain,))
    with pytest.raises(NotImplementedError, match="A100"):
        launches(op("pallas"), *args)
    jax.clear_caches()


@pytest.mark.parametrize("implementation", ["triton", "XLA", True, ["xla"]])
def test_unknown_implementation(implementation):
    with pytest.raises(ValueError, match="implementation must be"):
        op(implementation)(*operands())
