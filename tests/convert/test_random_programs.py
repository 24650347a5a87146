"""Any program's stream is equal, refused or stopped. JPULSE_PROGRAMS=first:stop chooses the seeds."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert.programs import LATE, Draw

import jpulse

SEEDS = range(*map(int, os.environ.get("JPULSE_PROGRAMS", "0:60").split(":")))
# XLA would otherwise drop a cast to 16 bits in one program, and keep it in another.
jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


def in_steps(stream, pulse, length, frames, counts=None):
    """From a signal, the joined `Chunk` of single steps, or of steps that take `counts` pulses in turn."""
    out = stream.outputs
    steps = max(length // pulse + 1, -(-(out.delay + frames) // out.pulse))
    width, each = (1, [1] * steps) if counts is None else (max(counts), np.resize(counts, 2 * steps + 4))
    starts = (np.cumsum(each) - each).astype(np.int32) * pulse
    taken = np.concatenate([np.arange(width * out.pulse) < n * out.pulse for n in each]).nonzero()[0]

    def run(x):
        x = jnp.pad(x, ((0, starts[-1] + width * pulse), (0, 0)), constant_values=np.nan)

        def step(state, turn):
            start, count = turn
            chunk = jax.lax.dynamic_slice_in_dim(x, start, width * pulse)
            options = {} if counts is None else {"pulses": count}
            return stream.step(state, chunk, length=jnp.clip(length - start, 0, width * pulse), **options)

        state, (data, valid) = jax.lax.scan(step, stream.init(), (starts, np.array(each, np.int32)))
        return data.reshape(-1, 2)[taken], valid.reshape(-1)[taken], stream.done(state), stream.failed(state)

    return run


def assert_close(got, function, x):
    """Where rounding could tip a comparison or a cast, a nudge to the input shows it, and more is allowed."""
    want = np.asarray(function(x))[: len(got)]
    rng, finite = np.random.default_rng(0), np.isfinite(want)
    nudges = [sign * 2e-5 * rng.normal(size=x.shape).astype("f") for _ in range(3) for sign in (1, -1)]
    with np.errstate(invalid="ignore"):
        doubt = np.max([np.abs(np.asarray(function(x + nudge))[: len(got)] - want) for nudge in nudges], 0)
        allowed = 2e-3 * (1 + np.abs(want)) + 3 * np.nan_to_num(doubt, nan=np.inf)
        wrong = finite & ~(np.abs(got - want) <= allowed)
    assert not wrong.any(), f"frames {wrong.any(1).nonzero()[0][:5]}: {got[wrong][:5]}, not {want[wrong][:5]}"


def outcome(seed):
    draw = Draw(seed)
    program, rng = draw.program(), draw.rng
    pulse, length = int(rng.choice([1, 2, 6, 12])), int(rng.integers(1, rng.choice([8, 70])))
    length = LATE + 200 + length if draw.is_late and rng.random() < 0.7 else length
    mode = rng.choice(["single", "single", "mixed", "gradient of steps", "gradient of run"])
    print(f"pulse {pulse}, length {length}, {mode}:", *draw.names)
    try:
        jax.eval_shape(program, np.zeros((LATE + 300, 2), "f"))
    except (TypeError, ValueError, IndexError):
        return "no program"
    try:
        stream = jpulse.pulsify(program, jpulse.Pulse((pulse, 2)))
    except jpulse.NotStreamable:
        return "refused"

    x, whole = rng.normal(size=(length, 2)).astype("f"), jit(program)
    try:
        frames = len(whole.eval_shape(x))
    except (TypeError, ValueError, IndexError):
        return "no result"
    streamed = in_steps(stream, pulse, length, frames, [3, 0, 5, 1] if mode == "mixed" else None)
    data, valid, done, failed = map(np.asarray, jit(streamed)(x))
    assert done and not data[~valid].any()
    np.testing.assert_array_equal(valid.nonzero()[0], stream.outputs.delay + np.arange(valid.sum()))
    if length < stream.min_length:  # Until the end came, it was right for any signal that is long enough.
        x = np.concatenate([x, rng.normal(size=(stream.min_length - length, 2)).astype("f")])
    assert failed or (valid.sum() == frames and length >= stream.min_length)
    assert_close(data[valid], whole, x)
    if failed or not mode.startswith("gradient"):
        return "stopped" if failed else "equal"

    direction = rng.normal(size=(frames, 2)).astype("f")
    gradient = lambda function: jit(jax.grad(lambda x: jnp.vdot(function(x), direction)))
    try:
        (expected := gradient(program))(x)
    except (ValueError, NotImplementedError):
        return "equal"
    try:
        got = gradient(stream.run if mode.endswith("run") else lambda x: streamed(x)[0][valid])(x)
    except (NotImplementedError, jpulse.NotStreamable):
        return "gradient refused"
    if np.isfinite(whole(x)).all():
        assert_close(np.asarray(got), expected, x)
    return "equal with gradient"


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_is_equal_refused_or_stopped(seed):
    print(outcome(seed))
