.PHONY: test-agents

# The agents run where only loopback exists, after the downloads, so they can reach nothing but the proxy.
test-agents: $(READY)
	$(BIN)/python -m tests.agents.install
	unshare -rn sh -c 'ip link set lo up && $(BIN)/pytest tests/agents -q --timeout 300 $(PYTEST_FLAGS)'
