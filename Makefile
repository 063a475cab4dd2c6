# Each target does its own set-up, in .venv. Only Python 3.10+ and make are needed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: demo test test-core lint bench

demo: $(VENV)/.demo
	$(BIN)/recorders demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(ARGS)

# Needs no framework or vendor SDK, so it runs on every supported Python.
test-core: $(VENV)/.core
	$(BIN)/python -m pytest tests/capture tests/threads tests/analysis/goodput tests/test_importing.py tests/compatibility/test_format_1.py $(ARGS)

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
