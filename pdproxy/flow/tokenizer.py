"""Asking an endpoint about a request's tokens. This books nothing, and costs the engine no GPU work."""

import asyncio
from contextlib import suppress
from functools import partial

from pdproxy.apis import APIS, Api
from pdproxy.apis.answer import read_answer
from pdproxy.apis.as_chat import responses_as_chat
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal, too_long
from pdproxy.apis.events import EngineError
from pdproxy.apis.prompt import truncates
from pdproxy.apis.usage import Usage
from pdproxy.common.ids import random_id
from pdproxy.engines.base import Handshake, Leg, Request, Tokens, only
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.flow.aside import ask, send_aside
from pdproxy.flow.failure import verdict
from pdproxy.routing.claims import PREFILL

_MARGIN = 1.2
"""What a chat template may add to a prompt."""


async def tokenize(handshake: Handshake, endpoint: Endpoint, api: Api, body: Body) -> Tokens | None:
    """None if the engine has no way to say, refuses the request, fails, or takes too long."""
    return await handshake.tokenize(Request(api, body, random_id()), endpoint.peer, partial(ask, endpoint))


async def refuse_if_too_long(
    pool: Pool, endpoint: Endpoint, api: Api, body: Body, tokens: Tokens | None = None
) -> Usage | None:
    """Raise a Refusal if the request does not fit the model's context. `tokens` may be known already.

    Engines log each request that they refuse, so only one that seems too long is put to them. An engine that
    then computes the prompt has it in its cache. The usage is returned, so that this is not billed as a hit.
    """
    handshake, request, limit = pool.handshake, Request(api, body, random_id()), endpoint.facts.context_tokens
    if not limit or truncates(body):
        return None
    room = limit - max(1, (handshake.reserves_output and api.limit(body)) or 0)
    if not handshake.will_refuse(api, body, endpoint.facts):
        tokens = tokens or await _count(handshake, endpoint, request, room)
        if tokens is None or tokens.count <= room:
            return None
    if endpoint.role is PREFILL and (leg := handshake.length_check_leg(request, endpoint.peer)):
        salted = leg._replace(body=pool.salted(endpoint, leg.body))
        return await _check_length(handshake, endpoint, api, salted)
    if tokens is not None and tokens.exact and tokens.count > limit:
        raise too_long(tokens.count, limit)
    return None


async def _count(handshake: Handshake, endpoint: Endpoint, request: Request, room: int) -> Tokens | None:
    """The prompt's length, or the closest to it that the engine gives. None if it surely fits the room."""
    api, body, _ = request
    json_text = b"".join(body.raw(field) or b"" for field in api.prompt_fields)
    if len(json_text) * _MARGIN < room:  # A token is at least one byte.
        return None

    async def count(api: Api, body: Body) -> Tokens | None:
        question = request._replace(api=api, body=body)
        return await handshake.count_tokens(question, endpoint.peer, partial(ask, endpoint))

    if tokens := await count(api, body):
        return tokens
    if api.name == "responses" and (as_chat := await asyncio.to_thread(responses_as_chat, body)):
        tokens = await count(APIS["/v1/chat/completions"], as_chat)
    elif api.prompts(body) == 1:
        # The prompt's JSON has about as many tokens as its rendering, whatever kind of text it holds.
        as_text = only(body, "model").edited({"prompt": json_text.decode(errors="replace")})
        tokens = await count(APIS["/v1/completions"], as_text)
    return tokens and tokens._replace(exact=False)


async def _check_length(handshake: Handshake, endpoint: Endpoint, api: Api, leg: Leg) -> Usage | None:
    if (exchange := await send_aside(endpoint, leg)) is None:
        return None
    error = verdict(exchange, endpoint)
    if isinstance(error, Refusal) and (error.overflow or handshake.refuses_limit(error.message)):
        raise error
    with suppress(EngineError):
        return None if error else read_answer(api, exchange.body)[1]
    return None
