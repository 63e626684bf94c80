.PHONY: haproxy

test: haproxy

haproxy:
	@scripts/ensure-haproxy
