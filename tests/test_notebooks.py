"""Every notebook runs from top to bottom. Their own assertions check the results."""

import pathlib

import nbclient
import nbformat
import pytest
from ipykernel.kernelspec import write_kernel_spec

FOLDER = pathlib.Path(__file__).parents[1] / "notebooks"
each_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


@pytest.mark.notebooks
@each_notebook
def test_runs_and_draws(path, tmp_path, monkeypatch):
    # A kernel called "python3" may belong to another environment.
    write_kernel_spec(tmp_path / "kernels" / "current")
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(FOLDER), kernel_name="current", timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)


@each_notebook
def test_is_saved_without_outputs(path):
    assert not any(cell.get("outputs") for cell in nbformat.read(path, as_version=4).cells)
