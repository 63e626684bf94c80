"""The servers that a pool's sources offer, kept as endpoints that come and go without cutting a request."""

import asyncio
from collections.abc import Callable, Iterable

import structlog

from pdproxy.fleet.endpoint import Endpoint, Offer, Server
from pdproxy.fleet.probe import Prober

_PRECEDENCE = ("config", "admin", "kubernetes", "dns", "header")

log = structlog.get_logger()


class Roster:
    def __init__(self, pool: str, start: Callable[[Offer], Prober], ranks: Callable[[Server], int]) -> None:
        """`start` makes a server and begins to probe it."""
        self.endpoints: dict[str, Endpoint] = {}
        self.probers: dict[str, Prober] = {}
        """By URL."""
        self.offered: dict[str, Offer] = {}
        """By URL."""
        self._pool = pool
        self._start = start
        self._ranks = ranks
        self._offers: dict[str, list[Offer]] = {}
        self._stopping: set[asyncio.Task[bool] | asyncio.Task[None]] = set()

    def offer(self, giver: str, offers: Iterable[Offer]) -> bool:
        """Replace what one giver offers. True if that changes anything."""
        self._offers[giver] = list(offers)
        ordered = sorted(
            (offer for offers in self._offers.values() for offer in offers),
            key=lambda offer: (_PRECEDENCE.index(offer.source), offer.role_name),
        )
        before, self.offered = self.offered, {}
        for offer in ordered:
            self.offered.setdefault(offer.settings.url, offer)
        return self.offered != before

    def settle(self, is_booked: Callable[[str], bool]) -> list[Endpoint]:
        """Bring the endpoints in line with the offers. Returns those that have left.

        A server whose role has changed leaves first, and joins at the next call.
        """
        for url, offer in self.offered.items():
            if url not in self.probers:
                self.probers[url] = self._start(offer)
        left = []
        for url, prober in list(self.probers.items()):
            server = prober.server
            self._expand(server)
            for endpoint in list(server.endpoints.values()):
                if endpoint.leaving and not (endpoint.on_silence or is_booked(endpoint.name)):
                    del server.endpoints[endpoint.rank], self.endpoints[endpoint.name]
                    left.append(endpoint)
            if not server.endpoints:
                log.info("endpoint_removed", pool=self._pool, endpoint=url)
                self._stop(self.probers.pop(url))
        return left

    async def close(self) -> None:
        for prober in self.probers.values():
            self._stop(prober)
        await asyncio.gather(*self._stopping, return_exceptions=True)

    def _expand(self, server: Server) -> None:
        wanted: Iterable[int | None] = ()
        if (offer := self.offered.get(server.url)) and offer.role_name == server.offer.role_name:
            server.offer = offer
            wanted = range(ranks) if (ranks := self._ranks(server)) > 1 else (None,)
        for rank in wanted:
            if rank not in server.endpoints:
                endpoint = server.endpoints[rank] = Endpoint(server, rank)
                self.endpoints[endpoint.name] = endpoint
        for rank, endpoint in server.endpoints.items():
            endpoint.leaving = rank not in wanted

    def _stop(self, prober: Prober) -> None:
        prober.server.origin.close_idle()
        for task in prober.stop():
            self._stopping.add(task)
            task.add_done_callback(self._stopping.discard)
