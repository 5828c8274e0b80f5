PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python
TRITON := build/triton

.PHONY: test pytest test-slow test-triton lint reference demo gpu-check

test: lint pytest

pytest: MARKS = "not slow"
test-slow: MARKS = slow
# Idle threads spin, on a core that another worker needs.
pytest test-slow: export OMP_NUM_THREADS = 1
pytest test-slow: export ORT_INTRA_OP_NUM_THREADS = 1
# The tests' models take longer to compile than to run.
pytest test-slow: export XLA_FLAGS = --xla_backend_optimization_level=0
# Three workers keep two cores busy, since tests also wait for servers, downloads and each other's models.
# Ordered by their count of tests, the files with one long test would run last, alone.
pytest test-slow: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m $(MARKS)

# Triton has no back end for the project's Python. Later clients cap ml-dtypes, and of pytriton only the server is used.
test-triton: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python 3.12 $(TRITON)
	$(INSTALL) $(TRITON) --editable ".[test]" "tritonclient[http]<2.70"
	$(INSTALL) $(TRITON) --no-deps nvidia-pytriton
	$(TRITON)/bin/pytest tests/server/test_triton.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# After changing an option's declaration.
reference: $(VENV)/.dev
	$(BIN)/python -m tools.reference

demo: $(VENV)/.demo
	$(BIN)/python -m demo.run

# Installs nothing, so that it runs without a network: see docs/performance.md for what it needs.
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(if $(MODEL),--model $(MODEL))

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.demo: pyproject.toml | $(BIN)/uv
	$(INSTALL) $(VENV) --editable ".[export,cpu]"
	$(INSTALL) $(VENV) --editable ".[tensorrt-rtx]" || echo "TensorRT-RTX does not install here, so no engines will be built."
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.demo
	$(INSTALL) $(VENV) --editable ".[dev]"
	touch $@
