# GLM 5.2 on H200s, with INT4 weights.
version: 1
model: GLM 5.2
source: Cloudflare's published figures for H200s.
assumed: [gpus, kv_tokens, step_s, step_per_request_s]

prefill_tokens_per_s: 8660  # Published.
# Published: one request decodes 55% faster than with FP8 weights. That profile's own step is assumed.
step_s: 0.01285
step_per_request_s: 0.00015

gpus: 8
kv_tokens: 1370000  # The smaller weights leave more room; twice as much is a guess.

# With a draft model, add its length and the chance that each of its tokens is accepted,
# and make step_s the time of a step that drafts and verifies:
# speculative_tokens: 3
# speculative_acceptance: 0.7

# Measured on vLLM's API server, which tokenizes on one thread.
tokenize_tokens_per_s: 250000
tokenizers_per_rank: 1
