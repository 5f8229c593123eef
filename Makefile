PYTHON ?= python3
ARGS ?= algo=appo env=pong
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable
LINT := $(BIN)/ruff check . && $(BIN)/ruff format --check .
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: train quick test benchmark

train: .venv/core-installed
	$(BIN)/python train.py $(ARGS)

# The extras are installed without bytecode, which saves compiling all that is never imported.
quick test benchmark: export PYTHONDONTWRITEBYTECODE =

quick: .venv/all-installed
	$(LINT)
	$(PYTEST) -m "not slow"

test: .venv/all-installed
	$(LINT)
	$(BIN)/mypy
	$(PYTEST)

benchmark: .venv/all-installed
	$(BIN)/python scripts/benchmark.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/all-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[all]" --no-compile
	touch $@ .venv/core-installed
