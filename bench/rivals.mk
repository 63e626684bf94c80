.PHONY: bench-rivals

# make bench-rivals TRACE=coding-agents.jsonl ARGS='--cases tier --seeds 1 2 3'
bench-rivals: $(READY)
	$(BIN)/python -m bench.rivals $(or $(TRACE),agents) $(ARGS)
