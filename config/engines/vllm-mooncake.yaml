# vLLM with MooncakeConnector. See docs/engines.md.
engine: vllm-mooncake
prefill:
  - url: http://127.0.0.1:8100
    bootstrap_port: 8998  # VLLM_MOONCAKE_BOOTSTRAP_PORT
decode: [http://127.0.0.1:8200]
