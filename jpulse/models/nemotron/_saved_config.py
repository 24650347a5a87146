"""Reads a `Config` from the files of settings that transformers saves."""

from typing import Any

from jpulse.models import _settings
from jpulse.models._checkpoint import Checkpoint
from jpulse.models.nemotron._config import Config

# Here and below, the fixed and the inert settings are as `_settings.check` takes them.
_ENCODER_FIXED = {"model_type": "nemotron_asr_streaming_encoder", "is_causal": False}
# The last four must agree with the shapes of the weights or with the processor, which are checked.
_ENCODER_INERT = """
    activation_dropout dropout dropout_positions is_encoder_decoder layerdrop
    head_dim num_key_value_heads num_mel_bins supported_num_lookahead_tokens
""".split()
# Parakeet's extractor has the same settings, but normalises its features.
_FEATURES_FIXED = {"feature_extractor_type": "NemotronAsrStreamingFeatureExtractor"}
_FEATURES_INERT = ["padding_side", "padding_value", "return_attention_mask"]

# Plain greedy decoding, to the end of the audio.
_GREEDY = {
    **dict.fromkeys(["do_sample", "is_assistant", "token_healing", "use_mtp"], False),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["encoder_repetition_penalty", "guidance_scale", "num_beams", "repetition_penalty"], 1),
    **dict.fromkeys(
        """
        bad_words_ids begin_suppress_tokens constraints dola_layers eos_token_id
        exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id max_length
        max_new_tokens max_time penalty_alpha prompt_lookup_num_tokens sequence_bias stop_strings
        suppress_tokens watermarking_config
        """.split()
    ),
}
# These act only on sampling, beams, an end token, speed or what else is returned.
_GREEDY_INERT = """
    bos_token_id cache_config cache_implementation compile_config disable_compile diversity_penalty
    early_stopping epsilon_cutoff eta_cutoff length_penalty min_length min_new_tokens min_p num_beam_groups
    num_return_sequences output_logits output_scores remove_invalid_values renormalize_logits
    return_dict_in_generate temperature top_h top_k top_p typical_p assistant_confidence_threshold
    assistant_lookbehind num_assistant_tokens num_assistant_tokens_schedule target_lookbehind
""".split()


def read_config(checkpoint: Checkpoint) -> Config:
    """The checkpoint's settings. One that would change the result and has no place in `Config` is refused."""
    model = checkpoint.settings("config.json")
    if model.get("model_type") != "nemotron_asr_streaming":
        raise ValueError(f"{checkpoint} holds a {model.get('model_type')!r}, not a 'nemotron_asr_streaming'.")
    # A processor saves its feature extractor inside its own file, and a lone one is saved in another.
    processor = checkpoint.settings("processor_config.json", optional=True)
    features = processor.get("feature_extractor") or processor.get("audio_processor")
    features = features or checkpoint.settings("preprocessor_config.json")
    try:
        encoder = model.pop("encoder_config")
        config = _take_config(model, encoder, features, processor)
    except KeyError as error:
        raise ValueError(f"the config of {checkpoint} does not state {error}") from error
    _settings.check(f"the encoder of {checkpoint}", encoder, _ENCODER_FIXED, _ENCODER_INERT)
    _settings.check(f"the feature extractor of {checkpoint}", features, _FEATURES_FIXED, _FEATURES_INERT)

    # With no file of its own, transformers takes the settings for decoding from the model's.
    rest = model | checkpoint.settings("generation_config.json", optional=True)
    start = "bos_token_id" if rest.get("decoder_start_token_id") is None else "decoder_start_token_id"
    fixed = _GREEDY | {start: config.blank, "is_encoder_decoder": True}
    _settings.check(str(checkpoint), rest, fixed, [*_GREEDY_INERT, "joint_hidden_size"])
    return config


def _take_config(
    model: dict[str, Any], encoder: dict[str, Any], features: dict[str, Any], processor: dict[str, Any]
) -> Config:
    """Removes the settings that it follows, which leaves those that must be checked."""
    lookahead = encoder.pop("default_num_lookahead_tokens", Config.lookahead)
    if processor:  # It passes its own to the model.
        first = (processor.get("supported_num_lookahead_tokens") or [Config.lookahead])[0]
        lookahead = processor.get("default_num_lookahead_tokens")
        lookahead = first if lookahead is None else lookahead
    return Config(
        sample_rate=features.pop("sampling_rate"),
        hop=features.pop("hop_length"),
        window=features.pop("win_length"),
        fft_size=features.pop("n_fft"),
        preemphasis=features.pop("preemphasis") or 0.0,
        mel_bins=features.pop("feature_size"),
        filter_dtype=features.pop("mel_filters_dtype", Config.filter_dtype),
        subsampling_stages=encoder.pop("subsampling_factor").bit_length() - 1,
        subsampling_stride=encoder.pop("subsampling_conv_stride"),
        subsampling_taps=encoder.pop("subsampling_conv_kernel_size"),
        subsampling_channels=encoder.pop("subsampling_conv_channels"),
        subsampling_activation=encoder.pop("subsampler_hidden_act", Config.subsampling_activation),
        scale_input=encoder.pop("scale_input"),
        layers=encoder.pop("num_hidden_layers"),
        width=encoder.pop("hidden_size"),
        hidden=encoder.pop("intermediate_size"),
        heads=encoder.pop("num_attention_heads"),
        context=encoder.pop("sliding_window") - 1,
        lookahead=lookahead,
        taps=encoder.pop("conv_kernel_size"),
        activation=encoder.pop("hidden_act"),
        linear_bias=encoder.pop("attention_bias"),
        convolution_bias=encoder.pop("convolution_bias"),
        decoder_layers=model.pop("num_decoder_layers"),
        decoder_width=model.pop("decoder_hidden_size"),
        joint_activation=model.pop("hidden_act"),
        vocabulary_size=model.pop("vocab_size"),
        blank=model.pop("blank_token_id"),
        max_symbols=model.pop("max_symbols_per_step"),
    )
