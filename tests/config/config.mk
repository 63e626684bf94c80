.PHONY: docs test-recipes

docs: $(READY)
	$(BIN)/python -m tests.config.reference

test-recipes: $(READY)
	$(BIN)/pytest -q --timeout 3600 tests/config/real_recipes.py
