# Each target sets up what it needs in $(VENV). Choose a JAX release with JAX=jax==0.11.2 and another VENV.
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
BIN = $(VENV)/bin

.PHONY: demo test slow-tests notebooks lint

demo: $(VENV)/.models
	$(BIN)/jpulse codec --progress jpulse/recordings/austen.flac demo.wav

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not notebooks and not slow"

slow-tests: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m slow

notebooks: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m notebooks tests/test_notebooks.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"

INSTALL = $(BIN)/pip install --quiet

$(VENV)/.models: pyproject.toml | $(BIN)/pip
	$(INSTALL) "$(JAX)" --editable ".[models]"
	touch $@

# Silero's package is there for its weights alone, and would bring PyTorch with it.
$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) "$(JAX)" --editable ".[models,plot,testing]" --group dev
	$(INSTALL) --no-deps silero-vad==6.3
	touch $@
