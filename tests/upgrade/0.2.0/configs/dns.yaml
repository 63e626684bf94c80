# An endpoint for each address of a name: a headless Service, a Compose service, a Consul name.
prefill: [dns+http://prefill:8000]
decode: [dns+http://decode:8000]
