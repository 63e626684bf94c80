# vLLM with NixlPushConnector. See docs/engines.md.
engine: vllm-push
prefill: [http://127.0.0.1:8100]
decode: [http://127.0.0.1:8200]
