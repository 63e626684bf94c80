"""`/v1/responses/input_tokens`: the length of a Responses request's prompt, by an engine's tokenizer."""

import asyncio
from contextlib import suppress
from typing import Any

from pdproxy.apis import APIS
from pdproxy.apis.as_chat import responses_as_chat
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.apis.usage import count
from pdproxy.engines.base import Leg, Request
from pdproxy.flow.attempts.forward import Forward

PATH = "/v1/responses/input_tokens"


class CountInput(Forward):
    _refusal: Refusal | None = None
    """An engine's complaint about the request itself, as opposed to a route that it lacks."""

    async def _carry_out(self) -> None:
        context = self.context
        context.api.check(context.body)
        tokens = await self._count(Request(context.api, context.body, context.id))
        if tokens is None:
            tokens = count(await self._ask(Leg(PATH, context.body)), "input_tokens")
        if tokens is None and (as_chat := await asyncio.to_thread(responses_as_chat, context.body)):
            tokens = await self._count(Request(APIS["/v1/chat/completions"], as_chat, context.id))
        if tokens is None:
            raise self._refusal or Refusal(400, "unsupported", "This model's engine cannot count this input.")
        context.writer.reply(200, dumps({"object": "response.input_tokens", "input_tokens": tokens}))

    async def _count(self, request: Request) -> int | None:
        tokens = await self.pool.handshake.tokenize(request, self._endpoint.peer, self._ask)
        return tokens.count if tokens else None

    async def _ask(self, leg: Leg) -> Any:
        exchange = self._legs.send(self._endpoint, leg)
        await exchange.wait()
        if exchange.error is None and exchange.status in (403, 404, 405, 501):
            return None
        try:
            await self._legs.outcome(exchange, self._endpoint)
        except Refusal as refusal:
            self._refusal = self._refusal or refusal
            return None
        with suppress(ValueError):
            return loads(exchange.body)
        return None
