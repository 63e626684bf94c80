.PHONY: demo-real

demo-real: $(READY)
	@exec $(BIN)/python -m scripts.demo_real
