"""Turns a workload's block ids into a chat request, so that equal ids give an equal prefix."""

from functools import lru_cache

import orjson
from xxhash import xxh3_64_hexdigest

from pdsim.engine.model import TOKEN_BYTES
from pdsim.workloads import BLOCK_TOKENS, Request

BLOCKS_PER_EXCHANGE = 32
_BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES
# Common words, so that a real tokenizer also finds about one token in every four bytes.
_WORDS = "and the for not you all can one out day get has new now old see"
_SPELL = {ord(f"{digit:x}"): f" {word}" for digit, word in enumerate(_WORDS.split())}
# The simulated engines' chat template adds these bytes. The text is cut by as much, to keep lengths exact.
_OPENING_BYTES = len("<|user|>\n")
_CLOSING_BYTES = len("<|end|>\n<|assistant|>\n")
_REPLY_BYTES = len("OK<|end|>\n")


def chat_body(request: Request, model: str, unique: str) -> bytes:
    """A conversation of user messages and short replies. `unique` fills what follows the last whole block."""
    ids = request.block_ids()
    # The last message keeps at least a block, so that it has room for the template.
    whole = max(0, len(ids) - 1) // BLOCKS_PER_EXCHANGE * BLOCKS_PER_EXCHANGE
    earlier = [
        _exchange(tuple(ids[at : at + BLOCKS_PER_EXCHANGE])) for at in range(0, whole, BLOCKS_PER_EXCHANGE)
    ]
    last_bytes = (request.input_tokens - whole * BLOCK_TOKENS) * TOKEN_BYTES
    last = "".join(map(_block, ids[whole:]))
    last += _block(unique) * -((len(last) - last_bytes) // _BLOCK_BYTES)
    last = last[_OPENING_BYTES : max(_OPENING_BYTES + 1, last_bytes - _CLOSING_BYTES)]
    settings = {
        "model": model,
        "max_tokens": request.output_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    messages = b"".join([*earlier, orjson.dumps({"role": "user", "content": last})])
    return b'%b,"messages":[%b]}' % (orjson.dumps(settings)[:-1], messages)


def _block(identity: int | str) -> str:
    words = xxh3_64_hexdigest(str(identity).encode()).translate(_SPELL)
    return words * (_BLOCK_BYTES // len(words))


@lru_cache(maxsize=8192)
def _exchange(ids: tuple[int, ...]) -> bytes:
    text = "".join(map(_block, ids))[_OPENING_BYTES : -_CLOSING_BYTES - _REPLY_BYTES]
    return b'{"role":"user","content":"%b"},{"role":"assistant","content":"OK"},' % text.encode()
