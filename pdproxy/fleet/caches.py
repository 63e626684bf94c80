"""When a pool stops using what its engines have cached, because that may be wrong KV. No I/O.

A suspicion costs only the decode in question its cache. Evidence also costs the tiers that the decode shares,
which is far dearer, since prefill must then compute every prompt again.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from pdproxy.apis.body import Body
from pdproxy.engines.base import Facts
from pdproxy.engines.vitals import Vitals, total_expiries
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.leases import may_read_late
from pdproxy.fleet.roster import Roster
from pdproxy.fleet.salts import (
    EVERY_CACHE,
    EVERY_DECODE,
    Salts,
    cache_of,
    decode_cache,
    for_weights,
    owner_of,
)
from pdproxy.routing.claims import DECODE, PREFILL


class Caches:
    def __init__(self, roster: Roster, *, is_remembered: bool) -> None:
        """They are remembered if Redis, or this replica before a reload, knows which of them are spoiled."""
        self.salts = Salts()
        self.late_reads: dict[str, str] = {}
        """By URL, a prefill's count of late reads when a replica last acted on it. Replicas share these."""
        self.on_spoiled: Callable[[], None] = lambda: None
        self.on_late_reads: Callable[[str, str], None] = lambda url, count: None
        self.on_doubt_ended: Callable[[], None] = lambda: None
        self._roster = roster
        self._is_starting = self._is_in_doubt = not is_remembered
        self._inherited: set[Server] = set()
        """The servers that an earlier proxy may have used, and that have yet to be read."""
        self._looked_at: WeakKeyDictionary[Server, list[Vitals]] = WeakKeyDictionary()

    def salted(self, endpoint: Endpoint, body: Body) -> Body:
        """The body for any call that fills an endpoint's cache."""
        server, version = endpoint.server, endpoint.server.versions.current
        if self.salts.spoiled_at_ms and (whole := _whole_cache(server)):
            body = self.salts.salted(server.url, body, whole)
        return for_weights(body, version.weights) if version.weights and version.named_weights else body

    def spoil(self, cache: str) -> None:
        """Stop using a cache. `salts.py` gives the names."""
        self.salts.spoil(cache)
        for each in self._roster.endpoints.values():
            if (whole := _whole_cache(each.server)) and cache in (whole, owner_of(whole), EVERY_CACHE):
                self._roster.listener.cache_voided(each.name)
        self.on_spoiled()

    # What shows that a cache has wrong KV, or may have

    def found_wrong_kv(self, decode: Server, body: Body) -> None:
        cache = cache_of(decode.url, body)
        self.spoil(owner_of(cache) if _spreads_kv(decode) else cache)

    def was_silent(self, server: Server) -> None:
        """A frozen decode goes on with the legs that it holds, also those of a replica that was killed."""
        if _is_a_decode(server) and may_read_late(self._roster.handshake):
            self.spoil(decode_cache(server.url))

    def weights_changed_in_use(self, server: Server) -> None:
        """Any decode may have cached KV that a prefill made with other weights than the decode's own."""
        if server.role is PREFILL and self._roster.handshake.trusts_kv:
            self.spoil(EVERY_CACHE)

    def look_at(self, server: Server) -> None:
        """Call it whenever a server has been asked for its facts, before it is given a request."""
        is_unknown = server in self._inherited and server.facts.was_handed_kv is not False
        self._inherited.discard(server)
        servers = [server]
        if self._has_new_late_reads(server) or (is_unknown and _is_a_decode(server)):
            self.spoil(EVERY_DECODE)
            self._inherited.clear()
            servers = [each.server for each in self._roster.endpoints.values()]
        if EVERY_DECODE in self.salts.spoiled_at_ms and any(map(_spreads_kv, servers)):
            self.spoil(EVERY_CACHE)

    def _has_new_late_reads(self, server: Server) -> bool:
        """The count does not say which decode read late, and the replica that knew may have been killed."""
        readings = server.counters.latest
        # Another replica may have a newer count than that of an old reading.
        if self._roster.handshake.refuses_expired_kv or readings is self._looked_at.get(server):
            return False
        self._looked_at[server] = readings
        if (expiries := total_expiries(readings)) is None:
            return False
        count = f"{expiries.late_reads:.0f} since {server.facts.boot_id}" if expiries.late_reads > 0 else ""
        if count == self.late_reads.get(server.url, ""):
            return False
        self.late_reads[server.url] = count
        self.on_late_reads(server.url, count)
        return bool(count)

    # A start without memory

    def joined(self, server: Server) -> None:
        handshake = self._roster.handshake
        if self._is_starting and handshake.trusts_kv and handshake.honours_cache_salt:
            self._inherited.add(server)

    def pool_serves(self) -> None:
        """The pool has started and has a decode, so a server that joins from now on is taken to be new."""
        self._is_starting = False
        if self._is_in_doubt and not any(each.endpoints for each in self._inherited):
            self._is_in_doubt = False
            self._inherited.clear()
            self.on_doubt_ended()


def _is_a_decode(server: Server) -> bool:
    """A cache outlives a change of role, and only the engine knows whether a prefill was once a decode."""
    return server.facts.caches and bool(server.role is DECODE or server.facts.was_handed_kv)


def _whole_cache(server: Server) -> str | None:
    """The narrowest name that covers all of this server's cache. None if that can hold no wrong KV."""
    if _is_a_decode(server):
        return decode_cache(server.url)
    facts = server.facts
    return EVERY_CACHE if facts.caches and (facts.was_handed_kv is None or _shares_a_tier(facts)) else None


def _spreads_kv(server: Server) -> bool:
    """A decode may have written to a tier that it shares, and can use that only under the others' salt."""
    return _is_a_decode(server) and _shares_a_tier(server.facts)


def _shares_a_tier(facts: Facts) -> bool:
    return facts.shared_store or facts.peer_tier
