"""Limits on the lists in a request. Each item costs work that its bytes do not show."""

from pdproxy.apis.base import Api, is_batch
from pdproxy.apis.body import MAX_DECODED_BYTES, Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import has_more_items, has_more_objects

MAX_PROMPTS = 2048
"""As for the inputs of OpenAI's embeddings."""
MAX_ANSWERS = 16_384
MAX_TURNS = 100_000
"""As for the messages of Anthropic's API."""


def check_sizes(api: Api, body: Body, *, generates: bool) -> None:
    """Raises a Refusal for a request over a limit, having read no further than that limit."""
    if len(body.raw("model") or b"") > MAX_DECODED_BYTES:
        raise Refusal(400, "invalid_value", "`model` is far too long to be a model's name.", param="model")
    for field in body.fields.keys() & {"prompt", "text", "input_ids", "input"}:
        if is_batch(raw := body.raw(field)) and has_more_items(raw, MAX_PROMPTS):
            raise _too_many(field, f"`{field}` may hold at most {MAX_PROMPTS:,} prompts.")
    if api.turns_field and has_more_objects(body.raw(api.turns_field), MAX_TURNS):
        raise _too_many(api.turns_field, f"`{api.turns_field}` may hold at most {MAX_TURNS:,} objects.")
    if generates and (choices := api.choices(body)) > 1 and choices * api.prompts(body) > MAX_ANSWERS:
        raise _too_many("n", f"`n` times the number of prompts may be at most {MAX_ANSWERS:,}.")


def _too_many(field: str, message: str) -> Refusal:
    return Refusal(400, "too_many_items", message, param=field)
