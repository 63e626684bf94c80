"""Which region serves a request.

Every region works out the same order of regions for a session; the first is its home. The region that a
client calls tries them in turn, and a region that is tried never passes the request on, so none can loop.
"""

import asyncio
import ssl
from collections.abc import Iterator
from time import monotonic
from typing import Any

import aiohttp

from pdproxy.apis.errors import Refusal, busy
from pdproxy.apis.usage import UNKNOWN
from pdproxy.fleet.catalogue import Models
from pdproxy.fleet.health import State
from pdproxy.fleet.pairing import rank_by_hash
from pdproxy.fleet.repeat import repeat
from pdproxy.fleet.settings import PoolSettings
from pdproxy.flow.call import Call, Sink
from pdproxy.flow.pools import Pools, listed_name
from pdproxy.flow.settings import FlowSettings
from pdproxy.regions.hop import REGION_BUSY, REGION_FAILED, Hop, no_room
from pdproxy.regions.neighbour import Neighbour
from pdproxy.regions.passport import Notary, Passport
from pdproxy.regions.settings import RegionSettings
from pdproxy.regions.visits import Visits

_SPILLING_STATUSES = (429, 503)
_SPILLING_REASONS = (REGION_BUSY, "model_not_found")


class Regions:
    def __init__(
        self,
        settings: RegionSettings,
        probing: PoolSettings,
        limits: FlowSettings,
        pools: Pools,
        visits: Visits,
    ) -> None:
        """Raises an OSError if `region_ca_file` holds no certificate."""
        self.notary = Notary(settings)
        self.visits = visits
        self._here = self.notary.region
        self._weights = {name: region.weight for name, region in settings.regions.items()}
        self._interval_s = probing.probe_interval_s
        self._limits = limits
        self._pools = pools
        tls = ssl.create_default_context(cafile=settings.region_ca_file) if settings.region_ca_file else None
        self.neighbours = {
            name: Neighbour(name, region.url, self.notary, probing, tls)
            for name, region in settings.regions.items()
            if name != self._here
        }

    async def watch(self, session: aiohttp.ClientSession) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for name, neighbour in self.neighbours.items():
                    group.create_task(neighbour.watch(session, self.visits), name=f"region {name}")
                await repeat(self.visits.share, self._interval_s / 4)
        finally:
            for neighbour in self.neighbours.values():
                neighbour.origin.close_idle()

    @property
    def looked(self) -> bool:
        return all(each.health.state is not State.UNKNOWN for each in self.neighbours.values())

    @property
    def can_serve(self) -> bool:
        return any(each.is_up and each.status.serving for each in self.neighbours.values())

    def describe(self) -> list[dict[str, Any]]:
        return [neighbour.describe() for neighbour in self.neighbours.values()]

    def models(self) -> Models:
        return {
            name: entry for each in self.neighbours.values() for name, entry in each.status.models.items()
        }

    async def serve(self, call: Call, sink: Sink, model: str) -> None:
        if call.report.from_region:
            insist = self.notary.read(call.client_headers).insist
            return await self._serve_here(call, sink, model, insist)
        refusal: Refusal | None = None
        crowded: list[str] = []
        for region, insist in self._turns(call, model, crowded):
            if refusal is not None:
                _start_over(call, refusal)
            try:
                if region == self._here:
                    return await self._serve_here(call, sink, model, insist)
                return await self._serve_there(self.neighbours[region], call, sink, model, insist)
            except Refusal as error:
                if not _may_spill(call, refusal := error):
                    raise
                if error.reason == REGION_BUSY:
                    crowded.append(region)
        raise refusal or self._pools.unknown_model()

    def _turns(self, call: Call, model: str, crowded: list[str]) -> Iterator[tuple[str, bool]]:
        """The regions to try, and whether to insist. When all are crowded, it waits where its cache is."""
        order = self._order(call.report.session)
        able = [region for region in order if self._can_serve(region, call, model)]
        if not (able or self._is_listed_here(model)) and listed_name(model, self.models()):
            raise busy(503, "no_endpoint", "No region has an engine for this model now.", 2)
        for region in able or [self._here]:
            yield region, len(able) <= 1
        for region in list(crowded):
            yield region, True

    def _order(self, session: str | None) -> list[str]:
        order = rank_by_hash(self._weights, session)
        first = self._here if session is None else self.visits.host(session, monotonic())
        return sorted(order, key=lambda region: region != first)

    def _can_serve(self, region: str, call: Call, model: str) -> bool:
        if region != self._here:
            status = self.neighbours[region].status
            return self.neighbours[region].is_up and listed_name(model, status.models) in status.serving
        flow = self._pools.flow_for(call, model)
        if flow is None or not flow.pool.can_serve:
            return False
        return self._is_listed_here(model) or not listed_name(model, self.models())

    def _is_listed_here(self, model: str) -> bool:
        return any(listed_name(model, flow.pool.models) for flow in self._pools.flows.values())

    async def _serve_here(self, call: Call, sink: Sink, model: str, insist: bool) -> None:
        flow = self._pools.flow_for(call, model)
        if flow is None:
            raise self._pools.unknown_model()
        if not insist and (flow.dispatcher.overloaded or not flow.pool.can_serve):
            raise no_room()
        self._note(call, self._here)
        await self._pools.serve_here(flow, call, sink, model)
        self._note(call, self._here)

    async def _serve_there(self, to: Neighbour, call: Call, sink: Sink, model: str, insist: bool) -> None:
        report = call.report
        report.to_region, report.mode = to.name, "region"
        report.model = listed_name(model, to.status.models) or ""
        passport = Passport(
            self._here, to.name, report.tenant, report.session, call.priority, call.share, call.group, insist
        )
        await Hop(call, sink, to, self._limits).run(passport)
        self._note(call, to.name)

    def _note(self, call: Call, region: str) -> None:
        """A session at home needs no note, except to cancel one that sends it elsewhere."""
        if (session := call.report.session) is not None:
            now, home = monotonic(), rank_by_hash(self._weights, session)[0]
            if region != home or self.visits.host(session, now) not in (None, home):
                self.visits.note(session, region, now)


def _may_spill(call: Call, refusal: Refusal) -> bool:
    """Never after a token, nor after engines failed on it: the request may be what kills them."""
    if call.report.first_token_at is not None or call.report.events_sent:
        return False
    return refusal.status in _SPILLING_STATUSES or refusal.reason in _SPILLING_REASONS


def _start_over(call: Call, refusal: Refusal) -> None:
    report = call.report
    report.retries.append(REGION_BUSY if refusal.reason in (REGION_BUSY, "line_full") else REGION_FAILED)
    report.pool = report.to_region = report.mode = report.placement = ""
    report.prefill = report.decode = None
    report.usage = UNKNOWN
