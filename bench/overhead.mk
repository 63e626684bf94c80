.PHONY: bench

# make bench ARGS='--parts race --rounds 5'
bench: $(READY) redis
	@PATH="$$PATH:/usr/sbin"; command -v nginx >/dev/null || scripts/install-package nginx
	PATH="$$PATH:/usr/sbin" $(BIN)/python -m bench.overhead $(ARGS)
