# Each target installs what it needs into a virtual environment: make VENV=... PYTHON=... for another.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-library test-peers lint bench notebooks

demo: $(VENV)/.examples
	$(BIN)/python examples/train_digits.py

test: $(VENV)/.examples test-library

# Without Flax, and so on any JAX: the tests of the Flax examples are skipped.
test-library: $(VENV)/.test
	$(BIN)/pytest -q -n 2 --ignore tests/sharded
	JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 $(BIN)/pytest -q -n 2 tests/sharded

test-peers: $(VENV)/.peers
	$(BIN)/pytest -q -n 2 -m peers

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks --write $(SUITES)

notebooks: $(VENV)/.notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
