# Each target does its own set-up, in .venv. Only Python 3.10+ and make are needed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
# The tests of one file share a worker, since they may share a server or a browser.
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
# Compiles the C writer if it is missing or its sources have changed, and there is a compiler.
BUILD := $(BIN)/python tools/build_extension.py

.PHONY: demo test test-fast test-core test-sanitizers lint bench

demo: $(VENV)/.demo
	$(BUILD)
	$(BIN)/recorders demo

test: $(VENV)/.dev
	$(BUILD)
	$(PYTEST) $(ARGS)

# Every package, without the tests that start processes, servers or frameworks, or wait.
test-fast: $(VENV)/.dev
	$(BUILD)
	$(PYTEST) -m "not slow" $(ARGS)

# Needs no framework or vendor SDK, so it runs on every supported Python.
test-core: $(VENV)/.core
	$(BUILD)
	$(PYTEST) tests/capture tests/threads tests/analysis/goodput tests/test_importing.py tests/compatibility/test_format_1.py $(ARGS)

# The C writer under AddressSanitizer and UBSan, with warnings as errors. It needs GCC on Linux.
test-sanitizers: $(VENV)/.dev
	tools/sanitize.sh $(BIN)/python $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BUILD)
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	touch $@

$(VENV)/.demo: pyproject.toml | $(VENV)/.made
	$(INSTALL) --editable ".[gcp]"
	touch $@

$(VENV)/.core: pyproject.toml | $(VENV)/.made
	$(INSTALL) --editable . --group core
	touch $@

# torch goes first, so that no framework picks another build of it.
$(VENV)/.dev: pyproject.toml | $(VENV)/.made
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable ".[all]" --group dev
	touch $@
