# GLM 5.2 on H200s, with FP8 weights.
version: 1
model: GLM 5.2
source: Cloudflare's published figures for H200s.
assumed: [gpus, kv_tokens, step_s, step_per_request_s]

prefill_tokens_per_s: 10160  # Published.

gpus: 8
kv_tokens: 686000  # Borrowed from Kimi K2.6.
step_s: 0.02
step_per_request_s: 0.00015

# Measured on vLLM's API server, which tokenizes on one thread.
tokenize_tokens_per_s: 250000
tokenizers_per_rank: 1
