PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/ready
# These tests shorten the proxy's deadlines and then mostly wait, so they run apart from those that need the CPU.
SHORT_DEADLINES := tests/fleet/test_hangs.py tests/fleet/test_sick_engines.py
SIMULATOR := tests/model tests/plan
# The tests start many processes, which would each compile their modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-oldest test-simulator lint

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

demo: $(READY)
	@exec $(BIN)/pdsim demo

test: $(READY)
	$(BIN)/pytest -q -n 4 --dist worksteal $(addprefix --ignore=,$(SHORT_DEADLINES) $(SIMULATOR) tests/chaos)
	$(BIN)/pytest -q -n 4 --dist worksteal $(SHORT_DEADLINES)

test-oldest:
	mkdir -p .venv
	grep -oE '[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv/oldest.txt
	PIP_CONSTRAINT=$(CURDIR)/.venv/oldest.txt $(MAKE) test VENV=.venv/oldest

test-simulator: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal $(SIMULATOR)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

include $(wildcard */*.mk tests/*/*.mk)
