"""Each kernel and its twin against NumPy in float64, with lanes at different positions and an empty seat.

Without a GPU a kernel is lowered for CUDA and run in the interpreter. On an H100 the same cases, and a wider
sweep, run for real.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.stream_reference import clock_at, delayed, draw, ring_products, scan

import jpulse
from jpulse.pallas import copy_kernel
from jpulse.pallas.delay import DELAY
from jpulse.pallas.gather import GATHER
from jpulse.pallas.ring_gemm import RING_GEMM

F32, BF16, F16, I32 = map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32))
ON_GPU = pytest.param("pallas", marks=pytest.mark.gpu)
every_implementation = pytest.mark.parametrize("implementation", ["xla", "interpret", ON_GPU])
SEATING = np.array([2, -1, 0], np.int32)  # Of four lanes.


def run(kernel, implementation, ring, rows, lanes=SEATING, **static):
    if implementation == "xla":
        return jax.device_get(jax.jit(functools.partial(kernel.twin, **static))(ring, lanes, rows, ()))
    assert kernel.unsupported(ring, lanes, rows, (), **static) is None
    launch = lambda interpret: jax.jit(functools.partial(kernel.pallas, interpret=interpret, **static))
    if implementation == "interpret":
        launch(False).trace(ring, lanes, rows, ()).lower(lowering_platforms=("cuda",))
    return jax.device_get(launch(implementation == "interpret")(ring, lanes, rows, ()))


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{expected.dtype.itemsize}"
    np.testing.assert_array_equal(np.asarray(actual).view(bits), expected.view(bits))


def check_ring_gemm(implementation, contracted, m, slots, u, width, dtype, precision="highest", channels=1):
    window, head = slots * u, np.array([slots - 1, 0, slots // 2], np.int32)
    ring = draw((4, channels, window, width), dtype)
    a = draw((3, channels, m, window if contracted else width), dtype, seed=1)
    slot = draw((3, channels, u, width), dtype, seed=2)
    expected = np.zeros((3, channels, m, width if contracted else window))
    ring[[1, 3]] = ring[2, :, head[0] * u :] = ring[0, :, head[2] * u : (head[2] + 1) * u] = np.nan
    expected_ring = ring.copy()
    for seat in (0, 2):
        own = expected_ring[SEATING[seat]]
        own[:, head[seat] * u : (head[seat] + 1) * u] = slot[seat]
        frames = np.roll(own, -(head[seat] + 1) * u, 1).astype(np.float64)
        expected[seat] = a[seat].astype(np.float64) @ (frames if contracted else frames.mT)

    rows = head, a, slot.mT if contracted else slot
    new_ring, y = run(RING_GEMM, implementation, ring, rows, contracted=contracted, precision=precision)
    assert_same_bits(new_ring, expected_ring)
    assert y.dtype == dtype
    # One rounding of the result, and the error of a float32 sum, or of TF32 products where they are allowed.
    noise = (3e-6 if dtype != F32 or precision == "highest" else 3e-3) * a.shape[-1] ** 0.5
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=float(jnp.finfo(dtype).eps), atol=noise)


both_rings = pytest.mark.parametrize("contracted", [False, True], ids=["rows", "contracted"])


@every_implementation
@both_rings
@pytest.mark.parametrize(
    "case",
    [
        (2, 125, 2, 64, BF16, None, 2),
        (14, 6, 14, 128, F16),
        (5, 83, 3, 128, F32),
        (1, 63, 1, 40, F32, None),
        (1, 1, 1, 8, BF16),
        (1, 7, 3, 24, F16),
        (20, 7, 40, 64, BF16),
    ],
    ids=str,
)
def test_ring_gemm(implementation, contracted, case):
    check_ring_gemm(implementation, contracted, *case)


@pytest.mark.gpu
@both_rings
@pytest.mark.parametrize("pulse", range(1, 17))
def test_ring_gemm_at_every_pulse(contracted, pulse):
    slots = (256 if pulse % 4 < 2 else 70 + pulse) // pulse
    width, dtype = (64, 128)[pulse % 2], (F32, BF16, F16)[pulse % 3]
    check_ring_gemm("pallas", contracted, pulse, slots, pulse, width, dtype, channels=50)


@pytest.mark.gpu
@both_rings
@pytest.mark.parametrize(
    "case", [(64, 4, 32, 192, BF16), (4, 1024, 4, 80, F16), (3, 341, 3, 96, F32)], ids=str
)
def test_ring_gemm_at_its_limits(contracted, case):
    check_ring_gemm("pallas", contracted, *case, channels=3)


@both_rings
def test_real_shapes_reach_the_ring_gemm_kernel(contracted):
    shaped = jax.ShapeDtypeStruct
    for dtype in (F32, BF16, F16):
        for width in (64, 128):
            for pulse in range(1, 17):
                for window in range(pulse, 257, pulse):
                    ring, a = shaped((1, window, width), dtype), shaped((1, pulse, 1), dtype)
                    slot = shaped((1, width, pulse) if contracted else (1, pulse, width), dtype)
                    static = {"contracted": contracted, "precision": "highest"}
                    assert RING_GEMM.unsupported(ring, None, (None, a, slot), (), **static) is None


@every_implementation
def test_an_infinite_float32_stays_infinite(implementation):
    op, slot = jpulse.RingGemm(2, implementation=implementation), np.ones((1, 8), np.float32)
    slot[0, 3] = -np.inf
    _, y = op.step(op.init(slot), np.ones((1, 8), np.float32), slot)
    np.testing.assert_array_equal(y, [[0, -np.inf]])


def check_delay(implementation, chunk, axis, lags, frames, dtype):
    pulse = chunk[axis]
    slots = -(-max(lags) // pulse) + 1
    ring, x = draw((4, slots, *chunk), dtype), draw((3, *chunk), dtype, seed=1)
    head = np.array([slots - 1, 0, slots // 2], np.int32)
    expected_ring = ring.copy()
    expected = np.zeros((3, len(lags), *chunk[:axis], frames, *chunk[axis + 1 :]), dtype)
    for seat in (0, 2):
        own = expected_ring[SEATING[seat]]
        own[head[seat]] = x[seat]
        joined = np.concatenate(np.roll(own, -head[seat] - 1, 0), axis)
        expected[seat] = [joined.take((slots - 1) * pulse - lag + np.arange(frames), axis) for lag in lags]

    new_ring, y = run(DELAY, implementation, ring, (head, x), axis=axis, lags=lags, frames=frames)
    assert_same_bits(new_ring, expected_ring)
    assert_same_bits(y, expected)


@every_implementation
@pytest.mark.parametrize(
    "case",
    [
        ((4, 512), 0, (12,), 4, BF16),
        ((3, 80), 0, (10,), 12, F32),
        ((2, 2, 3), 1, (5, 2, 0), 2, F16),
        ((1,), 0, (3,), 2, I32),
    ],
    ids=str,
)
def test_delay(implementation, case):
    check_delay(implementation, *case)


@pytest.mark.gpu
@pytest.mark.parametrize("pulse", range(1, 17))
def test_delay_at_every_pulse(pulse):
    channels, dtype = (64, 128, 80, 1024, 257)[pulse % 5], (F32, BF16, F16)[pulse % 3]
    check_delay("pallas", (pulse, channels), 0, (250,), pulse + (0, 250, 70, 1)[pulse % 4], dtype)


def check_gather(implementation, data, axis, count, dtype):
    size = data[axis]
    bits = np.random.default_rng(0).integers(0, 2 ** (8 * dtype.itemsize), (2, *data))
    tables = bits.astype(f"u{dtype.itemsize}").view(dtype)
    if implementation == "interpret" and dtype == BF16:  # The interpreter selects bfloat16 through float32.
        tables = draw(tables.shape, dtype)
    indices = np.random.default_rng(1).integers(-size, size, (3, count)).astype(np.int32)
    lanes = np.array([1, 0, 1], np.int32)
    expected = np.stack([tables[lane].take(row, axis) for lane, row in zip(lanes, indices)])
    indices[:, -1] = size, -size - 1, -(2**31)
    np.moveaxis(expected, 1 + axis, 0)[-1] = np.iinfo(dtype).min if dtype == I32 else np.nan

    _, out = run(GATHER, implementation, tables, (indices,), lanes, axis=axis)
    assert_same_bits(out.take(range(count - 1), 1 + axis), expected.take(range(count - 1), 1 + axis))
    np.testing.assert_array_equal(*(x.take(-1, 1 + axis).astype(np.float64) for x in (out, expected)))


@every_implementation
@pytest.mark.parametrize(
    "case",
    [((9, 640), 0, 4, BF16), ((2, 5, 3, 8), 1, 3, F32), ((7,), 0, 3, I32), ((5, 1025), 0, 2, F16)],
    ids=str,
)
def test_gather(implementation, case):
    check_gather(implementation, *case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [(64, F32), (80, F16), (128, BF16), (257, F32), (1024, BF16)], ids=str)
def test_gather_of_many_rows(case):
    check_gather("pallas", (1000, case[0]), 0, 7001, case[1])


def test_a_block_with_several_tiles(monkeypatch):
    monkeypatch.setattr(copy_kernel, "_ENOUGH_BLOCKS", 4)
    check_gather("interpret", (6, 160), 0, 3, F32)


@pytest.mark.gpu
def test_addresses_past_32_bits():
    @jax.jit
    def last_lane(x):
        ring, lanes = jnp.zeros((3, 2**20, *x.shape[1:]), x.dtype), jnp.array([2])
        static = {"interpret": False, "axis": 0}
        ring, _ = DELAY.pallas(ring, lanes, (jnp.array([2**20 - 1]), x), (), lags=(2,), frames=2, **static)
        return ring[-1, -1], GATHER.pallas(ring, lanes, (jnp.array([-1]),), (), **static)[1][0]

    x = draw((1, 2, 1024), BF16)
    for found in last_lane(x):
        assert_same_bits(found, x[0])


@pytest.mark.parametrize("implementation", ["interpret", ON_GPU])
class TestThroughThePublicOps:
    @pytest.mark.parametrize(("delay", "overlap"), [(0, 0), (1, 2), (9, 1)])
    def test_delay_of_any_length(self, implementation, delay, overlap):
        op, xs = jpulse.Delay(delay, overlap, 1, implementation), draw((8, 2, 2, 4))
        state = op.init(xs[0])
        assert state.buffer.shape == jpulse.Delay(delay, overlap, 1).init(xs[0]).buffer.shape
        assert_same_bits(scan(op, state, xs)[1], delayed(xs, delay, overlap, 1))

    def test_ring_gemm_with_lanes_at_different_positions(self, implementation):
        op, a, slots = (
            jpulse.RingGemm(3, "contracted", implementation),
            draw((4, 2, 1, 6)),
            draw((4, 2, 8, 2)),
        )
        state = jax.vmap(op.init)(slots[0])._replace(clock=jnp.stack([clock_at(0), clock_at(2**32 - 2)]))
        _, y = jax.jit(jax.vmap(lambda state, *xs: scan(op, state, *xs), (0, 1, 1), (0, 1)))(state, a, slots)
        np.testing.assert_allclose(y, ring_products(a, slots, 3, "contracted"), atol=1e-5)


def steps():
    x, a = jnp.ones((4, 64), BF16), jnp.ones((4, 32), BF16)
    delay, rows = jpulse.Delay(100, implementation="pallas"), jpulse.RingGemm(8, implementation="pallas")
    contracted = jpulse.RingGemm(8, "contracted", "pallas")
    yield pytest.param(delay.step, (delay.init(x), x), 1, id="delay")
    yield pytest.param(rows.step, (rows.init(x), x, x), 1, id="rows")
    yield pytest.param(contracted.step, (contracted.init(x.T), a, x.T), 1, id="contracted")
    yield pytest.param(
        functools.partial(jpulse.gather, implementation="pallas"), (x, jnp.arange(3)), 0, id="gather"
    )


@pytest.mark.parametrize(("step", "args", "rings"), list(steps()))
def test_nested_vmaps_are_one_launch_in_place(step, args, rings):
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, 3, *x.shape), x.dtype), args)
    text = jax.jit(jax.vmap(jax.vmap(step))).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    (call,) = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    assert call.count("#stablehlo.output_operand_alias") == rings
    assert not any(f"stablehlo.{op}" in text for op in ("while", "gather", "scatter"))


@pytest.mark.parametrize("lanes", [1, 4096])
def test_the_default_is_the_kernel_for_many_lanes_and_xla_for_one(lanes):
    x, delay, gemm = jnp.ones((16, 128), BF16), jpulse.Delay(100, 50), jpulse.RingGemm(8)
    for step, *args in [
        (delay.step, delay.init(x), x),
        (gemm.step, gemm.init(x), x, x),
        (jpulse.gather, x, jnp.arange(3)),
    ]:
        args = jax.tree.map(lambda x: jax.ShapeDtypeStruct((lanes, *x.shape), x.dtype), args)
        text = jax.jit(jax.vmap(step)).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
        assert ("mosaic_gpu" in text) == (lanes > 1)


@pytest.mark.parametrize(
    ("slot", "a", "reason"),
    [
        (np.ones((1, 7), F32), np.ones((1, 7), F32), "multiples of 16 bytes"),
        (np.ones((1, 8), I32), np.ones((1, 8), I32), "not int32"),
        (np.ones((1, 8), F16), np.ones((1, 8), F32), "one dtype"),
        (np.ones((1, 8), F32), np.ones((65, 8), F32), "up to 64 rows"),
    ],
)
@jax.numpy_dtype_promotion("standard")
def test_a_named_kernel_fails_aloud_and_the_default_falls_back(slot, a, reason):
    def lower(implementation):
        op = jpulse.RingGemm(4, implementation=implementation)
        return jax.jit(op.step).trace(op.init(slot), a, slot).lower(lowering_platforms=("cuda",))

    with pytest.raises(NotImplementedError, match=reason):
        lower("pallas")
    assert "mosaic_gpu" not in lower(None).as_text()
