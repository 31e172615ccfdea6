# Each target sets up what it needs in $(VENV).
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin

.PHONY: run test slow lint bench gpu

run: $(VENV)/.has-tedsl
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8

slow: $(VENV)/.has-test
	$(BIN)/pytest -q -m slow

lint: $(VENV)/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.cross_entropy

# This one installs nothing: it uses the Python whose PyTorch already sees the GPU.
gpu:
	$(PYTHON) -m tools.gpu_report $(OPTIONS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-tedsl: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
