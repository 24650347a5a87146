"""Writes data/mimi.npz: what transformers' `MimiModel` makes of the bundled recording.

Run `python tests/models/mimi_reference.py` with torch, transformers and soundfile installed.
"""

import pathlib

import numpy as np

HERE = pathlib.Path(__file__).parent
RECORDING = HERE.parents[1] / "jpulse" / "recordings" / "austen.flac"
REFERENCE = HERE / "data" / "mimi.npz"

# 275 transformer frames, so the window of 250 slides. Every stride leaves a remainder at both lengths.
LONG, SHORT = 263_041, 2_881
# Steps that are prime to the sizes they sample keep the file small and still visit every channel and phase.
LATENT_STEP, AUDIO_STEP = 5, 17


def speech(samples):
    """The recording at 24 kHz, by linear interpolation, which no library's version can change."""
    import soundfile  # Not above, so that the GPU test runs without it.

    audio, rate = soundfile.read(RECORDING, start=4000)
    return np.interp(np.arange(samples) * rate / 24000, np.arange(len(audio)), audio).astype(np.float32)


def main():
    import torch
    from transformers import MimiModel

    torch.set_grad_enabled(False)
    model = MimiModel.from_pretrained("kyutai/mimi").eval()
    latents, arrays = [], {}
    model.downsample.register_forward_hook(lambda module, inputs, output: latents.append(output[0].T))
    for samples, codebooks in ((LONG, 8), (SHORT, 32), (1, 1)):
        codes = model.encode(torch.from_numpy(speech(samples))[None, None], num_quantizers=codebooks)[0]
        arrays[f"latents_{samples}"] = latents.pop().numpy().ravel()[::LATENT_STEP]
        arrays[f"codes_{samples}"] = codes[0].T.numpy().astype(np.int16)
        arrays[f"audio_{samples}"] = model.decode(codes)[0].numpy().ravel()[::AUDIO_STEP]
    np.savez_compressed(REFERENCE, **arrays)


if __name__ == "__main__":
    main()
