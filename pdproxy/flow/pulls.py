"""Pulling a prompt's cached prefix from the server that holds it, in place of computing it again.

Routing chooses the source. The engine finds blocks by hashes that cover the request's `cache_salt`, so no
pull crosses from one tenant's cache to another's.
"""

import asyncio
from collections import Counter

from pdproxy.common.ids import random_id
from pdproxy.engines.base import Leg
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.pool import Pool
from pdproxy.routing.claims import PREFILL

_GRACE_S = 5.0
"""Two servers have to connect before their first pull."""
_SLOWEST_TOKENS_PER_S = 10_000
"""Pulls over TCP have been measured at over five times this."""
_REST_S = 60.0


class Pulls:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._resting: set[str] = set()
        """The URLs of the servers from which a pull has just come too late."""

    def sources(self) -> dict[str, str]:
        """The endpoints that can be pulled from now, each with its pairing. A drained one is among them.

        No decode is. It may hold KV that is later found to be wrong, and a copy could not be called back.
        """
        offering = [each for each in self._pool.endpoints.values() if each.facts.peer_tier]
        claims = Counter(map(self._address_of, offering))
        # Of two servers that seem to have one address, a pull might reach the wrong one.
        unique = (each for each in offering if (address := self._address_of(each)) and claims[address] == 1)
        return {each.name: each.pairing for each in unique if self._is_sound(each)}

    def leg(self, leg: Leg, endpoint: Endpoint, source: Endpoint) -> Leg | None:
        """`leg` with its pull. None unless the source's KV is what the endpoint would have computed."""
        address = self._address_of(source)
        is_unlike = source.has_other_weights_than(endpoint) or source.version.differs_from(endpoint.version)
        # Under the endpoint's salt, the source may hold the very KV that its own salt keeps out of reach.
        ours, theirs = (self._pool.salted(each, leg.body).raw("cache_salt") for each in (endpoint, source))
        if address is None or ours != theirs or is_unlike or source.pairing != endpoint.pairing:
            return None
        return self._pool.handshake.pulling(leg, *address, random_id())

    def came_too_late(self, source: Endpoint) -> None:
        """Health checks do not show a stuck peer tier, and each further pull would wait as long."""
        self._resting.add(source.server.url)
        self._pool.refresh_soon()
        asyncio.get_running_loop().call_later(_REST_S, self._end_rest, source.server.url)

    def _end_rest(self, url: str) -> None:
        self._resting.discard(url)
        self._pool.refresh_soon()

    def _is_sound(self, source: Endpoint) -> bool:
        return source.role is PREFILL and source.health.is_healthy and source.server.url not in self._resting

    def _address_of(self, source: Endpoint) -> tuple[str, int] | None:
        """Each rank has a port of its own, so there is none if the engine chooses the ranks itself."""
        if source.rank is None and source.facts.ranks > 1:
            return None
        port = source.settings.peer_port or self._pool.settings.peer_port
        return source.peer.host, port + source.facts.first_rank + (source.rank or 0)


def allowed_s(cached_tokens: int, computing_s: float) -> float:
    """For a call that pulls so many tokens, and should then compute for so long."""
    return _GRACE_S + cached_tokens / _SLOWEST_TOKENS_PER_S + 2 * computing_s
