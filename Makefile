PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# The tests start hundreds of processes. Without cached bytecode, each would compile the whole source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test quick lint bench soak

# ARGS passes flags on: make run ARGS="--port 9000"
run: $(VENV)/.has-run
	@exec $(BIN)/emserve up --demo $(ARGS)

# Three processes keep two cores busy, since many tests wait for a lease or a retry.
# In the order of their names, the files end with short ones. xdist's own order ends with the soak.
test: $(VENV)/.has-dev
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# A minute of the engine's and the reader's tests, which start no service.
quick: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --dist loadfile @tests/quick.txt $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("emserve needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-run: TARGET := .
$(VENV)/.has-dev: TARGET := .[dev]
$(VENV)/.has-bench: TARGET := .[dev,bench]
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '$(TARGET)'
	@touch $@
