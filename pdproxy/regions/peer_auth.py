"""Where other regions' calls come in: their requests, and their questions about this region."""

import math
from time import monotonic
from typing import Protocol

import msgspec
from aiohttp import web

from pdproxy.apis import Chat
from pdproxy.apis.errors import Refusal
from pdproxy.flow.context import RequestContext
from pdproxy.flow.pools import Pools
from pdproxy.front.socket_writer import SocketWriter
from pdproxy.regions.peer import STATUS_PATH, Status
from pdproxy.regions.router import RegionRouter
from pdproxy.regions.tokens import HEADER, SIGNATURE, UsedTokens


class ClientAuth(Protocol):
    async def let_in(self, context: RequestContext) -> None: ...

    async def admit(self, context: RequestContext) -> None: ...

    def leave(self, context: RequestContext) -> None: ...


class PeerAuth:
    """Lets a request with a peer token in without a key or a rate limit: its own region has seen to those."""

    def __init__(
        self, clients: ClientAuth, regions: RegionRouter, pools: Pools, used: UsedTokens, keep_alive_s: float
    ) -> None:
        self._used = used
        self._clients = clients
        self._regions = regions
        self._signer = regions.signer
        self._pools = pools
        self._keep_alive_s = keep_alive_s

    async def let_in(self, context: RequestContext) -> None:
        if HEADER not in context.client_headers:
            await self._clients.let_in(context)
            return
        token = self._signer.accept(context.client_headers, context.path)
        await self._used.add(token)
        context.from_region, context.tenant, context.session = token.origin, token.tenant, token.session
        context.priority, context.share, context.group = token.priority, token.share, token.group
        context.must_queue, context.check_body = token.insist, token.check_body
        context.wants_heartbeat = token.heartbeat
        context.meter.entry_region_bills = True

    async def admit(self, context: RequestContext) -> None:
        if not context.from_region:
            await self._clients.admit(context)

    def leave(self, context: RequestContext) -> None:
        self._clients.leave(context)

    async def tell_status(self, request: web.BaseRequest, writer: SocketWriter) -> None:
        try:
            await self._used.add(self._signer.accept(request.headers, STATUS_PATH))
            body = msgspec.json.encode(self._status(_seconds(request.query.get("within_s", ""))))
            writer.reply(
                200, body, {SIGNATURE: self._signer.sign("status", request.headers[SIGNATURE], body)}
            )
        except Refusal as refusal:
            writer.reply(refusal.status, Chat().error_body(refusal))

    def _status(self, within_s: float) -> Status:
        pools = [flow.pool for flow in self._pools.flows.values()]
        return Status(
            models={name: entry for pool in pools for name, entry in pool.models.items()},
            serving={name for pool in pools if pool.can_serve for name in pool.models},
            guests=self._regions.spilled.served_here(within_s, monotonic()),
            keep_alive_s=self._keep_alive_s,
        )


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.inf
