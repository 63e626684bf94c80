"""The prefill and decode servers that turn one request into prompts of different lengths. No I/O.

A request can cause such a difference by itself, so each tenant's findings hold for that tenant alone.
"""

from collections import Counter
from collections.abc import Mapping, Sized

from pdproxy.fleet.endpoint import Server
from pdproxy.routing.claims import Role


class UnlikePairs(dict[str, set[tuple[Server, Server]]]):
    """By tenant. A tenant without any has no entry."""

    def add(self, tenant: str, prefill: Server, decode: Server) -> None:
        self.setdefault(tenant, set()).add((prefill, decode))

    def has(self, tenant: str, prefill: Server, decode: Server) -> bool:
        return (prefill, decode) in self.get(tenant, ())

    def forget(self, server: Server) -> None:
        """It has restarted or left."""
        for tenant, pairs in list(self.items()):
            pairs -= {pair for pair in pairs if server in pair}
            if not pairs:
                del self[tenant]

    def odd_ones(self, tenant: str, usable: Mapping[Role, Sized]) -> set[str]:
        """The endpoints to avoid. Of each pair, that is the one with more mismatches, or else more peers."""
        pairs = self.get(tenant, ())
        mismatches = Counter(server for pair in pairs for server in pair)
        servers = {max(pair, key=lambda each: (mismatches[each], len(usable[each.role]))) for pair in pairs}
        return {endpoint.name for server in servers for endpoint in server.endpoints.values()}
