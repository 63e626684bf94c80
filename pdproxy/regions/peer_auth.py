"""Where other regions' calls come in: their requests, and their questions about this region."""

import math
from time import monotonic

import msgspec

from pdproxy.flow.context import RequestContext, replace
from pdproxy.flow.pools import Pools
from pdproxy.front.request import HttpRequest
from pdproxy.front.socket_writer import SocketWriter
from pdproxy.regions.charges import CHARGE_PATH, Charges
from pdproxy.regions.peer import STATUS_PATH, Status
from pdproxy.regions.router import RegionRouter
from pdproxy.regions.tokens import HEADER, SIGNATURE, UsedTokens


class PeerAuth:
    """Lets a request with a peer token in without a key or a rate limit: its own region has seen to those."""

    def __init__(
        self, regions: RegionRouter, pools: Pools, used: UsedTokens, charges: Charges, keep_alive_s: float
    ) -> None:
        self._used = used
        self._charges = charges
        self._regions = regions
        self._signer = regions.signer
        self._pools = pools
        self._keep_alive_s = keep_alive_s

    async def identify(self, context: RequestContext) -> RequestContext | None:
        """The request on the terms in its token. None if it has no token."""
        if HEADER not in context.client.headers:
            return None
        token = self._signer.accept(context.client.headers, context.client.path)
        if token.billed:
            self._charges.keep_at_end(context, token)
        await self._used.add(token)
        context.meter.leave_bill_to_entry_region()
        return replace(
            context,
            from_region=token.origin,
            tenant=token.tenant,
            session=token.session,
            priority=token.priority,
            share=token.share,
            group=token.group,
            flex=token.flex,
            needs_usage=token.billed,
            must_queue=token.insist,
            wants_heartbeat=token.heartbeat,
            check_body=token.check_body,
        )

    async def tell_status(self, request: HttpRequest, writer: SocketWriter) -> None:
        await self._used.add(self._signer.accept(request.headers, STATUS_PATH))
        body = msgspec.json.encode(self._status(_seconds(request.query.get("within_s", ""))))
        writer.reply(200, body, {SIGNATURE: self._signer.sign("status", request.headers[SIGNATURE], body)})

    async def tell_charge(self, request: HttpRequest, writer: SocketWriter) -> None:
        await self._used.add(token := self._signer.accept(request.headers, CHARGE_PATH))
        token.check_body(question := await request.read())
        writer.reply(200, await self._charges.answer(question))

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
