# GLM 5.2 on eight H200s under SGLang, with one data-parallel rank on each GPU and HiCache in host memory.
version: 1
model: GLM 5.2
engine: sglang
source: The llm-d and SGLang teams' published figures for H200s.
assumed: [prefill_tokens_per_s, prefill_step_s, step_s, step_per_request_s, step_per_context_token_s]

gpus: 8
ranks: 8  # The figures below are for one rank.
kv_tokens: 261000  # Published.
host_tokens: 2190000  # Published.

# These give 16 cold prompts of 92,000 tokens a median TTFT within a tenth of the published 38.8 s.
prefill_tokens_per_s: 3500
prefill_step_s: 0.04
batch_tokens: 4096

# Borrowed from MiniMax-M2, as Dynamo's documentation gives it.
step_s: 0.0064
step_per_request_s: 0.000227
step_per_context_token_s: 1.6e-8

tokenize_tokens_per_s: 250000
tokenizers_per_rank: 1
