# TensorRT-LLM's context and generation servers. See docs/engines.md.
engine: trtllm
# handshake:
#   auth_key_file: /run/secrets/trtllm-key  # If the servers set internal_request_auth_key.
prefill: [http://127.0.0.1:8100]
decode: [http://127.0.0.1:8200]
