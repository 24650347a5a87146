import importlib.metadata
import importlib.util
import shutil

import jax
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import soundfile
from hypothesis import example, given, settings
from hypothesis import strategies as st
from models.mimi_reference import RECORDING

import jpulse
from jpulse.models import silero

SPEECH = soundfile.read(RECORDING, dtype="float32")[0]
INSTALL = 'pip install --no-deps "silero-vad>=6.3"'


def packaged(name):
    return importlib.metadata.distribution("silero-vad").locate_file(f"silero_vad/data/{name}")


@pytest.fixture(scope="module")
def params():
    return silero.load()


@pytest.fixture(scope="module")
def reference():
    """Silero's own ONNX model, a frame at a time."""
    session = onnxruntime.InferenceSession(packaged("silero_vad.onnx"))

    def run(audio):
        audio, state = np.pad(audio, (64, -len(audio) % 512)), np.zeros((2, 1, 128), np.float32)
        probabilities = []
        for start in range(0, len(audio) - 64, 512):
            inputs = {"input": audio[None, start : start + 576], "state": state, "sr": np.array(16000)}
            probability, state = session.run(None, inputs)
            probabilities.append(probability.item())
        return np.array(probabilities, np.float32)

    return run


@pytest.fixture(scope="module")
def stream(params):
    return jpulse.pulsify(silero.speech_probability, params, jpulse.Pulse((silero.FRAME,)))


@pytest.mark.parametrize("samples", [len(SPEECH), 512, 1])
def test_equals_onnxruntime(params, reference, samples):
    probabilities = silero.speech_probability(params, SPEECH[:samples])
    np.testing.assert_allclose(probabilities, reference(SPEECH[:samples]), rtol=0, atol=1e-5, strict=True)


@settings(max_examples=3)
@given(st.integers(2, 20_000))
@example(len(SPEECH))
@example(1024)
@example(1)
def test_a_stream_equals_onnxruntime(params, reference, stream, samples):
    probabilities = stream.run(params, SPEECH[:samples])
    np.testing.assert_allclose(probabilities, reference(SPEECH[:samples]), rtol=0, atol=1e-5, strict=True)
    assert stream.outputs.delay == 0


def test_gradients_are_finite_in_silence(params):
    gradient = jax.grad(lambda audio: silero.speech_probability(params, audio).sum())
    assert np.isfinite(jax.jit(gradient)(np.zeros(600, np.float32))).all()


def test_loads_from_a_file_or_its_folder(params):
    path = packaged("silero_vad_16k.safetensors")
    for source in (path, str(path.parent)):
        np.testing.assert_array_equal(silero.load(source)["fourier"], params["fourier"])


def test_says_where_to_get_the_weights(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(FileNotFoundError, match=INSTALL):
        silero.load()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package of the given release first on the path."""

    def install(release):
        shutil.copytree(packaged(""), tmp_path / "silero_vad/data", ignore=shutil.ignore_patterns("*.onnx"))
        (tmp_path / "silero_vad/__init__.py").touch()
        (record := tmp_path / f"silero_vad-{release}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: silero-vad\nVersion: {release}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("release", ["5.1.2", "6.2.1"])
def test_refuses_an_older_package(install, release):
    install(release)
    with pytest.raises(FileNotFoundError, match=f"silero-vad {release} is too old.*{INSTALL}"):
        silero.load()


@pytest.mark.parametrize("release", ["6.3.0", "6.10", "10.0rc1"])
def test_takes_a_later_package(params, install, release):
    install(release)
    np.testing.assert_array_equal(silero.load()["lstm"]["hidden"], params["lstm"]["hidden"])


@pytest.mark.parametrize(("name", "message"), [("other", "another model"), ("stft_conv.weight", "has shape")])
def test_refuses_other_weights(tmp_path, name, message):
    safetensors.numpy.save_file({name: np.zeros(3)}, tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match=message):
        silero.load(tmp_path / "other.safetensors")


@pytest.mark.parametrize("audio", [np.zeros((512, 2)), np.zeros(0), np.zeros(512, np.int16)])
def test_refuses_other_audio(params, audio):
    with pytest.raises(ValueError, match="one channel of floats"):
        silero.speech_probability(params, audio)
