.PHONY: test-engines test-llamacpp test-mooncake

# The time limit covers the tests, not the first install of the engines.
ENGINE_TESTS = $(BIN)/pytest tests/real_engines -q -o timeout_func_only=true --timeout 600 \
	-W ignore::DeprecationWarning

test-engines: $(READY)
	$(ENGINE_TESTS) -k 'not llamacpp and not mooncake'

test-llamacpp: $(READY)
	$(ENGINE_TESTS) -k llamacpp

# Mooncake listens on every interface, so it runs where there is only loopback, after the downloads.
test-mooncake: $(READY)
	$(BIN)/python -c 'from tests.real_engines.install import *; model(), vllm(), sglang(), mooncake()'
	unshare -rn sh -c 'ip link set lo up && $(ENGINE_TESTS) -k mooncake'
