.PHONY: bench-agentx bench-migration

# make bench-agentx TRACES=FOLDER ARGS='--side-by-side --fleets host-tier --seeds 1 2 3'
bench-agentx: $(READY)
	$(if $(TRACES),,$(error Name a folder of WEKA's traces, as in `make bench-agentx TRACES=FOLDER`))
	$(BIN)/python -m bench.agentx '$(TRACES)' $(ARGS)

# make bench-migration TRACES=FOLDER ARGS='--steps watch predict'
bench-migration: $(READY)
	$(if $(TRACES),,$(error Name a folder of WEKA's traces, as in `make bench-migration TRACES=FOLDER`))
	$(BIN)/python -m bench.agentx.migration '$(TRACES)' $(ARGS)
