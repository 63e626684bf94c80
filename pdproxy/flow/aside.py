"""Calls to an engine whose failure fails no attempt, and so counts against nobody's health.

They ask a question or release something. Every other call for a request goes through `legs.py`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from pdproxy.apis.rawjson import loads
from pdproxy.engines.base import Leg
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.upstream.exchange import Exchange

_TIMEOUT_S = 10.0

Send = Callable[[Endpoint, Leg], Awaitable[Exchange | None]]


async def send_aside(endpoint: Endpoint, leg: Leg, timeout_s: float | None = None) -> Exchange | None:
    """None if it takes too long."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s or _TIMEOUT_S):
            return await endpoint.origin.call(leg.path, leg.headers, leg.body.parts())
    return None


async def ask(endpoint: Endpoint, leg: Leg, send: Send = send_aside) -> Any:
    """The JSON of an endpoint's answer, or None if it gives none."""
    if leg.path in endpoint.server.routes.lacking or (exchange := await send(endpoint, leg)) is None:
        return None
    if exchange.status == 403:  # The route is turned off. A 404 may only be that of an unknown model.
        endpoint.server.routes.lacking.add(leg.path)
    with suppress(ValueError):
        return loads(exchange.body) if exchange.succeeded else None
    return None
