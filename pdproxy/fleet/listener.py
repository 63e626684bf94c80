"""What a pool tells, and asks of, the part that places its requests."""

from collections.abc import Collection

from pdproxy.fleet.endpoint import Endpoint
from pdproxy.routing.claims import Role


class PoolListener:
    """A pool has this one, which does nothing, until it is given requests to serve."""

    def endpoints_changed(self) -> None:
        """`usable`, the pairings, the weights or the avoided pairs may have changed."""

    def endpoint_restarted(self, name: str) -> None:
        """Its cache is empty, and it may have other flags."""

    def cache_voided(self, name: str) -> None:
        """Its cache is empty, or of no more use."""

    def endpoint_left(self, endpoint: Endpoint) -> None:
        """It is gone, and everything kept about it can be dropped."""

    def booked_endpoints(self) -> Collection[str]:
        """The endpoints that this replica has booked. They cannot leave yet."""
        return ()

    def prefill_tokens_per_s(self, role: Role) -> float | None:
        """The speed that routing has measured, if any."""
        return None

    def prefill_tokens_elsewhere(self, name: str) -> int:
        """The uncached prompt tokens that other replicas are waiting for on an endpoint."""
        return 0
