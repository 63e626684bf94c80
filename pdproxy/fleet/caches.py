"""When a pool stops using what its engines have cached, because that may be wrong KV. No I/O."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from pdproxy.apis.body import Body
from pdproxy.engines.base import Facts
from pdproxy.engines.vitals import Vitals, total_expiries
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.roster import Roster
from pdproxy.fleet.salts import EVERY_CACHE, EVERY_DECODE, Salts
from pdproxy.routing.claims import DECODE, PREFILL


class Caches:
    def __init__(self, roster: Roster) -> None:
        self.salts = Salts()
        self.late_reads: dict[str, str] = {}
        """By URL, a prefill's count of late reads when a replica last acted on it. Replicas share these."""
        self.on_spoiled: Callable[[], None] = lambda: None
        self.on_late_reads: Callable[[str, str], None] = lambda url, count: None
        self._roster = roster
        self._inherited: set[Server] = set()
        self._looked_at: WeakKeyDictionary[Server, list[Vitals]] = WeakKeyDictionary()

    def salted(self, endpoint: Endpoint, body: Body) -> Body:
        """The body for any call that fills an endpoint's cache."""
        server = endpoint.server
        return self.salts.salted(server.url, body, among) if (among := _among(server)) else body

    def spoil(self, cache: str) -> None:
        """Stop using a cache. `salts.cache_of` gives its name."""
        if cache == EVERY_DECODE and any(
            _spreads_kv(each.server) for each in self._roster.endpoints.values()
        ):
            cache = EVERY_CACHE
        self.salts.spoil(cache)
        for each in self._roster.endpoints.values():
            if (among := _among(each.server)) and cache in (among, EVERY_CACHE):
                self._roster.listener.cache_voided(each.name)
        self.on_spoiled()

    def inherit(self, server: Server) -> None:
        """Nothing remembers what an earlier proxy knew of this server's cache."""
        if self._roster.handshake.trusts_kv and self._roster.handshake.honours_cache_salt:
            self._inherited.add(server)

    def look_at(self, server: Server) -> None:
        """Call it whenever a server has been asked for its facts, before it is given a request."""
        if server in self._inherited:
            self._inherited.remove(server)
            if _among(server) == EVERY_DECODE and server.facts.was_handed_kv is not False:
                self._inherited.clear()
                self.spoil(EVERY_DECODE)
        if not self._roster.handshake.refuses_expired_kv:
            self._look_for_late_reads(server)
        if EVERY_DECODE in self.salts.spoiled_at_ms and _spreads_kv(server):
            self.spoil(EVERY_CACHE)

    def weights_changed_in_use(self, server: Server) -> None:
        """Any decode may have cached KV that a prefill made with other weights than the decode's own."""
        if server.role is PREFILL and self._roster.handshake.trusts_kv:
            self.spoil(EVERY_CACHE)

    def _look_for_late_reads(self, server: Server) -> None:
        """The count does not say which decode read late, and the replica that knew may have been killed."""
        readings = server.counters.latest
        if readings is self._looked_at.get(server) or (expiries := total_expiries(readings)) is None:
            return  # Another replica may have a newer count than that of an old reading.
        self._looked_at[server] = readings
        count = f"{expiries.late_reads:.0f} since {server.facts.boot_id}" if expiries.late_reads > 0 else ""
        if count != self.late_reads.get(server.url, ""):
            self.late_reads[server.url] = count
            self.on_late_reads(server.url, count)
            if count:
                self.spoil(EVERY_DECODE)


def _among(server: Server) -> str | None:
    """The smallest set of caches that has this server's in it. None if it can hold no wrong KV.

    A cache outlives a change of role, and only the engine knows whether a prefill was once a decode.
    """
    if not (facts := server.facts).caches:
        return None
    if server.role is DECODE or facts.was_handed_kv:
        return EVERY_DECODE
    return EVERY_CACHE if facts.was_handed_kv is None or _shares_a_tier(facts) else None


def _spreads_kv(server: Server) -> bool:
    """A decode may have written to a tier that it shares, and can use that only under the others' salt."""
    return _among(server) == EVERY_DECODE and _shares_a_tier(server.facts)


def _shares_a_tier(facts: Facts) -> bool:
    return facts.shared_store or facts.peer_tier
