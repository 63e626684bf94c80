"""Asking an endpoint about a request's tokens. This books nothing, and costs the engine no GPU work."""

import asyncio
import os
from contextlib import suppress
from functools import partial
from typing import Any

from pdproxy.apis import APIS, Api
from pdproxy.apis.answer import read_answer
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import EngineError
from pdproxy.apis.rawjson import loads
from pdproxy.apis.usage import Usage
from pdproxy.engines.base import Handshake, Leg, Request, Tokens, only
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.failure import verdict
from pdproxy.upstream.exchange import Exchange

_MARGIN = 1.2
"""A length that is not the engine's own count of the real prompt may be too low by this factor."""


async def tokenize(
    handshake: Handshake, endpoint: Endpoint, api: Api, body: Body, *, timeout_s: float = 10.0
) -> Tokens | None:
    """None if the engine has no way to say, refuses the request, fails, or takes longer than `timeout_s`."""
    request = Request(api, body, os.urandom(16).hex())
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            return await handshake.tokenize(request, endpoint.peer, partial(_ask, endpoint))
    return None


async def may_overflow(
    handshake: Handshake, endpoint: Endpoint, api: Api, body: Body, tokens: Tokens | None, estimate: int
) -> bool:
    """Whether the request comes close enough to the context length for `check_length` to be worth a call.

    `tokens` is what `tokenize` gave, and `estimate` is routing's guess at the prompt's length.
    """
    if not (context_tokens := endpoint.facts.context_tokens):
        return False
    room = context_tokens - max(1, api.limit(body) or 0)
    if tokens is not None:
        return tokens.count * (1 if tokens.exact else _MARGIN) >= room
    json_text = b"".join(body.raw(field) or b"" for field in api.prompt_fields)
    if len(json_text) * _MARGIN < room:  # A token is at least one byte.
        return False
    # The prompt's JSON has about as many tokens as its rendering, whatever kind of text it holds.
    as_text = only(body, "model").edited({"prompt": json_text.decode(errors="replace")})
    rough = await tokenize(handshake, endpoint, APIS["/v1/completions"], as_text)
    return (rough.count if rough else estimate) * _MARGIN >= room


async def check_length(
    handshake: Handshake, endpoint: Endpoint, api: Api, body: Body, *, timeout_s: float = 10.0
) -> Usage | None:
    """Raise the prefill endpoint's own Refusal if the request does not fit the model's context.

    An engine that computes the prompt, when it should have refused the call, now has it in its cache. Then
    the usage is returned, so that the request is not billed as a cache hit.
    """
    leg = handshake.length_check_leg(Request(api, body, os.urandom(16).hex()), endpoint.peer)
    if leg is None:
        return None
    with suppress(TimeoutError, EngineError):
        async with asyncio.timeout(timeout_s):
            exchange = await _send(endpoint, leg)
        error = verdict(exchange, endpoint)
        if isinstance(error, Refusal) and (error.overflow or handshake.refuses_limit(error.message)):
            raise error
        return None if error else read_answer(api, exchange.body)[1]
    return None


async def _ask(endpoint: Endpoint, leg: Leg) -> Any:
    exchange = await _send(endpoint, leg)
    if exchange.error is None and exchange.status == 200:
        with suppress(ValueError):
            return loads(exchange.body)
    return None


async def _send(endpoint: Endpoint, leg: Leg) -> Exchange:
    exchange = endpoint.origin.post(leg.path, leg.headers, leg.body.parts())
    try:
        await exchange.wait()
    finally:
        exchange.abort()
    return exchange
