.PHONY: chromium promtool screenshot

test: chromium promtool

# One package manager at a time, also under `make -j`.
chromium: redis
	@scripts/ensure-chromium

promtool: $(READY) chromium
	@scripts/ensure-promtool $(BIN)

screenshot: $(READY) chromium
	$(BIN)/python -m tests.observe.screenshot docs/status-page.png
