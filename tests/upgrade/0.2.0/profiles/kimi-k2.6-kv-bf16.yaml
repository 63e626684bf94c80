# Kimi K2.6 on H200s, with the KV cache in BF16.
version: 1
model: Kimi K2.6
kv_dtype: bf16
source: Cloudflare's published figures for H200s.
assumed: [gpus, prefill_tokens_per_s, step_s, step_per_request_s]

kv_tokens: 686000  # Published.

gpus: 8
prefill_tokens_per_s: 10160  # Borrowed from GLM 5.2.
step_s: 0.0196  # As with KV in FP8.
step_per_request_s: 0.00015

# Measured on vLLM's API server, which tokenizes on one thread.
tokenize_tokens_per_s: 250000
tokenizers_per_rank: 1
