"""A prompt in an engine's tokens, for `/v1/responses/input_tokens` and for the proxy's own needs."""

import asyncio
from contextlib import suppress
from functools import partial
from time import monotonic

from pdproxy.apis import APIS, Api
from pdproxy.apis.as_chat import responses_as_chat
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.apis.usage import count
from pdproxy.engines.base import Leg, Request, Tokens, only
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.aside import ask
from pdproxy.flow.attempt import Serve
from pdproxy.flow.attempts.forward import Forward
from pdproxy.flow.context import Progress, RequestContext, open_context, replace
from pdproxy.flow.deadlines import Deadlines
from pdproxy.flow.failure import Cause, Failure
from pdproxy.flow.writer import BufferWriter
from pdproxy.upstream.exchange import Exchange

PATH = "/v1/responses/input_tokens"
_NO_SUCH_ROUTE = (403, 404, 405, 501)


class CountInput(Forward):
    _refusal: Refusal | None = None
    """An engine's complaint about the request itself, as opposed to a route that it lacks."""

    async def _carry_out(self) -> None:
        context = self.context
        context.api.check(context.body)
        if (tokens := await self._tokenize(context.api, context.body)) is None:
            if context.is_helper and self._legs.reached_engine and not context.progress.retries:
                raise Failure(Cause.ERROR, self._endpoint, 404)  # Another may have a route that it lacks.
            raise self._refusal or Refusal(400, "unsupported", "This model's engine cannot count this input.")
        answer = {"object": "response.input_tokens", "input_tokens": tokens.count}
        context.writer.reply(200, dumps([*tokens] if context.is_helper else answer))

    async def _tokenize(self, api: Api, body: Body) -> Tokens | None:
        endpoint, request = self._endpoint, Request(api, body, self.context.id)
        ask_endpoint = partial(ask, endpoint, send=self._send)
        tokens = await self.pool.handshake.tokenize(request, endpoint.peer, ask_endpoint)
        if tokens is not None or api.name != "responses":
            return tokens
        if (length := count(await ask_endpoint(Leg(PATH, body)), "input_tokens")) is not None:
            return Tokens(length, None)
        as_chat = await asyncio.to_thread(responses_as_chat, body)  # Most engines can tokenize only that.
        return await self._tokenize(APIS["/v1/chat/completions"], as_chat) if as_chat else None

    async def _send(self, endpoint: Endpoint, leg: Leg) -> Exchange:
        exchange = self._legs.send(endpoint, leg)
        await exchange.wait()
        try:
            if exchange.error is not None or exchange.status not in _NO_SUCH_ROUTE:
                await self._legs.outcome(exchange, endpoint)
        except Refusal as refusal:
            self._refusal = self._refusal or refusal
        return exchange


async def tokenize_in_pool(
    context: RequestContext, serve: Serve, api: Api, body: Body, timeout_s: float
) -> Tokens | None:
    """Tokenize with a request of the proxy's own, in which each endpoint gets half of the time.

    It has its own retries and leaves no record, so it also serves a request that has ended.
    """
    own, writer = context.progress, BufferWriter()
    deadlines = Deadlines(context.deadlines.settings, monotonic(), True, longest_attempt_s=timeout_s / 2)
    helper = open_context(context.id, PATH, api, context.client, deadlines, context.estimator, writer)
    progress = Progress([*own.attempts], model=own.model, avoid=set(own.avoid))
    with suppress(Refusal, TimeoutError):
        async with asyncio.timeout(timeout_s):
            await serve(replace(helper, progress=progress, body=body, tenant=context.tenant, is_helper=True))
        return Tokens(*loads(writer.body))
    return None


def as_prompt(body: Body, text: str) -> Body:
    """A completions request that tokenizes to just this text, on the model of `body`."""
    return only(body, "model").edited({"prompt": text, "add_special_tokens": False})
