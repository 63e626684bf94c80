.PHONY: results

# make results TRACES=folder ARGS='--only fleets ablations'
results: $(READY)
	$(BIN)/python -m bench.results $(or $(TRACES),$(error set TRACES to the folder with the traces)) \
		$(or $(RUNS),.venv/runs.jsonl) $(ARGS)

.PHONY: check-autoscaling

# make check-autoscaling TRACE=coding-agents.jsonl
check-autoscaling: $(READY)
	$(BIN)/python -m bench.autoscaling $(or $(TRACE),agents) $(ARGS)
