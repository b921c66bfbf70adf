PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-gpu test-builds lint

demo: $(VENV)/installed
	$(BIN)/ninjaless demo

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "not gpu and not interpreted"
	TRITON_INTERPRET=1 $(BIN)/pytest -q -n auto --maxprocesses 8 -m interpreted

test-gpu: $(VENV)/installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup -m gpu

test-builds: $(VENV)/installed-dev
	$(BIN)/pytest -q -m builds

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[slang]" numpy
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	# A second step, so that these follow torch's CUDA version: resolved together, pip may choose torch to suit them.
	[ "$$(uname)" = Darwin ] || $(BIN)/pip install -q "cuda-toolkit[cccl,crt,cudart,nvrtc]"
	touch $@
