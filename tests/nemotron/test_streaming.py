"""Audio to tokens as one step, against transformers' whole-signal results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jpulse
from jpulse.models import nemotron

LENGTHS = (100, 17920, 21599, 116037)


def frames_and_tokens(params, audio, lookahead):
    frames = nemotron.encode(params, audio, lookahead)
    return frames, nemotron.decode(params, frames)


def run_lanes(stream, params, recordings, pulse):
    """Each recording's outputs, from one vmapped step. Past its end, a lane's input is NaN."""
    turns = max(map(len, recordings)) // pulse + 3
    padded = np.stack([np.pad(x, (0, turns * pulse - len(x)), constant_values=np.nan) for x in recordings])
    lengths = np.clip([len(x) for x in recordings] - pulse * np.arange(turns)[:, None], 0, pulse)

    @jax.jit
    def run(prepared, chunks, lengths):
        step = jax.vmap(lambda state, chunk, length: stream.step(state, prepared, chunk, length=length))
        state = jax.vmap(stream.init, axis_size=len(recordings))()
        state, outputs = jax.lax.scan(lambda state, turn: step(state, *turn), state, (chunks, lengths))
        return jax.vmap(stream.done)(state), outputs

    chunks = padded.reshape(len(recordings), turns, pulse).swapaxes(0, 1)
    done, outputs = jax.device_get(run(stream.prepare(params), chunks, lengths))
    assert done.all()
    return [[out.data[:, lane][out.valid[:, lane]] for out in outputs] for lane in range(len(recordings))]


@pytest.mark.parametrize("lookahead", [0, 1, 6, 13])
def test_lanes_of_ragged_lengths_equal_transformers(params, reference, lookahead):
    pulse = (lookahead + 1) * params.config.samples_per_frame
    function = functools.partial(frames_and_tokens, lookahead=lookahead)
    stream = jpulse.pulsify(function, params, jpulse.Pulse((pulse,)))
    assert [(out.pulse, out.delay) for out in stream.outputs] == [(lookahead + 1, 0)] * 2

    results = run_lanes(stream, params, [reference["audio"][:length] for length in LENGTHS], pulse)
    for length, (frames, tokens) in zip(LENGTHS, results):
        case = f"{length}/{lookahead}"
        np.testing.assert_allclose(frames, reference[f"frames/{case}"], atol=1e-4, rtol=0, strict=True)
        np.testing.assert_array_equal(tokens, reference[f"tokens/{case}"], strict=True)


def test_a_pulse_of_two_chunks_with_unusual_sizes(checkpoint, reference):
    params = nemotron.load(checkpoint.parent / "unusual")
    pulse = jpulse.Pulse((6 * params.config.samples_per_frame,))
    stream = jpulse.pulsify(functools.partial(frames_and_tokens, lookahead=2), params, pulse)
    frames, tokens = stream.run(params, reference["audio"][:15013])
    np.testing.assert_allclose(frames, reference["unusual/frames"], atol=1e-4, rtol=0, strict=True)
    np.testing.assert_array_equal(tokens, reference["unusual/tokens"], strict=True)


def test_a_pool_spells_the_text_as_it_arrives(checkpoint, params, reference):
    pytest.importorskip("tokenizers", minversion="1")
    stream = jpulse.pulsify(
        nemotron.transcribe, params, jpulse.Pulse((14 * params.config.samples_per_frame,))
    )
    pool = jpulse.Pool(stream, params, lanes=2)
    handle, more, pieces = pool.open(), nemotron.load_vocabulary(checkpoint).incremental(), []
    handle.write(reference["audio"])
    handle.end()
    while not handle.done:
        pool.turn()
        pieces.append(more(handle.read()))
    assert "".join(pieces) == reference["text"]
    assert sum(map(bool, pieces)) > 1


def test_bfloat16_streams(params, reference):
    narrow = jax.tree.map(lambda weight: np.asarray(weight).astype(jnp.bfloat16), params)
    encode = lambda params, features: nemotron.conformer(params, nemotron.subsample(params, features))
    stream = jpulse.pulsify(encode, narrow, jpulse.Pulse((14 * 8, params.config.mel_bins)))
    frames = stream.run(narrow, nemotron.log_mel(params.config, reference["audio"]))
    want = reference["frames/116037/13"]
    assert frames.dtype == jnp.bfloat16
    assert np.linalg.norm(np.float32(frames) - want) < 0.05 * np.linalg.norm(want)
