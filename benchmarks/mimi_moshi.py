"""The peer of `benchmarks.mimi`, which starts it: Kyutai's `moshi` in streaming mode, on the same weights.

It replies in pickles: its versions once it is warm, then a result for each lane count that it reads.
"""

import copy
import os
import pathlib
import pickle
import sys
import types

import numpy as np

from benchmarks import common


def state_dict(params):
    """The parameters of `jpulse.models.mimi`, under moshi's names and in its layouts."""
    encoder, decoder = params["encoder"], params["decoder"]
    tensors = {
        "downsample.conv.conv.conv.weight": encoder["downsample"].T,
        "upsample.convtr.convtr.convtr.weight": decoder["upsample"][::-1].reshape(4, 1, -1).T,
    }

    def conv(name, layer):
        tensors[f"{name}.conv.conv.weight"], tensors[f"{name}.conv.conv.bias"] = (
            layer["kernel"].T,
            layer["bias"],
        )

    for side in ("encoder", "decoder"):
        conv(f"{side}.model.0", params[side]["first"])
        conv(f"{side}.model.14", params[side]["last"])
        for n, stage in enumerate(params[side]["stages"]):
            block = f"{side}.model.{3 * n + (1 if side == 'encoder' else 3)}.block"
            conv(f"{block}.1", stage["narrow"])
            conv(f"{block}.3", stage["widen"])
        for n, layer in enumerate(params[side]["transformer"]):
            prefix = f"{side}_transformer.transformer.layers.{n}"
            tensors |= {f"{prefix}.{name}": x for name, x in transformer_layer(layer).items()}
    for n, (down, up) in enumerate(zip(encoder["stages"], decoder["stages"])):
        conv(f"encoder.model.{3 * n + 3}", down["resample"])
        name, kernel, bias = (
            f"decoder.model.{3 * n + 2}.convtr.convtr",
            *map(up["resample"].get, ("kernel", "bias")),
        )
        taps = kernel[::-1].reshape(2, kernel.shape[1], -1, len(bias)).transpose(1, 3, 0, 2)
        tensors[f"{name}.weight"], tensors[f"{name}.bias"] = taps.reshape(*taps.shape[:2], -1), bias
    for name, quantizer in (("rvq_first", params["semantic"]), ("rvq_rest", params["acoustic"])):
        tensors[f"quantizer.{name}.input_proj.weight"] = quantizer["in"][None].T
        tensors[f"quantizer.{name}.output_proj.weight"] = quantizer["out"][None].T
        for n, book in enumerate(quantizer["codebooks"]):
            parts = {"_initialized": np.ones(1), "cluster_usage": np.ones(len(book)), "embedding_sum": book}
            tensors |= {f"quantizer.{name}.vq.layers.{n}._codebook.{part}": x for part, x in parts.items()}
    return tensors


def transformer_layer(layer):
    # moshi's rotary embedding pairs neighbouring features, not those half a head apart.
    qk, v = np.split(layer["qkv"].T, [1024])
    qk = qk.reshape(16, 2, 32, -1).transpose(0, 2, 1, 3).reshape(qk.shape)
    return {
        "norm1.weight": layer["attention_norm"]["scale"],
        "norm1.bias": layer["attention_norm"]["bias"],
        "self_attn.in_projs.0.weight": np.concatenate([qk, v]),
        "self_attn.out_projs.0.weight": layer["out"].T,
        "layer_scale_1.scale": layer["attention_scale"],
        "norm2.weight": layer["mlp_norm"]["scale"],
        "norm2.bias": layer["mlp_norm"]["bias"],
        "linear1.weight": layer["expand"].T,
        "linear2.weight": layer["contract"].T,
        "layer_scale_2.scale": layer["mlp_scale"],
    }


def replier():
    """A function that sends a reply. Whatever the libraries print goes to stderr from now on."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def reply(value):
        pickle.dump(value, replies)
        replies.flush()

    return reply


def serve(job, precision):
    reply = replier()
    sys.modules["sphn"] = types.ModuleType("sphn")  # moshi's audio file reader, which the codec does not use.
    import moshi
    import torch

    params, audio, counts, warm_up, timing, backend = pickle.loads(pathlib.Path(job).read_bytes())
    device, dtype = (
        "cuda" if backend == "gpu" else "cpu",
        torch.bfloat16 if precision == "bf16" else torch.float32,
    )
    wait = lambda _: device == "cuda" and torch.cuda.synchronize()
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    template = moshi.models.get_mimi(None, device=device)
    template.load_state_dict({name: torch.from_numpy(x.copy()) for name, x in state_dict(params).items()})

    def start(count):
        model = copy.deepcopy(template).to(dtype)
        model.streaming_forever(count)
        frames, codes, decoded = torch.from_numpy(audio[:, :count, None]).to(device, dtype), [], []
        for frame in frames:
            codes.append(model.encode(frame))
            decoded.append(model.decode(codes[-1])[-1, 0].float().cpu())
        outputs = torch.cat(codes, 2)[-1].T.int().cpu().numpy(), torch.cat(decoded).numpy()
        return lambda: model.decode(model.encode(frame)), outputs

    streams = {count: start(count) for count in counts}
    reply({"moshi": moshi.__version__, "torch": str(torch.__version__)})
    for line in sys.stdin:
        turn, outputs = streams[int(line)]
        for _ in range(warm_up):
            turn()
        reply((common.seconds_per_call(turn, wait, **timing), *outputs))
