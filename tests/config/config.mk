.PHONY: docs test-recipes test-kubernetes

docs: $(READY)
	$(BIN)/python -m tests.config.reference

test-recipes: $(READY)
	$(BIN)/pytest -q --timeout 3600 tests/config/real_recipes.py

# Needs kube-apiserver, kubectl and etcd on the PATH.
test-kubernetes: $(READY)
	$(BIN)/pytest -q --timeout 600 tests/fleet/real_kubernetes.py
