# vLLM over a shared store, such as Mooncake Store or LMCache. See docs/engines.md.
engine: vllm-store
prefill: [http://127.0.0.1:8100]
decode: [http://127.0.0.1:8200]
