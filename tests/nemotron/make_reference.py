"""Makes the two tiny checkpoints in this folder, and what transformers computes with them.

Run from the repository's root, with torch, librosa and transformers 5.17:

    python -m tests.nemotron.make_reference
"""

import pathlib

import numpy as np
import tokenizers
import torch
import transformers

from benchmarks import nemotron_peer as peer

HERE = pathlib.Path(__file__).parent
LOOKAHEADS = (0, 1, 6, 13)
# Under one hop; a multiple of 14 frames; a last frame that transformers masks; more than the 70-frame window.
LENGTHS = (100, 17920, 20000 + 1599, 116 * 1000 + 37)


def tokenizer():
    pieces = [
        "<unk>",
        *"abcdefghijklmnopqrstuvwxyz",
        "▁",
        "▁a",
        "▁the",
        "▁of",
        "▁to",
        "▁in",
        "▁é",
        "ing",
        ".",
    ]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>")
    )
    backend.pre_tokenizer, backend.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    backend.add_special_tokens(["<unk>", "<blank>"])
    return transformers.ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<unk>")


def usual(audio):
    """The real front end, window and strides, saved through a processor."""
    encoder = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_mel_bins": 128,
        "subsampling_conv_channels": 8,
    }
    extractor = transformers.NemotronAsrStreamingFeatureExtractor(feature_size=128)
    processor = transformers.NemotronAsrStreamingProcessor(extractor, tokenizer())
    blank = processor.blank_token_id
    model = peer.seeded_model(
        encoder, vocab_size=blank + 1, blank_token_id=blank, decoder_hidden_size=20, max_symbols_per_step=3
    )
    peer.balance(model, extractor, audio)
    model.save_pretrained(HERE / "checkpoint")
    processor.save_pretrained(HERE / "checkpoint")

    arrays = {}
    for length in LENGTHS:
        for lookahead in LOOKAHEADS:
            _, frames, tokens = peer.reference(model, extractor, audio[:length], lookahead)
            arrays |= {f"frames/{length}/{lookahead}": frames, f"tokens/{length}/{lookahead}": tokens}
    text = processor.decode(tokens.ravel().tolist(), skip_special_tokens=True)
    return arrays | {"text": text, "features": peer.reference(model, extractor, audio[:2599], 0)[0]}


def unusual(audio):
    """Every size and switch away from its default, stored in bfloat16 beside a lone feature extractor."""
    encoder = {
        "hidden_size": 12,
        "intermediate_size": 10,
        "num_hidden_layers": 1,
        "num_attention_heads": 3,
        "hidden_act": "gelu",
        "attention_bias": False,
        "convolution_bias": False,
        "conv_kernel_size": 4,
        "num_mel_bins": 21,
        "subsampling_factor": 4,
        "subsampling_conv_channels": 5,
        "subsampling_conv_kernel_size": 5,
        "subsampling_conv_stride": 3,
        "scale_input": False,
        "sliding_window": 9,
    }
    extractor = transformers.NemotronAsrStreamingFeatureExtractor(
        feature_size=21, sampling_rate=8000, hop_length=50, n_fft=256, win_length=181, preemphasis=None
    )
    decoder = {"decoder_hidden_size": 14, "num_decoder_layers": 3, "hidden_act": "tanh"}
    model = peer.seeded_model(encoder, vocab_size=11, blank_token_id=4, max_symbols_per_step=2, **decoder)
    peer.balance(model, extractor, audio)
    model.to(torch.bfloat16).save_pretrained(HERE / "unusual")
    extractor.save_pretrained(HERE / "unusual")
    model = type(model).from_pretrained(HERE / "unusual", dtype=torch.float32)
    _, frames, tokens = peer.reference(model, extractor, audio[:15013], lookahead=2)
    return {"unusual/frames": frames, "unusual/tokens": tokens}


def main():
    audio = peer.babble(max(LENGTHS))
    np.savez_compressed(HERE / "reference.npz", audio=audio, **usual(audio), **unusual(audio))


if __name__ == "__main__":
    main()
