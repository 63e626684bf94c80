.PHONY: test-chart test-kubernetes

# Both use the programs on the PATH, and get those that are missing from conda-forge with micromamba.
test-chart: $(READY) promtool redis
	$(BIN)/pytest -q --timeout 600 tests/deploy/real_helm.py

# It also needs npm, for the schemas of the custom resources.
test-kubernetes: $(READY) redis
	$(BIN)/pytest -q --timeout 900 tests/deploy/real_kubernetes.py
