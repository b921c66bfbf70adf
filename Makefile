PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

PYTEST := $(BIN)/pytest -q
POOL := -n auto --maxprocesses 8 --dist worksteal

# pip compiles no bytecode here, since most of it would never be read. So Python must be free to keep what it compiles.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test test-cpu test-interpreted test-gpu test-fit test-windows test-builds test-installs benchmarks lint

demo: $(VENV)/installed
	$(BIN)/ninjaless demo

test: $(VENV)/installed-dev
	$(MAKE) -j3 lint test-interpreted test-cpu

test-cpu: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 TRITON_DISABLE_LINE_INFO=1 $(PYTEST) $(POOL) -m "not gpu and not interpreted"

test-interpreted: $(VENV)/installed-dev
	OMP_NUM_THREADS=1 TRITON_INTERPRET=1 $(PYTEST) -m interpreted

test-gpu: $(VENV)/installed-dev
	$(PYTEST) $(POOL) -m "gpu and not whole_gpu"
	$(PYTEST) -m whole_gpu

test-fit: $(VENV)/installed-dev
	NINJALESS_TEST_EVERY_ARCH=1 $(PYTEST) $(POOL) -m "not gpu" tests/*/test_cross_compile.py tests/sparse/test_kernels.py
	$(PYTEST) $(POOL) -m fit

WINDOWS_TESTS ?= tests/test_windows.py tests/test_cli.py tests/compat tests/diagnose tests/install tests/repairs tests/jit tests/runtime \
	tests/quant/test_checkpoints.py tests/quant/test_folders.py tests/release/test_stored_files.py \
	tests/safety/test_faults.py tests/sparse/test_kernels.py tests/*/test_cross_compile.py

test-windows: $(VENV)/installed-dev
	$(BIN)/python tools/under_wine.py -q -rfEs -m "not (gpu or interpreted or builds)" $(WINDOWS_TESTS)

test-builds test-installs: $(VENV)/installed-dev
	$(PYTEST) -m $(@:test-%=%)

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
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	# A second step, so that these follow torch's CUDA version: resolved together, pip may choose torch to suit them.
	[ "$$(uname)" = Darwin ] || $(BIN)/pip install -q "cuda-toolkit[cccl,crt,cudart,nvrtc]"
	touch $@
