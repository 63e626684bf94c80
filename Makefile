PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# These tests shorten the proxy's deadlines and then mostly wait, so they run apart from those that need the CPU.
SHORT_DEADLINES := tests/chaos tests/fleet/test_hangs.py tests/fleet/test_sick_engines.py
FLOORS := tests/model/test_floors.py

.PHONY: setup demo test test-floors lint

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

demo: $(READY)
	@exec $(BIN)/pdsim demo

test: $(READY)
	@$(BIN)/python -m compileall -q pdproxy sim  # The tests start many processes.
	$(BIN)/pytest -q -n 4 --dist worksteal $(addprefix --ignore=,$(SHORT_DEADLINES) $(FLOORS))
	$(BIN)/pytest -q -n 3 --dist worksteal $(SHORT_DEADLINES)

test-floors: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal $(FLOORS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

include $(wildcard */*.mk tests/*/*.mk)
