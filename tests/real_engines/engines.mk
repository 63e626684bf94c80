.PHONY: test-engines test-vllm test-sglang test-llamacpp test-mooncake

# The time limit covers the tests, not the first install of the engines.
ENGINE_TESTS = $(BIN)/pytest tests/real_engines -q -o timeout_func_only=true --timeout 600 \
	-W ignore::DeprecationWarning

# The two halves share no server, but side by side they can need over 24 GB of memory.
test-engines: test-vllm test-sglang

test-vllm: $(READY)
	$(ENGINE_TESTS) -k 'not sglang and not llamacpp and not mooncake'

test-sglang: $(READY)
	$(ENGINE_TESTS) -k 'sglang and not mooncake'

test-llamacpp: $(READY)
	$(ENGINE_TESTS) -k llamacpp

# Mooncake listens on every interface, so it runs where there is only loopback, after the downloads.
test-mooncake: $(READY)
	@scripts/ensure-ibverbs
	$(BIN)/python -c 'from tests.real_engines.install import *; model(), vllm(), sglang(), mooncake()'
	unshare -rn sh -c 'ip link set lo up && $(ENGINE_TESTS) -k mooncake'
