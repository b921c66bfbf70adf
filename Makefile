PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test test-gpu test-builds test-installs benchmarks lint

demo: $(VENV)/installed
	$(BIN)/ninjaless demo

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "not gpu and not interpreted"
	TRITON_INTERPRET=1 $(BIN)/pytest -q -n auto --maxprocesses 8 -m interpreted

test-gpu: $(VENV)/installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "gpu and not whole_gpu"
	$(BIN)/pytest -q -m whole_gpu

test-builds test-installs: $(VENV)/installed-dev
	$(BIN)/pytest -q -m $(@:test-%=%)

benchmarks: $(VENV)/installed-dev
	$(BIN)/python -m tools.publish_benchmarks

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q -e ".[slang]"
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q -e ".[dev]"
	# A second step, so that these follow torch's CUDA version: resolved together, pip may choose torch to suit them.
	[ "$$(uname)" = Darwin ] || $(BIN)/pip install -q "cuda-toolkit[cccl,crt,cudart,nvrtc]"
	touch $@
