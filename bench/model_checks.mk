.PHONY: check-model check-model-vllm check-model-dynamo check-model-glm

# make check-model TRACE=coding-agents.jsonl
check-model: check-model-vllm check-model-dynamo check-model-glm

check-model-vllm: $(READY)
	$(BIN)/python -m bench.model_checks.vllm_scheduler $(or $(TRACE),agents)

check-model-dynamo: $(READY)
	$(BIN)/python -m bench.model_checks.dynamo $(or $(TRACE),agents)

check-model-glm: $(READY)
	$(BIN)/python -m bench.model_checks.glm $(or $(TRACE),agents)
