PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: test lint demo gpu-check

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/.demo
	$(BIN)/python -m demo.run

# Installs nothing, so that it runs without a network: see docs/performance.md for what it needs.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(PIP) --editable ".[export,cpu]"
	$(PIP) --editable ".[tensorrt-rtx]" || echo "TensorRT-RTX does not install here, so no engines will be built."
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.demo
	$(PIP) --editable ".[dev]"
# Only its Triton server is used, so its old pins do not matter.
	$(PIP) --no-deps nvidia-pytriton || echo "Triton does not install here, so its tests will skip."
	touch $@
