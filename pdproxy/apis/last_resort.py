"""Token counts for when no engine gave one and none could be asked.

They are used for bills, so they depend on the request alone: nothing is learned from other requests, and
the JSON is decoded first, so that its spacing and escapes make no difference.
"""

from typing import Any

from pdproxy.apis.base import Api
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import loads
from pdproxy.apis.unseen import TEMPLATE_FIELDS, embedded_tokens

BYTES_PER_TOKEN = 4
TOKENS_PER_MEDIA = 1000
_MEDIA_TYPES = frozenset(
    {"image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file"}
)
_TEXT_KEYS = frozenset({"text", "content", "thinking", "reasoning", "reasoning_content", "arguments"})


def prompt_tokens(api: Api, body: Body) -> int:
    """One token for every four bytes of text, and never more than the body has bytes."""
    if token_ids := api.token_ids(body):
        return token_ids
    size_bytes = embedded_tokens(body) * BYTES_PER_TOKEN
    for field in {*api.prompt_fields, *TEMPLATE_FIELDS, "input"}:
        if raw := body.raw(field):
            try:
                size_bytes += _prompt_bytes(loads(raw), is_schema=field == "tools")
            except ValueError:
                size_bytes += len(raw)
    return max(1, min(size_bytes // BYTES_PER_TOKEN, body.size_bytes))


def answer_text(answer: Any) -> str:
    """All that was generated in an unstreamed answer: its text, reasoning and tool arguments."""
    texts: list[str] = []
    todo = [answer]
    while todo:
        value = todo.pop()
        if isinstance(value, list):
            todo += reversed(value)
        elif isinstance(value, dict):
            texts += (text for key, text in value.items() if key in _TEXT_KEYS and isinstance(text, str))
            todo += (each for key, each in value.items() if key != "logprobs")
    return "".join(texts)


def text_tokens(text: str) -> int:
    return -(-_size_bytes(text) // BYTES_PER_TOKEN)


def _prompt_bytes(prompt: Any, *, is_schema: bool) -> int:
    """A tool's schema is rendered with its keys. Elsewhere only the values reach the model."""
    size_bytes, todo = 0, [prompt]
    while todo:
        value = todo.pop()
        if isinstance(value, str):
            size_bytes += _size_bytes(value)
        elif isinstance(value, list):
            todo += value
        elif not isinstance(value, dict):
            size_bytes += BYTES_PER_TOKEN
        elif is_schema:
            todo += (*value, *value.values())
        elif isinstance(kind := value.get("type"), str) and kind in _MEDIA_TYPES and "role" not in value:
            size_bytes += TOKENS_PER_MEDIA * BYTES_PER_TOKEN
        else:
            todo += value.values()
    return size_bytes


def _size_bytes(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))
