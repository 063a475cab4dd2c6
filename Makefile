# Each target does its own set-up, in .venv. Only Python 3.10+ and make are needed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
# The tests of one file share a worker, since they may share a server or a browser.
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-fast test-core lint bench

demo: $(VENV)/.demo
	$(BIN)/recorders demo

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

# Every package, without the tests that start processes, servers or frameworks, or wait.
test-fast: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

# Needs no framework or vendor SDK, so it runs on every supported Python.
test-core: $(VENV)/.core
	$(PYTEST) tests/capture tests/threads tests/analysis/goodput tests/test_importing.py tests/compatibility/test_format_1.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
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
