# vLLM with NixlPushConnector. See docs/engines/vllm.md.
engine: vllm-push
prefill: [http://127.0.0.1:8100]
decode: [http://127.0.0.1:8200]
