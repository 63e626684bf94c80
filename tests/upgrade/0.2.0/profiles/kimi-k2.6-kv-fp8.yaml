# Kimi K2.6 on H200s, with the KV cache in FP8.
version: 1
model: Kimi K2.6
kv_dtype: fp8
source: Cloudflare's published figures for H200s.
assumed: [gpus, prefill_tokens_per_s, step_per_request_s]

kv_tokens: 1370000  # Published.
# Published: 2,192 tokens/s at 64 requests, which is 29.2 ms a step. How it divides is assumed.
step_s: 0.0196
step_per_request_s: 0.00015

gpus: 8
prefill_tokens_per_s: 10160  # Borrowed from GLM 5.2.

# Measured on vLLM's API server, which tokenizes on one thread.
tokenize_tokens_per_s: 250000
tokenizers_per_rank: 1
