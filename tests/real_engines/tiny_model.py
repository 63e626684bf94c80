"""An engine with one small layer of random weights, so that a CPU can hold prompts of an agent's length.

It has SmolLM2's tokenizer and template. Its text is noise, but its scheduler and caches are the real ones.
"""

import json

from tests.real_engines.launches import VLLM_BLOCK_TOKENS, Launch

_WIDTH = 64
_VOCABULARY = 49_152
_KV_BYTES_PER_TOKEN = 2 * _WIDTH * 4  # A key and a value, in float32.


def tiny(launch: Launch, context_tokens: int) -> Launch:
    """`launch` with that model, and with a cache that holds just one prompt of the full length."""
    model = _model(context_tokens)
    cache_bytes = (context_tokens + 4 * VLLM_BLOCK_TOKENS) * _KV_BYTES_PER_TOKEN
    command = [*launch.command, "--load-format=dummy", f"--hf-overrides={json.dumps(model)}"]
    for flag, value in (("--max-model-len", context_tokens), ("--kv-cache-memory-bytes", cache_bytes)):
        command[command.index(flag) + 1] = str(value)
    return launch._replace(command=command)


def tiny_sglang(launch: Launch, context_tokens: int) -> Launch:
    """The same for SGLang. One token in twenty ends an answer, so that answers are short."""
    model = _model(context_tokens) | {"eos_token_id": list(range(0, _VOCABULARY, 20))}
    command = [*launch.command, "--load-format=dummy", f"--json-model-override-args={json.dumps(model)}"]
    for flag, value in (("--context-length", context_tokens), ("--max-total-tokens", 2 * context_tokens)):
        command[command.index(flag) + 1] = str(value)
    return launch._replace(command=command)


def _model(context_tokens: int) -> dict[str, int]:
    sizes = dict.fromkeys(("hidden_size", "head_dim", "intermediate_size"), _WIDTH)
    ones = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    return sizes | ones | {"max_position_embeddings": context_tokens}
