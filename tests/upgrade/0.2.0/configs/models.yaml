# Two models. The first has a pool for long prompts, and one for everything else.
engine: sglang  # Settings up here are the defaults of every pool.

aliases:
  gpt-5: coder
  claude-haiku-4-5: small

pools:
  coder-long:
    models: [coder]
    shape: {min_prompt_tokens: 32000}
    ttft_target: 15
    prefill: [http://long-prefill-1:30000, http://long-prefill-2:30000]
    decode: [http://long-decode-1:30000]
  coder:
    models: [coder]
    prefill: [http://prefill-1:30000]
    decode: [http://decode-1:30000, http://decode-2:30000]
  small:
    models: [small]
    unsplit: [http://small-1:8000, http://small-2:8000]
