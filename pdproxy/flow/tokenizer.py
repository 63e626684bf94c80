"""Asking an endpoint how it tokenizes a request. This books nothing, and costs the engine no GPU work."""

import asyncio
import os
from contextlib import suppress
from functools import partial
from typing import Any

from pdproxy.apis import Api
from pdproxy.apis.body import Body
from pdproxy.apis.rawjson import loads
from pdproxy.engines.base import Handshake, Leg, Request, Tokens
from pdproxy.fleet.endpoint import Endpoint


async def tokenize(
    handshake: Handshake, endpoint: Endpoint, api: Api, body: Body, *, timeout_s: float = 10.0
) -> Tokens | None:
    """None if the engine has no way to say, refuses the request, fails, or takes longer than `timeout_s`."""
    request = Request(api, body, os.urandom(16).hex())
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            return await handshake.tokenize(request, endpoint.peer, partial(_ask, endpoint))
    return None


async def _ask(endpoint: Endpoint, leg: Leg) -> Any:
    exchange = endpoint.origin.post(leg.path, leg.headers, leg.body.parts())
    try:
        await exchange.wait()
    finally:
        exchange.abort()
    if exchange.error is None and exchange.status == 200:
        with suppress(ValueError):
            return loads(bytes(exchange.body))
    return None
