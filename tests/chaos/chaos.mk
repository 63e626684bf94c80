.PHONY: test-chaos chaos fuzz

test-chaos: $(READY) redis
	$(BIN)/pytest -q -n 3 --dist worksteal tests/chaos

# make chaos ARGS='--engine sglang --seed 2'
chaos: $(READY) redis
	$(BIN)/python -m tests.chaos.run $(ARGS)

fuzz: $(READY)
	$(BIN)/pip install --quiet atheris
	mkdir -p out
	$(BIN)/python -m tests.chaos.fuzz -max_total_time=$(or $(SECONDS),300) -artifact_prefix=out/
