"""When a pool stops using what its engines have cached, because that may be wrong KV. No I/O."""

from collections.abc import Callable

from pdproxy.apis.body import Body
from pdproxy.engines.vitals import total_expiries
from pdproxy.fleet.endpoint import Endpoint, Server
from pdproxy.fleet.roster import Roster
from pdproxy.fleet.salts import EVERY_CACHE, Salts
from pdproxy.routing.claims import Role


class Caches:
    def __init__(self, roster: Roster) -> None:
        self.salts = Salts()
        self.on_spoiled: Callable[[], None] = lambda: None
        self._roster = roster

    def salted(self, endpoint: Endpoint, body: Body) -> Body:
        """The body for any call that fills an endpoint's cache."""
        return self.salts.salted(endpoint.server.url, body) if _may_hold_wrong_kv(endpoint) else body

    def spoil(self, cache: str) -> None:
        """Stop using a cache. `salts.cache_of` gives its name."""
        self.salts.spoil(cache)
        if cache == EVERY_CACHE:
            for endpoint in filter(_may_hold_wrong_kv, self._roster.endpoints.values()):
                self._roster.listener.cache_voided(endpoint.name)
        self.on_spoiled()

    def weights_changed_in_use(self, server: Server) -> None:
        """Any decode may have cached KV that a prefill made with other weights than the decode's own."""
        if server.role is Role.PREFILL and self._roster.handshake.trusts_kv:
            self.spoil(EVERY_CACHE)

    def look_for_late_reads(self, server: Server) -> None:
        """A proxy that has since stopped may have known which cache such a read spoiled."""
        expiries = total_expiries(server.counters.latest)
        if expiries and expiries.late_reads > 0 and not self.salts.spoiled_at_ms:
            self.spoil(EVERY_CACHE)


def _may_hold_wrong_kv(endpoint: Endpoint) -> bool:
    """A cache outlives a change of role, and only the engine knows whether a prefill was once a decode."""
    return endpoint.facts.caches and not endpoint.facts.has_only_own_kv
