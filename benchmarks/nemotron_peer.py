"""transformers' Nemotron with seeded weights: what jpulse's is checked against and timed beside.

It imports no JAX and runs as a process of its own, so PyTorch may live in another environment.
"""

import pathlib

import numpy as np
import torch
import transformers
from transformers.audio_utils import mel_filter_bank
from transformers.models.nemotron_asr_streaming.feature_extraction_nemotron_asr_streaming import (
    NemotronAsrStreamingFeatureExtractor,
)

from benchmarks import common, workers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class FeatureExtractor(NemotronAsrStreamingFeatureExtractor):
    """transformers' feature extractor with transformers' own mel filters, so that it needs no librosa."""

    def __init__(self, feature_size):
        transformers.SequenceFeatureExtractor.__init__(self, feature_size, 16000, padding_value=0.0)
        self.hop_length, self.n_fft, self.win_length, self.preemphasis = 160, 512, 400, 0.97
        filters = mel_filter_bank(257, feature_size, 0.0, 8000.0, 16000, norm="slaney", mel_scale="slaney")
        self.mel_filters = torch.tensor(filters.T, dtype=torch.float32)


def babble(samples, seed=0):
    """Chords that change every 50 ms, over noise. The samples are exact in 16 bits."""
    rng = np.random.default_rng(seed)
    notes = -(-samples // 800)
    pitch, loudness = rng.uniform(0.005, 0.45, (notes, 6, 1)), 10 ** rng.uniform(-3, -1, (notes, 1, 1))
    chords = (loudness * np.sin(2 * np.pi * pitch * np.arange(800)) * np.hanning(800)).sum(1)
    # As in speech, the noise is strongest at the low frequencies, which pre-emphasis all but removes.
    noise = np.convolve(rng.standard_normal(chords.size), 0.95 ** np.arange(100), "same").reshape(
        chords.shape
    )
    audio = (chords + 0.3 * loudness[:, 0] * noise).ravel()[:samples]
    return (np.round(audio * 32768) / 32768).astype(np.float32)


@torch.no_grad()
def seeded_model(encoder, seed=0, **decoder):
    """A model in which every weight matters: transformers would start biases at 0 and norms at 1."""
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        config = transformers.NemotronAsrStreamingConfig(encoder_config=encoder, **decoder)
        model = transformers.NemotronAsrStreamingForRNNT(config).eval()
    model.generation_config.decoder_start_token_id = config.blank_token_id
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.normal_(float(name.endswith("weight")), 0.1)
        else:
            weight.normal_(0, 1 if "embedding" in name else weight[0].numel() ** -0.5)
    # Depth makes the frames of a random network alike, unless each block adds little to its input.
    for name, weight in model.encoder.layers.named_parameters():
        if any(last in name for last in ("linear2", "o_proj", "pointwise_conv2")):
            weight *= model.config.encoder_config.num_hidden_layers**-0.5
    return model


@torch.no_grad()
def balance(model, extractor, audio):
    """Makes frames differ, and the joint heed both them and the tokens so far and often choose blank."""

    def standardise(layer, outputs, spread):
        layer.bias -= outputs.mean(0)
        for weight in layer.parameters():
            weight *= spread / outputs.std(0).mean()

    inputs = extractor(audio, sampling_rate=extractor.sampling_rate, return_tensors="pt").to(DEVICE)
    subsampling = model.encoder.subsampling
    standardise(subsampling.linear, subsampling(**inputs)[0], 1 / model.encoder.input_scale)
    frames = model.encoder(**inputs, num_lookahead_tokens=1).last_hidden_state[0]
    tokens = torch.randint(model.config.vocab_size, (1, 64), device=DEVICE)
    standardise(model.encoder_projector, model.encoder_projector(frames), 1.0)
    standardise(model.decoder.decoder_projector, model.decoder(tokens)[0], 0.3)

    # Blank gets the weights of the average token, so that it leads about as often from any history.
    head, blank = model.joint.head, model.config.blank_token_id
    head.weight[blank] = head.weight.mean(0)
    pairs = model.decoder(tokens), model.encoder_projector(frames)[:, None]
    head.bias -= model.joint(*pairs).mean((0, 1))
    logits = model.joint(*pairs)
    own = logits[..., blank].clone()
    logits[..., blank] = -torch.inf
    head.bias[blank] += (logits.amax(-1) - own).quantile(0.6)


@torch.no_grad()
def reference(model, extractor, audio, lookahead):
    """The log-mel frames, the encoder's frames, and `generate`'s tokens as `[frames, max_symbols]`."""
    inputs = extractor(audio, sampling_rate=extractor.sampling_rate, return_tensors="pt").to(DEVICE)
    encoded = model.encoder(**inputs, num_lookahead_tokens=lookahead)
    frames = encoded.last_hidden_state[encoded.attention_mask.bool()].cpu().numpy()
    blank, most = model.config.blank_token_id, model.config.max_symbols_per_step
    found = model.generate(**inputs, num_lookahead_tokens=lookahead, max_new_tokens=most * len(frames))
    tokens, frame, count = np.full((len(frames), most), blank, np.int32), 0, 0
    for token, advance in zip(found.sequences[0, 1:].tolist(), found.durations[0, 1:].tolist()):
        tokens[frame, count] = token
        frame, count = (frame + 1, 0) if advance else (frame, count + 1)
    return inputs.input_features[inputs.attention_mask].cpu().numpy(), frames, tokens


def encoder_config(layers, width):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_mel_bins": 128,
    }


def versions():
    return {"torch": torch.__version__, "transformers": transformers.__version__}


def write_references(folder, sizes, lengths, lookaheads):
    """Saves a float32 checkpoint in `folder`, with what it makes of one recording of each length."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    model, extractor = seeded_model(encoder_config(**sizes)), FeatureExtractor(128)
    balance(model, extractor, babble(max(lengths)))
    arrays = {}
    for length in lengths:
        arrays[f"audio/{length}"] = audio = babble(length, seed=length)
        for lookahead in lookaheads:
            _, frames, tokens = reference(model, extractor, audio, lookahead)
            arrays |= {f"frames/{length}/{lookahead}": frames, f"tokens/{length}/{lookahead}": tokens}
    np.savez(pathlib.Path(folder) / "reference.npz", **arrays)
    model.cpu().save_pretrained(folder)
    extractor.save_pretrained(folder)
    workers.report(**versions())


@torch.no_grad()
def time_turns(sizes, cases):
    """Times transformers' own streaming encoder in bfloat16, from log-mel frames to encoder frames."""
    encoder = seeded_model(encoder_config(**sizes)).encoder.to(torch.bfloat16)
    encoder(torch.zeros(1, 16, 128, dtype=encoder.dtype, device=DEVICE), num_lookahead_tokens=1)
    workers.wait_for_turn()
    for lanes, chunk in cases:
        workers.report(**time_case(encoder, lanes, chunk))
        torch.cuda.empty_cache()


def time_case(encoder, lanes, chunk):
    steps = (encoder.config.sliding_window - 1) // chunk + 2
    features = torch.randn(lanes, steps * 8 * chunk, 128, dtype=encoder.dtype, device=DEVICE)
    pieces, caches = features.split(8 * chunk, dim=1), {}
    finish = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None

    def step(piece=pieces[-1]):
        out = encoder(piece, use_cache=True, num_lookahead_tokens=chunk - 1, **caches)
        caches.update(past_key_values=out.past_key_values, padding_cache=out.padding_cache)
        return out.last_hidden_state

    # transformers' first chunk is 7 frames short. Filling the caches doubles as the check.
    got = torch.cat([step(piece)[-1:].clone() for piece in (pieces[0][:, 7:], *pieces[1:])], dim=1).float()
    want = encoder(features[-1:, 7:], num_lookahead_tokens=chunk - 1).last_hidden_state[:, : steps * chunk]
    seconds = common.seconds_per_call(step, lambda _: finish(), calls=3, rounds=3)
    row = {"lanes": lanes, "chunk": chunk, "work": "encoder", "method": "transformers", "ms": 1e3 * seconds}
    if DEVICE == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            finish()
        row["kernels_ms"] = sum(event.device_time_total for event in profile.key_averages()) / 1e3
    return row | {"error": float((got - want).norm() / want.float().norm()), **versions()}
