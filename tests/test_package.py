"""What importing jpulse needs and does, and which way its imports run."""

import ast
import graphlib
import pathlib
import subprocess
import sys

import pytest

import jpulse

PACKAGE = pathlib.Path(jpulse.__file__).parent
EXTRAS = "absl chex huggingface_hub matplotlib safetensors soundfile soxr tokenizers tqdm".split()
LAYERS = ["pallas", "_ops", "_lanes", "_signal", "_stream", "_convert", "_pool", "models", "_cli"]
STAGES = {"graph": [], "trace": [], "rules": ["graph", "trace"], "passes": ["graph"], "emit": ["graph"]}


def without_extras(code):
    program = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS})); import jax, jpulse\n{code}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=PACKAGE.parent)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_core_needs_no_extra_and_importing_it_starts_no_backend():
    # JAX refuses this setting once a backend has started.
    code = "jax.config.update('jax_num_cpu_devices', 3)\n"
    code += "ones = jax.numpy.ones(jax.device_count('cpu'))\n"
    code += "print(jpulse.pulsify(jax.numpy.cumsum, jpulse.Pulse(2)).run(ones))"
    assert without_extras(code).stdout == "[1. 2. 3.]\n"


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        ("import jpulse.testing", "testing"),
        ("from jpulse.models import mimi; mimi.load()", "models"),
        ("jpulse.pulsify(abs, jpulse.Pulse(1)).describe().plot()", "plot"),
    ],
)
def test_a_missing_extra_is_named_with_its_command(code, extra):
    assert f'pip install ".[{extra}]"' in without_extras(code).stderr.splitlines()[-1]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    above = tuple(f"jpulse.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :])
    banned = above if layer == "pallas" else (*above, "jax.experimental.pallas", "jax.experimental.mosaic")
    found = [(path.name, name) for path in (PACKAGE / layer).rglob("*.py") for name in imports(path)]
    assert found and [(file, name) for file, name in found if name.startswith(banned)] == []


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_of_the_compiler_imports_only_those_below_it(stage):
    allowed = tuple(f"jpulse._convert.{name}." for name in (stage, *STAGES[stage], "refusal", "jaxprs"))
    found = {name for path in (PACKAGE / "_convert" / stage).glob("*.py") for name in imports(path)}
    assert (
        found
        and {name for name in found if name.startswith("jpulse._convert") and not name.startswith(allowed)}
        == set()
    )


def test_no_import_runs_in_a_circle_not_even_for_types_or_inside_a_function():
    dotted = lambda path: ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )
    paths = {dotted(path): path for path in PACKAGE.rglob("*.py")}
    module = lambda name: name if name in paths else name.rpartition(".")[0]
    needs = {name: set(map(module, imports(path))) & paths.keys() for name, path in paths.items()}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(paths)
