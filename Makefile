# Each target installs what it needs into a virtual environment: make VENV=... PYTHON=... for another.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Neighbouring tests share compiled programs, and worksteal keeps them in one process.
PYTEST = $(BIN)/pytest -q -n 2 --dist worksteal
# The benchmarks time the newest JAX, which the examples cannot use. The GPU plan adds a plug-in to it.
BENCH_VENV ?= .venv-bench
GPU_VENV ?= .venv-gpu
FOUR_DEVICES = JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4

.PHONY: demo test test-library test-exhaustive test-peers lint bench gpu-plan gpu-plan-check notebooks

demo: $(VENV)/.examples
	$(BIN)/python examples/train_digits.py

test: $(VENV)/.examples test-library

# Without Flax, and so on any JAX: the tests of the Flax examples are skipped.
test-library: $(VENV)/.test
	$(PYTEST) --ignore tests/sharded
	$(FOUR_DEVICES) $(PYTEST) tests/sharded

# The combinations that test leaves out.
test-exhaustive: $(VENV)/.test
	$(PYTEST) -m exhaustive --ignore tests/sharded
	$(FOUR_DEVICES) $(PYTEST) -m exhaustive tests/sharded

test-peers: $(VENV)/.peers
	$(PYTEST) -m peers

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench:
	$(MAKE) $(BENCH_VENV)/.bench VENV=$(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m benchmarks --write $(SUITES)

# These compile for H100s with no GPU. The first records the plans in docs/benchmarks.md; the second fails on a worse one.
gpu-plan gpu-plan-check:
	$(MAKE) $(GPU_VENV)/.gpu-plan VENV=$(GPU_VENV)
	$(GPU_VENV)/bin/python -m benchmarks.gpu_plan $(if $(filter gpu-plan,$@),--write,--check)

notebooks: $(VENV)/.notebooks
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
