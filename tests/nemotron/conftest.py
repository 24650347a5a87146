import pathlib

import numpy as np
import pytest

from jpulse.models import nemotron

HERE = pathlib.Path(__file__).parent


@pytest.fixture(scope="session")
def checkpoint():
    pytest.importorskip("safetensors")
    return HERE / "checkpoint"


@pytest.fixture(scope="session")
def params(checkpoint):
    return nemotron.load(checkpoint)


@pytest.fixture(scope="session")
def reference():
    """What transformers computes with the checkpoints here: see make_reference.py."""
    return dict(np.load(HERE / "reference.npz"))
