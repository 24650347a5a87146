"""Each setting of a checkpoint is followed as transformers follows it, or refused."""

import json

import numpy as np
import pytest
from nemotron.variants import ENCODER, FEATURES, HERE, SAMPLES, VARIANTS, edited

from jpulse.models import nemotron

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("name", VARIANTS)
def test_a_setting_has_its_effect_in_transformers(tmp_path, reference, name):
    params = nemotron.load(edited(tmp_path, VARIANTS[name]))
    frames = nemotron.encode(params, reference["audio"][:SAMPLES])
    with np.load(HERE / "variants.npz") as expected:
        np.testing.assert_allclose(frames, expected[f"{name}/frames"], atol=1e-4, rtol=0, strict=True)
        assert (
            nemotron.load_vocabulary(tmp_path).text(nemotron.decode(params, frames))
            == expected[f"{name}/text"]
        )
    assert np.allclose(frames, reference[f"frames/{SAMPLES}/13"], atol=1e-4, rtol=0) == (name == "no effect")


def test_without_a_processor_the_look_ahead_is_the_encoders(tmp_path):
    processor = edited(tmp_path, {f"{ENCODER}/default_num_lookahead_tokens": 1}) / "processor_config.json"
    features = json.loads(processor.read_text())["feature_extractor"]
    processor.rename(tmp_path / "preprocessor_config.json").write_text(json.dumps(features))
    assert nemotron.load(tmp_path).config.lookahead == 1


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("config/quantization_config", {"quant_method": "fp8"}),
        ("config/repetition_penalty", 1.2),
        (f"{ENCODER}/model_type", "parakeet_encoder"),
        (f"{ENCODER}/per_layer_config", {"0": {"hidden_act": "relu"}}),
        (f"{FEATURES}/feature_extractor_type", "ParakeetFeatureExtractor"),
        ("generation_config/decoder_start_token_id", 0),
        ("generation_config/do_sample", True),
        ("generation_config/eos_token_id", 0),
        ("generation_config/max_new_tokens", 5),
        ("generation_config/num_beams", 4),
        ("generation_config/suppress_tokens", [1]),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(tmp_path, path, value):
    with pytest.raises(ValueError, match=f"sets {path.split('/')[-1]} to"):
        nemotron.load(edited(tmp_path, {path: value}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{ENCODER}/subsampler_hidden_act": "mish"}, "activation 'mish'"),
        ({f"{ENCODER}/subsampler_hidden_act": "sigmoid"}, "must keep 0 at 0"),
        ({f"{FEATURES}/mel_filters_dtype": "int8"}, "dtype 'int8'"),
        ({"generation_config/decoder_start_token_id": None, "config/bos_token_id": 1}, "bos_token_id to 1"),
        (
            {"tokenizer_config/clean_up_tokenization_spaces": True, "tokenizer/model/type": "Unigram"},
            "clean_up",
        ),
    ],
)
def test_a_value_that_cannot_be_followed_is_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        nemotron.load_vocabulary(edited(tmp_path, changes))


@pytest.mark.parametrize("parent", ["config", ENCODER, FEATURES, "generation_config"])
def test_an_unknown_setting_gets_a_warning(tmp_path, params, parent):
    with pytest.warns(UserWarning, match="sets novelty, which jpulse does not know"):
        assert nemotron.load(edited(tmp_path, {f"{parent}/novelty": 2})).config == params.config
