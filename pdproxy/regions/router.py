"""Which region serves a request.

Every region works out the same order of regions for a session; the first is its home. The region that a
client calls tries them in turn, and a region that is tried never passes the request on, so none can loop.
"""

import asyncio
from collections import deque
from functools import partial
from time import monotonic
from typing import Any

import aiohttp

from pdproxy.apis.errors import Refusal, busy
from pdproxy.common.rendezvous import rank_by_hash
from pdproxy.common.tls import client_context
from pdproxy.fleet.catalogue import Models
from pdproxy.fleet.health import State
from pdproxy.fleet.settings import PoolSettings
from pdproxy.flow.adapters import listed_name, note_model
from pdproxy.flow.attempt import Destination
from pdproxy.flow.context import RequestContext
from pdproxy.flow.counting import Count
from pdproxy.flow.failure import REGION_BUSY, REGION_FAILED, no_room
from pdproxy.flow.pools import Pools
from pdproxy.ledger.store import Ledgers
from pdproxy.regions.attempt import PeerDestination
from pdproxy.regions.counting import count_in_region
from pdproxy.regions.peer import Peer
from pdproxy.regions.settings import RegionSettings
from pdproxy.regions.shared_history import SharedHistory
from pdproxy.regions.spilled import SpilledSessions
from pdproxy.regions.tokens import Signer

_SPILLING_STATUSES = (429, 503)
_SPILLING_REASONS = (REGION_BUSY, "model_not_found")


class RegionRouter:
    def __init__(
        self,
        settings: RegionSettings,
        probing: PoolSettings,
        pools: Pools,
        ledgers: Ledgers,
    ) -> None:
        """Raises an OSError if `region_ca_file` holds no certificate."""
        self.signer = Signer(settings)
        self.spilled = SpilledSessions(self.signer.region, settings.region_warm_s, ledgers)
        self.here = self.signer.region
        self._history = SharedHistory(pools.history, self.here, ledgers)
        self._weights = {name: region.weight for name, region in settings.regions.items()}
        self._interval_s = probing.probe_interval_s
        self._pools = pools
        tls = client_context(settings.region_ca_file) if settings.region_ca_file else None
        self.peers = {
            name: Peer(name, region.url, self.signer, probing, tls)
            for name, region in settings.regions.items()
            if name != self.here
        }

    async def watch(self, session: aiohttp.ClientSession) -> None:
        self.spilled.start_sharing(self._interval_s / 4)
        self._history.start(self._interval_s / 4)
        try:
            async with asyncio.TaskGroup() as group:
                for name, peer in self.peers.items():
                    group.create_task(peer.watch(session, self.spilled), name=f"region {name}")
        finally:
            await self.spilled.stop_sharing()
            await self._history.close()
            for peer in self.peers.values():
                peer.origin.close_idle()

    @property
    def looked(self) -> bool:
        return all(each.health.state is not State.UNKNOWN for each in self.peers.values())

    @property
    def can_serve(self) -> bool:
        return any(each.is_up and each.status.serving for each in self.peers.values())

    def describe(self) -> list[dict[str, Any]]:
        return [peer.describe() for peer in self.peers.values()]

    def models(self) -> Models:
        return {name: entry for each in self.peers.values() for name, entry in each.status.models.items()}

    def plan(self, context: RequestContext, model: str) -> "RegionPlan":
        return RegionPlan(self, self._pools, context, model)

    def counter_for(self, context: RequestContext) -> Count | None:
        """What counts tokens in the other region that had the request last, if one did."""
        peer = self.peers.get(context.progress.attempts[-1].region)
        return None if peer is None else partial(count_in_region, peer, context)

    def home(self, session: str | None) -> str:
        return rank_by_hash(self._weights, session)[0]

    def order(self, session: str | None) -> list[str]:
        """The regions to try. The first is where the session's cache is."""
        order = rank_by_hash(self._weights, session)
        first = self.here if session is None else self.spilled.region_of(session, monotonic())
        return sorted(order, key=lambda region: region != first)

    def note(self, session: str | None, region: str) -> None:
        """Record where a session was served. For its home region, that only cancels an earlier spill."""
        if session is not None:
            now, home = monotonic(), self.home(session)
            if region != home or self.spilled.region_of(session, now) not in (None, home):
                self.spilled.note(session, region, now)


class RegionPlan:
    """One request's way through the regions. When all are crowded, it queues where its cache is."""

    def __init__(self, router: RegionRouter, pools: Pools, context: RequestContext, model: str) -> None:
        self._router = router
        self._pools = pools
        self._context = context
        self._model = model
        self._region = self._warm_region = router.here
        self._crowded: set[str] = set()
        turns = [] if context.from_region else self._first_turns()
        if context.from_region or context.must_queue:
            turns = [(router.here, context.must_queue), *(each for each in turns if each[0] != router.here)]
        self._turns = deque(turns)
        """The regions still to try, and whether the request must queue there if there is no room."""

    def next_destination(self) -> Destination:
        router, pools, context = self._router, self._pools, self._context
        while True:
            self._region, must_queue = self._turns.popleft()
            if context.generates and context.needs_usage:
                prompt = context.read_first_prompt()
                if self._region != self._warm_region:  # A spill must not cost the client its cache discount.
                    expected = pools.history.expected_hit(prompt, monotonic())
                    context.meter.disturbed(expected, may_have_computed=False)
            if self._region != router.here:
                peer = router.peers[self._region]
                note_model(context, self._model, peer.status.models)
                return PeerDestination(peer, pools.history, must_queue=must_queue)
            flow = pools.choose(context, self._model)
            if must_queue or (flow.pool.can_serve and not flow.dispatcher.overloaded):
                router.note(context.session, router.here)
                return flow
            if not self.spills(no_room()):
                raise no_room()

    def spills(self, refusal: Refusal) -> bool:
        """Whether another region is tried. Not after engines failed on it: it may be what kills them."""
        if refusal.status not in _SPILLING_STATUSES and refusal.reason not in _SPILLING_REASONS:
            return False
        if (
            refusal.reason == REGION_BUSY
            and not self._context.from_region
            and self._region not in self._crowded
        ):
            self._crowded.add(self._region)
            self._turns.append((self._region, True))
        if self._turns:
            crowded = refusal.reason in (REGION_BUSY, "line_full")
            self._context.progress.retries.append(REGION_BUSY if crowded else REGION_FAILED)
        return bool(self._turns)

    def served(self) -> None:
        self._router.note(self._context.session, self._region)

    def _first_turns(self) -> list[tuple[str, bool]]:
        router = self._router
        order = router.order(self._context.session)
        self._warm_region = order[0]
        able = [region for region in order if self._can_serve(region)]
        if not (able or self._is_listed_here()) and listed_name(self._model, router.models()):
            raise busy(503, "no_endpoint", "No region has an engine for this model now.", 2)
        return [(region, len(able) <= 1) for region in able or [router.here]]

    def _can_serve(self, region: str) -> bool:
        router, model = self._router, self._model
        if region != router.here:
            peer = router.peers[region]
            return peer.is_up and listed_name(model, peer.status.models) in peer.status.serving
        flow = self._pools.flow_for(self._context, model)
        if flow is None or not flow.pool.can_serve:
            return False
        return self._is_listed_here() or not listed_name(model, router.models())

    def _is_listed_here(self) -> bool:
        return any(listed_name(self._model, flow.pool.models) for flow in self._pools.flows.values())
