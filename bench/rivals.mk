.PHONY: bench-rivals

# make bench-rivals TRACE=coding-agents.jsonl ARGS='--speed 20 --no-capacity'
bench-rivals: $(READY)
	$(BIN)/python bench/rivals.py $(or $(TRACE),agents) $(ARGS)
