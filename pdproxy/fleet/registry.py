"""The servers that a pool's sources list, kept as endpoints that come and go without cutting a request."""

from collections.abc import Callable, Collection, Iterable

import structlog

from pdproxy.fleet.endpoint import Endpoint, EndpointSpec, Server
from pdproxy.fleet.health_check import HealthCheck
from pdproxy.fleet.roster import Roster
from pdproxy.fleet.settings import MAX_RANKS

_PRECEDENCE = ("config", "admin", "kubernetes", "dns", "header")
"""Where two sources list one URL, the earlier one counts."""

log = structlog.get_logger()


class Registry:
    def __init__(self, roster: Roster, start: Callable[[EndpointSpec], HealthCheck]) -> None:
        """`start` makes a server and begins its health checks."""
        self.checks: dict[str, HealthCheck] = {}
        """By their servers' URLs."""
        self.listed: dict[str, EndpointSpec] = {}
        """What the sources list now, by URL."""
        self._roster = roster
        self._start = start
        self._sources: dict[str, list[EndpointSpec]] = {}

    def set_source(self, source: str, specs: Iterable[EndpointSpec]) -> bool:
        """Replace what one source lists. True if that changes anything."""
        self._sources[source] = list(specs)
        ordered = sorted(
            (spec for specs in self._sources.values() for spec in specs),
            key=lambda spec: (_PRECEDENCE.index(spec.source), spec.role_name),
        )
        before, self.listed = self.listed, {}
        for spec in ordered:
            self.listed.setdefault(spec.settings.url, spec)
        return self.listed != before

    def add_listed(self) -> None:
        """Give every listed server its endpoints, and mark all other endpoints as leaving."""
        for url, spec in self.listed.items():
            if url not in self.checks:
                self.checks[url] = self._start(spec)
        for check in self.checks.values():
            self._expand(check.server)

    def remove_idle(self, leaving: Iterable[Endpoint], booked: Collection[str]) -> list[Endpoint]:
        """Remove the leaving endpoints that have no open request, and return them.

        A server whose role has changed leaves first, and joins again at the next `add_listed`.
        """
        idle = [each for each in leaving if not (each.open_calls or each.name in booked)]
        for endpoint in idle:
            server = endpoint.server
            del server.endpoints[endpoint.rank], self._roster.endpoints[endpoint.name]
            if not server.endpoints:
                log.info("endpoint_removed", pool=self._roster.name, endpoint=server.url)
                self.checks.pop(server.url).stop()
        return idle

    def _expand(self, server: Server) -> None:
        wanted: Collection[int | None] = ()
        if (spec := self.listed.get(server.url)) and spec.role_name == server.spec.role_name:
            server.update(spec, server.facts)
            wanted = range(ranks) if (ranks := self._ranks(server)) > 1 else (None,)
        for rank in wanted:
            if rank not in server.endpoints:
                endpoint = server.endpoints[rank] = Endpoint(server, rank)
                self._roster.endpoints[endpoint.name] = endpoint
        for rank, endpoint in server.endpoints.items():
            endpoint.leaving = rank not in wanted

    def _ranks(self, server: Server) -> int:
        ranks = server.spec.settings.ranks or self._roster.settings.ranks or server.facts.ranks
        return min(ranks, MAX_RANKS) if self._roster.handshake.pins_ranks else 1
