"""Where other regions' calls come in: their requests, and their questions about this region."""

import math
from collections.abc import Mapping
from time import monotonic
from typing import Any

import msgspec
from aiohttp import web

from pdproxy.apis import Chat
from pdproxy.apis.errors import Refusal
from pdproxy.flow.call import Call
from pdproxy.flow.pools import Pools
from pdproxy.front.clients import Gate
from pdproxy.front.reply import Reply
from pdproxy.regions.neighbour import Status
from pdproxy.regions.passport import HEADER, SIGNATURE
from pdproxy.regions.regions import Regions


class Border:
    """A gate that lets a request with a passport through, since the region that issued it has charged it."""

    def __init__(self, gate: Gate, regions: Regions, pools: Pools) -> None:
        self._gate = gate
        self._regions = regions
        self._notary = regions.notary
        self._pools = pools

    def identify(self, headers: Mapping[str, str]) -> str:
        return self._notary.read(headers).tenant if HEADER in headers else self._gate.identify(headers)

    def visible(self, tenant: str, models: dict[str, Any]) -> dict[str, Any]:
        return self._gate.visible(tenant, models)

    async def admit(self, call: Call) -> None:
        if HEADER not in call.client_headers:
            await self._gate.admit(call)
            return
        passport = self._notary.read(call.client_headers)
        call.report.from_region, call.report.session = passport.origin, passport.session
        call.priority, call.share, call.group = passport.priority, passport.share, passport.group

    async def tell_status(self, request: web.BaseRequest) -> web.StreamResponse:
        reply = Reply(request, {})
        try:
            self._notary.read(request.headers)
            body = msgspec.json.encode(self._status(_seconds(request.query.get("within_s", ""))))
            reply.reply(200, body, {SIGNATURE: self._notary.sign("status", request.headers[SIGNATURE], body)})
        except Refusal as refusal:
            reply.reply(refusal.status, Chat().error_body(refusal))
        return reply.close()

    def _status(self, within_s: float) -> Status:
        pools = [flow.pool for flow in self._pools.flows.values()]
        return Status(
            models={name: entry for pool in pools for name, entry in pool.models.items()},
            serving={name for pool in pools if pool.can_serve for name in pool.models},
            guests=self._regions.visits.guests(within_s, monotonic()),
        )


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.inf
