.PHONY: test-sick-engines bench-fleet

# make test-sick-engines ARGS='--engines sglang --sicknesses stopped --bare'
test-sick-engines: $(READY)
	$(BIN)/python -m tests.fleet.sick_fleet $(ARGS)

bench-fleet: $(READY)
	$(BIN)/python -m bench.fleet $(ARGS)
