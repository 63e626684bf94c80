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


def most_output(api: Api, body: Body, context_tokens: int | None, claimed: int) -> int:
    limit = api.limit(body) or 0
    each = limit + _OVERSHOOT_TOKENS if limit > 0 else context_tokens or _LONGEST_CONTEXT_TOKENS
    if claimed <= each:
        return each
    return each * max(api.choices(body), body.integer("best_of") or 1) * api.prompts(body)
