"""The whole-signal functions against transformers."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jpulse.models import nemotron

LONGEST = 116037


@pytest.fixture(scope="module")
def vocabulary(checkpoint):
    pytest.importorskip("tokenizers", minversion="1")
    return nemotron.load_vocabulary(checkpoint)


def test_the_reference_has_blank_partial_and_full_frames(params, reference):
    emitted = (reference[f"tokens/{LONGEST}/13"] != params.config.blank).sum(1)
    assert set(emitted) == set(range(params.config.max_symbols + 1))


def test_log_mel_equals_the_feature_extractor(params, reference):
    features = nemotron.log_mel(params.config, reference["audio"][:2599])
    # In the faintest bins, float32 rounding in either FFT is a large share of the power.
    np.testing.assert_allclose(features, reference["features"], atol=1e-3, rtol=0, strict=True)


@pytest.mark.parametrize(
    ("length", "lookahead"),
    [(100, 13), (17920, 13), (21599, 6), *((LONGEST, lookahead) for lookahead in (0, 1, 6, 13))],
)
def test_frames_and_tokens_equal_transformers(params, reference, length, lookahead):
    audio, case = reference["audio"][:length], f"{length}/{lookahead}"
    frames = nemotron.encode(params, audio, lookahead)
    np.testing.assert_allclose(frames, reference[f"frames/{case}"], atol=1e-4, rtol=0, strict=True)
    tokens = nemotron.transcribe(params, audio, lookahead)
    np.testing.assert_array_equal(tokens, reference[f"tokens/{case}"], strict=True)


def test_every_size_comes_from_the_config(checkpoint, reference):
    params = nemotron.load(checkpoint.parent / "unusual")
    with jax.numpy_dtype_promotion("strict"):
        frames = jax.jit(nemotron.encode, static_argnums=2)(params, reference["audio"][:15013], 2)
        tokens = jax.jit(nemotron.decode)(params, frames)
    np.testing.assert_allclose(frames, reference["unusual/frames"], atol=1e-4, rtol=0, strict=True)
    np.testing.assert_array_equal(tokens, reference["unusual/tokens"], strict=True)


def test_bfloat16_stays_close(params, reference):
    narrow = jax.tree.map(lambda weight: np.asarray(weight).astype(jnp.bfloat16), params)
    frames = nemotron.encode(narrow, reference["audio"])
    assert frames.dtype == jnp.bfloat16
    want = reference[f"frames/{LONGEST}/13"]
    assert np.linalg.norm(np.float32(frames) - want) < 0.05 * np.linalg.norm(want)
    # Random weights have many near ties, and each one that tips changes the history.
    tokens, want = nemotron.decode(narrow, frames)[:, 0], reference[f"tokens/{LONGEST}/13"][:, 0]
    assert np.mean((tokens == want)[want != params.config.blank]) > 0.7


def test_random_params_have_the_layout_of_loaded_ones(checkpoint):
    def layout(make):
        return jax.tree.map(lambda weight: (weight.shape, weight.dtype), jax.eval_shape(make))

    loaded = layout(lambda: nemotron.load(checkpoint, dtype=jnp.bfloat16))
    assert (
        layout(lambda: nemotron.random_params(jax.random.key(0), loaded.config, dtype="bfloat16")) == loaded
    )


def test_the_default_size_has_0_6_billion_weights():
    shapes = jax.eval_shape(nemotron.random_params, jax.random.key(0))
    assert round(sum(weight.size for weight in jax.tree.leaves(shapes)) / 1e8) == 6


def test_text_equals_transformers(vocabulary, reference):
    assert vocabulary.text(reference[f"tokens/{LONGEST}/13"]) == reference["text"] != ""


@given(st.lists(st.lists(st.integers(0, 36), max_size=6), max_size=8))
def test_incremental_text_adds_up_to_the_whole(vocabulary, pieces):
    more = vocabulary.incremental()
    assert "".join(map(more, pieces)) == vocabulary.text([token for piece in pieces for token in piece])


@pytest.mark.parametrize(("tokens", "error"), [([37], ValueError), ([-1], ValueError), ([1.0], TypeError)])
def test_bad_tokens_are_refused(vocabulary, tokens, error):
    with pytest.raises(error, match="token"):
        vocabulary.text(tokens)


def test_bad_arguments_are_refused(params):
    with pytest.raises(ValueError, match="mono"):
        nemotron.encode(params, np.zeros((2599, 2), np.float32))
    with pytest.raises(TypeError, match="int16"):
        nemotron.encode(params, np.zeros(2599, np.int16))
    for lookahead in (-1, 0.5):
        with pytest.raises(ValueError, match="lookahead"):
            nemotron.conformer(params, np.zeros((3, 16), np.float32), lookahead)
    with pytest.raises(TypeError, match="static"):
        jax.jit(nemotron.conformer)(params, np.zeros((3, 16), np.float32), 1)
    with pytest.raises(TypeError, match="int8"):
        nemotron.random_params(jax.random.key(0), dtype=np.int8)
    with pytest.raises(ValueError, match="3 heads"):
        dataclasses.replace(params.config, heads=3)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(model_type="mimi"), "holds a 'mimi'"),
        (lambda config: config.pop("vocab_size"), "does not state 'vocab_size'"),
        (lambda config: config.update(hidden_act="mish"), "activation 'mish'"),
        (lambda config: config.update(decoder_hidden_size=21), r"is \(37, 20\), but its config implies"),
        (lambda config: config["encoder_config"].update(num_hidden_layers=3), "no tensor 'encoder.layers.2"),
        (lambda config: config["encoder_config"].update(sliding_window=0), "context must be"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(checkpoint, tmp_path, edit, message):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    edit(config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        nemotron.load(tmp_path)
