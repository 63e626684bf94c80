.PHONY: bench-agentx

# make bench-agentx TRACES=FOLDER ARGS='--side-by-side --fleets host-tier --seeds 1 2 3'
bench-agentx: $(READY)
	$(if $(TRACES),,$(error Name a folder of WEKA's traces, as in `make bench-agentx TRACES=FOLDER`))
	$(BIN)/python -m bench.agentx '$(TRACES)' $(ARGS)
