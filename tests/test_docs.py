"""Runs every example in the README, the manual and the docstrings."""

import doctest
import importlib
import pathlib
import pkgutil
import re

import pytest

import jpulse

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(jpulse.__path__, "jpulse.")]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), page.name, "exec"), {"__name__": "__main__"})


def test_the_architecture_shows_the_graphs_that_its_function_has():
    page, names = ROOT / "docs/architecture.md", {}
    exec("\n".join(examples(page)), names)
    shown = dict(re.findall(r"^```graph (\w+)\n(.*?)\n```", page.read_text(), re.M | re.S))
    assert shown and shown == {stage: names["stream"].graph(stage) for stage in shown}


def test_docstring_examples_give_what_they_show():
    sources = {name: pathlib.Path(importlib.util.find_spec(name).origin).read_text() for name in MODULES}
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES if ">>>" in sources[name]]
    assert results and all(result.attempted and not result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    assert set(jpulse.__all__) <= listed
