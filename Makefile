PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
REQUIREMENTS ?= requirements.txt
READY := $(VENV)/.ready
DEV_READY := $(VENV)/.ready-dev
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: run test test-oldest fuzz lint bench notebook sanitize

run: $(READY)
	$(BIN)/python -m numba_gelu_sum $(ARGS)

# The workers share the cores, so PyTorch's idle threads must sleep and not spin.
test: $(DEV_READY)
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest REQUIREMENTS=requirements-oldest.txt

fuzz: $(DEV_READY)
	PYTHONPATH=.:tests/support OMP_WAIT_POLICY=passive $(BIN)/python tests/fuzz.py $(ARGS)

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(DEV_READY)
	$(BIN)/python -m benchmarks $(ARGS)

notebook: $(DEV_READY)
	$(INSTALL) "jupyterlab>=4,<5"
	$(BIN)/python -m jupyterlab notebooks/walkthrough.ipynb $(ARGS)

# Without PyTorch's cache each tensor is its own allocation, so an overrun shows.
sanitize: $(DEV_READY)
	for tool in memcheck racecheck; do \
	  PYTHONPATH=.:tests/support PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool \
	    --error-exitcode 1 --report-api-errors no $(BIN)/python tests/sanitize.py || exit 1; \
	done

$(READY): $(REQUIREMENTS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --requirement $(REQUIREMENTS)
	@touch $@

# The first list is named again, so that no tool can change its versions.
$(DEV_READY): $(READY) requirements-dev.txt
	$(INSTALL) --requirement $(REQUIREMENTS) --requirement requirements-dev.txt
	@touch $@
