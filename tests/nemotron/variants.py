"""The tiny checkpoint with other settings, and what transformers computes with each.

To write variants.npz, run from the repository's root, with torch and transformers 5.27:

    python -m tests.nemotron.variants
"""

import json
import pathlib
import shutil
import tempfile

import numpy as np

HERE = pathlib.Path(__file__).parent
SAMPLES = 17920

# A setting's path is its file, then its keys.
ENCODER = "config/encoder_config"
FEATURES = "processor_config/feature_extractor"
VARIANTS = {
    "silu": {f"{ENCODER}/subsampler_hidden_act": "silu"},
    "bfloat16 filters": {f"{FEATURES}/mel_filters_dtype": "bfloat16"},
    "processor's look-ahead": {"processor_config/default_num_lookahead_tokens": 0},
    "first supported look-ahead": {
        "processor_config/default_num_lookahead_tokens": None,
        "processor_config/supported_num_lookahead_tokens": [6, 1],
        f"{ENCODER}/default_num_lookahead_tokens": 1,
    },
    "no effect": {
        "generation_config/temperature": 0.5,
        "generation_config/num_beams": 1,
        "generation_config/suppress_tokens": [],
        "generation_config/bos_token_id": 3,
        "tokenizer_config/clean_up_tokenization_spaces": True,
        f"{ENCODER}/dropout": 0.5,
        f"{FEATURES}/padding_value": 1.0,
    },
}


def edited(folder, changes):
    """Copies the checkpoint to `folder`, with these settings."""
    shutil.copytree(HERE / "checkpoint", folder, dirs_exist_ok=True)
    for path, value in changes.items():
        name, *parents, key = path.split("/")
        file = pathlib.Path(folder) / f"{name}.json"
        settings = inner = json.loads(file.read_text())
        for parent in parents:
            inner = inner[parent]
        inner[key] = value
        file.write_text(json.dumps(settings))
    return folder


def main():
    import transformers

    from benchmarks import nemotron_peer as peer

    audio, arrays = np.load(HERE / "reference.npz")["audio"][:SAMPLES], {}
    for name, changes in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = transformers.NemotronAsrStreamingForRNNT.from_pretrained(edited(folder, changes))
            processor = transformers.NemotronAsrStreamingProcessor.from_pretrained(folder)
        lookahead = processor(audio, sampling_rate=16000)["num_lookahead_tokens"]
        _, frames, tokens = peer.reference(model, processor.feature_extractor, audio, lookahead)
        text = processor.decode(tokens.ravel().tolist(), skip_special_tokens=True)
        arrays |= {f"{name}/frames": frames, f"{name}/text": text}
    np.savez_compressed(HERE / "variants.npz", **arrays)


if __name__ == "__main__":
    main()
