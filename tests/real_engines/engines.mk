.PHONY: test-engines

# The time limit covers the tests, not the first install of the engines.
ENGINE_TESTS = $(BIN)/pytest tests/real_engines -q -o timeout_func_only=true --timeout 600 $(ARGS)

test-engines: $(READY)
	$(ENGINE_TESTS)
