PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CXX_FOLDERS := custom_ops gpu_kernels unittests
CXX_SOURCES = $(shell find $(CXX_FOLDERS) -type f -regex '.*\.\(cc\|cu\|cuh\|h\)')

.PHONY: demo test plugin test-plugin sanitize lint build clean

demo: build
	$(BIN)/python examples/demo.py

# A worker on each core, but on a GPU no more than its memory bears. ARGS=-n0 is one process.
WORKERS ?= $(if $(filter --gpu,$(ARGS))$(filter test-plugin,$(MAKECMDGOALS)),12,1024)
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
  $(BIN)/python -m pytest -n auto --maxprocesses $(WORKERS) --dist worksteal

# On a GPU: make test ARGS=--gpu. Otherwise the GPUs are hidden, since paddlepaddle-gpu would choose
# one in every process that a test starts, whether or not the kernels run on it.
test: build $(VENV)/.has-test
ifeq ($(filter --gpu,$(ARGS)),)
	@echo "Testing on the CPU, as ARGS=--gpu is not given."
	CUDA_VISIBLE_DEVICES= $(PYTEST) $(ARGS)
else
	$(PYTEST) $(ARGS)
endif

# A CUDA device for Paddle's CPU wheel, and the GPU tests on it.
plugin: build
	$(BIN)/python -m build_support.cuda_plugin

test-plugin: plugin $(VENV)/.has-test
	CUSTOM_DEVICE_ROOT='$(abspath build/plugin)' $(PYTEST) --gpu -m 'not host' $(ARGS)

sanitize: build $(VENV)/.has-test
	$(BIN)/python -m build_support.for_racecheck
	cd unittests && '$(abspath $(BIN))/python' -m sanitizer $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

build:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("error: PYTHON must be 3.10 or later")'
	@$(PYTHON) -m build_support.environment $(VENV)
	$(BIN)/python setup_ops.py install

# Installs one of pyproject.toml's extras.
$(VENV)/.has-%: pyproject.toml | build
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

clean:
	rm -rf build dist python_api/paddle_qgemm/_lib
