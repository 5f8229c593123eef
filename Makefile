PYTHON ?= python3
ARGS ?= algo=appo env=pong
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: train quick test exhaustive benchmark reference lint types default-tests

train: .venv/core-installed
	$(BIN)/python train.py $(ARGS)

# The extras are installed without bytecode, which saves compiling all that is never imported.
quick test exhaustive benchmark: export PYTHONDONTWRITEBYTECODE =

quick: lint
	$(PYTEST) -m "not slow and not exhaustive"

# mypy uses one core, so it runs beside the tests.
test: lint
	$(MAKE) --jobs 2 --no-print-directory types default-tests

# The combinations of algorithms, environments and precisions that `make test` only samples.
exhaustive: .venv/all-installed
	$(PYTEST) -m exhaustive

benchmark: .venv/all-installed
	$(BIN)/python scripts/benchmark.py

reference: .venv/all-installed
	$(BIN)/python scripts/reference.py > reference.md

lint: .venv/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: .venv/all-installed
	$(BIN)/mypy

default-tests: .venv/all-installed
	$(PYTEST) -m "not exhaustive" --durations 40

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

# uv is several times as fast as pip. It does not read pip's settings, so it is given pip's indexes
# and told to choose among them as pip does.
pip_setting = $(or $($1),$(shell $(BIN)/pip config get global.$2 2>/dev/null))
.venv/all-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	@$(BIN)/uv pip install --python $(BIN)/python --index-strategy unsafe-best-match \
		$(addprefix --index-url=,$(call pip_setting,PIP_INDEX_URL,index-url)) \
		$(addprefix --extra-index-url=,$(call pip_setting,PIP_EXTRA_INDEX_URL,extra-index-url)) \
		--constraint constraints.txt --editable ".[all]"
	touch $@ .venv/core-installed
