"""The kernel and its twin against float64 NumPy: interpreted and lowered anywhere, and run on a Hopper."""

import dataclasses

import jax
import numpy as np
import pytest
from attention.ring_cases import Case, check, turn
from hypothesis import given, settings
from hypothesis import strategies as st

import jpulse

MIMI = Case(2, 249, dtype="float32", precision=None)
NEMOTRON = Case(14, 5, block=14, dim=128, positions="both")

# Between them: each dtype and precision, one panel and several, whole and ragged widths, and every option.
CASES = [
    MIMI,
    NEMOTRON,
    Case(3, 300, heads=4, dim=40, dtype="float16", bias=True, positions="keys"),
    Case(4, 2, right=1, block=2, lag=3, phase=1, dim=80, dtype="float32", bias=True),
]

SWEEP = [
    *CASES,
    *(
        Case(
            pulse,
            17 * pulse - 16,
            dim=(64, 128)[pulse % 2],
            dtype=("float32", "bfloat16", "float16")[pulse % 3],
        )
        for pulse in range(1, 17)
    ),
    *(Case(pulse, 70 // pulse, block=pulse, dim=128, positions="both") for pulse in (1, 2, 7)),
    *(Case(16, left, block=16, dim=128) for left in (7, 15)),
    dataclasses.replace(MIMI, precision="highest"),
    dataclasses.replace(MIMI, dtype="bfloat16"),
    dataclasses.replace(NEMOTRON, dtype="float32"),
    Case(1, 0),
    Case(5, 6, right=-2, dim=8),
    Case(8, 1023, heads=8, kv_heads=1, dim=96, bias=True),
    Case(4, 4095, dtype="float16"),
    Case(64, 100, dtype="float32", dim=32),
    Case(2, 40, dim=256, heads=4, positions="keys"),
]


@pytest.mark.parametrize("implementation", ["xla", "interpret"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_reference(case, implementation):
    check(case, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("case", SWEEP, ids=str)
def test_matches_the_reference_on_the_gpu(case):
    seats = np.random.default_rng(0).permutation(np.arange(-4, 60)).clip(-1)[:48]
    check(case, "pallas", seats=tuple(seats), lanes=60, steps=3)


@st.composite
def windows(draw):
    block, right = draw(st.integers(1, 3)), draw(st.integers(-2, 2))
    phase, kv_heads = draw(st.integers(0, block - 1)), draw(st.integers(1, 2))
    return Case(
        pulse=block * draw(st.integers(1, 3)),
        left=draw(st.integers(max(-right, 0), 40)),
        right=right,
        block=block,
        lag=max(right * block + phase, 0) + draw(st.integers(0, 2)),
        phase=phase,
        heads=kv_heads * draw(st.integers(1, 2)),
        kv_heads=kv_heads,
        dim=8,
        dtype="float32",
        bias=draw(st.booleans()),
        positions=draw(st.sampled_from([None, "keys", "both"])),
    )


@settings(max_examples=6)
@given(windows(), st.sampled_from([3, 8]), st.integers(0, 99))
def test_twin_on_any_window(case, value_dim, seed):
    check(dataclasses.replace(case, value_dim=value_dim), "xla", seed=seed)


@settings(max_examples=2)
@given(windows(), st.integers(0, 99))
def test_interpreted_kernel_on_any_window(case, seed):
    check(case, "interpret", seats=(1, 0, 2), lanes=3, steps=1, seed=seed)


def lowered_for_cuda(case, implementation, seats=7):
    pool, rng, limits = turn(case, implementation, seats), np.random.default_rng(0), np.zeros(seats, np.int32)
    operands = np.zeros((seats, 2), np.uint32), limits, limits, *case.frames(rng, seats, case.pulse)
    traced = jax.jit(pool.step, donate_argnums=0).trace(
        jax.eval_shape(pool.init), *operands, case.tables(rng)
    )
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("case", [*CASES, Case(1, 0, dim=8), Case(16, 15, block=16, dim=128)], ids=str)
def test_is_one_launch_in_place_with_nothing_moved_around_it(case):
    text = lowered_for_cuda(case, None)
    (call,) = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    assert call.count("#stablehlo.output_operand_alias") == 1
    assert not any(f"stablehlo.{op}" in text for op in ("while", "gather", "scatter", "transpose", "pad"))


def test_lowers_with_64_bit_types_enabled():
    with jax.enable_x64():
        assert "custom_call @mosaic_gpu" in lowered_for_cuda(CASES[2], "pallas")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(2, 9, dim=20), "multiples of 8"),
        (Case(2, 9, value_dim=32), "one width"),
        (Case(40, 9, heads=4), "64 queries"),
        (Case(2, 2000, positions="keys"), "shared memory"),
        (Case(2, 9, dtype="float32", precision="BF16_BF16_F32_X6"), "precision"),
    ],
    ids=str,
)
def test_other_shapes_fall_back_unless_the_kernel_was_asked_for(case, reason):
    assert "mosaic_gpu" not in lowered_for_cuda(case, None)
    with pytest.raises(NotImplementedError, match=reason):
        lowered_for_cuda(case, "pallas")


def test_the_default_leaves_many_tiny_windows_to_xla():
    assert "mosaic_gpu" not in lowered_for_cuda(Case(1, 3, dim=8), None, seats=5000)
    assert "mosaic_gpu" in lowered_for_cuda(Case(1, 3, dim=8), "pallas", seats=5000)


@pytest.mark.parametrize("seats", [3, 300])
def test_the_default_leaves_a_few_long_windows_to_xla(seats):
    assert ("mosaic_gpu" in lowered_for_cuda(Case(1, 4095, dim=64), None, seats=seats)) == (seats > 3)


def test_explain_gives_the_reason():
    q, k = (jax.ShapeDtypeStruct((2, 1, 64), dtype) for dtype in ("float32", "bfloat16"))
    op = jpulse.RingAttention(9, implementation="interpret")
    assert op.explain(k, k, k) == "interpret"
    assert "one dtype, not bfloat16 and float32" in op.explain(q, k, k)
