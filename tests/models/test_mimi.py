import json
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models.mimi_reference import AUDIO_STEP, LATENT_STEP, LONG, REFERENCE, SHORT, speech

import jpulse
from jpulse.models import mimi


@pytest.fixture(scope="module")
def params():
    with warnings.catch_warnings(action="error", category=UserWarning):  # Every published setting is known.
        return mimi.load()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, strict=True)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("samples", [LONG, SHORT, 1])
def test_equals_transformers(params, samples):
    with np.load(REFERENCE) as arrays:
        latents, codes, audio = (arrays[f"{name}_{samples}"] for name in ("latents", "codes", "audio"))
    assert_close(mimi.latents(params, speech(samples)).ravel()[::LATENT_STEP], latents)
    assert_close(mimi.decode(params, codes)[::AUDIO_STEP], audio)
    # A code may flip at a near-tie, and take the later codes of its frame along.
    assert np.mean(mimi.encode(params, speech(samples), codes.shape[1]) == np.int32(codes)) > 0.9


@pytest.mark.slow
def test_a_stream_equals_the_whole_signal(params):
    def codec(params, audio):
        latents = mimi.latents(params, audio)
        codes = mimi.quantize(params, latents)
        return latents, codes, mimi.decode(params, codes)

    stream = jpulse.pulsify(codec, params, jpulse.Pulse((mimi.FRAME,)))
    assert [output.delay for output in stream.outputs] == [0, 0, 0]
    pool = jpulse.Pool(stream, params, lanes=1)
    for samples in (LONG, SHORT, 1):
        with pool.open() as handle:
            handle.write(speech(samples))
            handle.end()
            while pool.turn():
                pass
            latents, codes, audio = handle.read()
        assert_close(latents, mimi.latents(params, speech(samples)))
        assert_close(audio, mimi.decode(params, codes))
        assert np.mean(codes == mimi.encode(params, speech(samples))) > 0.9


def test_bfloat16_stays_close(params):
    narrow = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), params)
    latents, codes = mimi.latents(narrow, speech(SHORT)), mimi.encode(params, speech(SHORT), 32)
    audio = mimi.decode(narrow, codes)
    assert latents.dtype == audio.dtype == jnp.bfloat16
    assert relative_error(latents, mimi.latents(params, speech(SHORT))) < 0.05
    assert relative_error(audio, mimi.decode(params, codes)) < 0.05
    assert mimi.quantize(narrow, latents, 1).tolist() == codes[:, :1].tolist()


def test_random_params_stand_in_for_the_real_ones(params):
    random = mimi.random_params(jax.random.key(0))
    assert jax.tree.map(jax.typeof, random) == jax.tree.map(jax.typeof, params)
    audio = mimi.decode(random, mimi.encode(random, speech(SHORT), 32))
    assert 0.01 < audio.std() < 10


@pytest.mark.parametrize("audio", [np.zeros((9, 2)), np.zeros(0), np.zeros(9, np.int16)])
def test_refuses_other_audio(params, audio):
    with pytest.raises(ValueError, match="one channel of floats"):
        mimi.encode(params, audio)


@pytest.mark.parametrize("codebooks", [0, 33])
def test_refuses_other_numbers_of_codebooks(params, codebooks):
    with pytest.raises(ValueError, match="1 to 32 codebooks"):
        mimi.encode(params, speech(1), codebooks)


@pytest.mark.parametrize("codes", [[1, 2], [[0.0]], [[0] * 33], [[]], [[2048]], [[-1]], [[2**32]]])
def test_refuses_other_codes(params, codes):
    with pytest.raises(ValueError, match="Mimi's codes"):
        mimi.decode(params, codes)


@pytest.mark.parametrize(
    "change",
    [
        {"sliding_window": 100},
        {"sliding_window": None},
        {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": None},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"frame_rate": 25},
        {"_frame_rate": 25},
        {"is_causal": False},
        {"use_streaming": True},
        {"quantization_config": {"quant_method": "fp8"}},
    ],
    ids=str,
)
def test_refuses_other_settings(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mimi"} | change))
    with pytest.raises(ValueError, match=f"sets {next(iter(change))} to"):
        mimi.load(tmp_path)


@pytest.mark.gpu
def test_lanes_run_the_kernels_and_agree_with_xla():
    lanes, turns = 256, 140
    params = mimi.random_params(jax.random.key(0))
    rng = np.random.default_rng(0)
    audio = rng.uniform(-0.5, 0.5, (turns, lanes, mimi.FRAME)).astype(np.float32)
    codes = rng.integers(2048, size=(turns, lanes, 1, 8), dtype=np.int32)
    # Each lane starts over on a turn of its own, or never. The oldest have wrapped their windows by the end.
    restarts = rng.permutation(lanes)

    # The decoder gets its own codes, since the encoder's may flip between the two paths.
    def both(params, audio, codes):
        return mimi.latents(params, audio), mimi.decode(params, codes)

    def run(implementation):
        pulses = jpulse.Pulse((mimi.FRAME,)), jpulse.Pulse((1, 8), np.int32)
        stream = jpulse.pulsify(both, params, *pulses, implementation=implementation)
        pool, prepared = stream.lanes(lanes), stream.prepare(params)
        state = pool.init()
        step = jax.jit(jax.vmap(stream.step, (0, None, 0, 0)), donate_argnums=0)
        step = step.lower(state, prepared, audio[0], codes[0]).compile()
        reset, results = jax.jit(pool.reset, donate_argnums=0), []
        for turn in range(turns):
            state = reset(state, np.flatnonzero(restarts == turn))
            state, outputs = step(state, prepared, audio[turn], codes[turn])
            results.append(jax.device_get([output.data for output in outputs]))
        kernels = len(re.findall(r'custom_call_target="mosaic_gpu', step.as_text()))
        return kernels, [np.stack(result) for result in zip(*results)]

    (kernels, actual), (xla_kernels, expected) = run(None), run("xla")
    assert kernels >= 16
    assert xla_kernels == 0
    for pair in zip(actual, expected):
        assert_close(*pair)
