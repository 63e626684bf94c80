.PHONY: combinations

# One case again, with the proxies' warnings: make combinations ARGS='--first 1234 --cases 1 --log'
combinations: $(READY)
	$(BIN)/python -m tests.combinations $(ARGS)
