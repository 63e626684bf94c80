"""The most tokens that a request can have caused. Each bound is worked out only as far as `claimed` needs."""

import re

from pdproxy.apis.base import Api
from pdproxy.apis.body import Body

TEMPLATE_TOKENS = 8192
"""The most that a chat template adds to a prompt, beyond two tokens for each byte of the body."""
_LONGEST_CONTEXT_TOKENS = 16 * 1024**2
_OVERSHOOT_TOKENS = 64
"""Speculative decoding can pass a limit by a few tokens."""
_MEDIA = re.compile(rb'"(?:input_)?(?:image|video|audio|file|document)(?:_url|_data)?"')


def most_prompt(api: Api, body: Body, context_tokens: int | None, claimed: int) -> int:
    most = 2 * body.size_bytes + TEMPLATE_TOKENS
    if claimed <= most:
        return most
    most *= api.choices(body)
    if any(map(_MEDIA.search, body.fields.values())):  # A short URL can stand for a long video.
        return max(most, context_tokens or _LONGEST_CONTEXT_TOKENS)
    return most


def output_limit(api: Api, body: Body) -> int | None:
    """The highest that the request states. Engines differ in their defaults, and in the field that wins."""
    sampling = api.sampling(body)
    limits = [sampling.integer(field) or 0 for field in api.limit_fields if sampling.raw(field)]
    if limits and body.raw("n_predict"):  # It is llama.cpp's alone, so it can only raise a limit.
        limits.append(body.integer("n_predict") or 0)
    return max(limits) if limits and min(limits) > 0 else None


def most_output(api: Api, body: Body, context_tokens: int | None, claimed: int) -> int:
    limit = output_limit(api, body)
    each = limit + _OVERSHOOT_TOKENS if limit else context_tokens or _LONGEST_CONTEXT_TOKENS
    if claimed <= each:
        return each
    choices = max(api.choices(body), body.integer("best_of") or 1, body.integer("n_cmpl") or 1)
    return each * choices * api.prompts(body)
