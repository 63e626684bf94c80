.PHONY: redis bench-ledger

test: redis

redis:
	@scripts/ensure-redis

bench-ledger: $(READY) redis
	$(BIN)/python -m bench.ledger
	$(BIN)/python -m bench.replicas
