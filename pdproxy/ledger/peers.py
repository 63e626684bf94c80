"""The other replicas' part of a mirror: their loads and their queues."""

from collections.abc import Callable, Iterable

from pdproxy.ledger.wire import Delta, Queues, Snapshot
from pdproxy.routing.claims import Load, Waiting
from pdproxy.routing.mirror import Mirror


class Peers:
    def __init__(self, mirror: Mirror, clock: Callable[[], float]) -> None:
        self._mirror = mirror
        self._clock = clock
        self._loads: dict[str, Load] = {}
        self._queues: dict[str, dict[str, Waiting]] = {}
        self._hidden: set[str] | None = None
        """While Redis is slow or down, the endpoints whose entry in `_loads` is left out of the mirror."""

    def add_loads(self, deltas: Iterable[Delta]) -> bool:
        """Return whether any load fell."""
        fell, now, changed = False, self._clock(), []
        for endpoint, requests, tokens, work in deltas:
            load = self._loads.get(endpoint) or self._loads.setdefault(endpoint, Load())
            _add(load, requests, tokens, work)
            if not (load.requests or load.tokens or load.work):
                del self._loads[endpoint]
            if not self._hidden or endpoint not in self._hidden:
                _add(self._mirror.loads[endpoint], requests, tokens, work)
                changed.append(endpoint)
            fell = fell or requests < 0 or tokens < 0 or work < 0
        for endpoint in changed:  # Only now do the tallies agree with the loads.
            self._mirror.changed_elsewhere(endpoint, now)
        return fell

    def work(self, endpoint: str) -> int:
        return load.work if (load := self._loads.get(endpoint)) else 0

    def set_queues(self, replica: str, queues: Queues) -> None:
        before = self._queues.pop(replica, {})
        after = {endpoint: Waiting(requests, work, rank) for endpoint, requests, work, rank in queues}
        if after:
            self._queues[replica] = after
        self._merge_queues({endpoint for endpoint, _ in before.items() ^ after.items()})

    def replace(self, snapshot: Snapshot) -> None:
        self.clear()
        self.add_loads(snapshot.loads)
        for replica, queues in snapshot.queues:
            self.set_queues(replica, queues)

    def clear(self) -> None:
        self.trust()
        self._show(self._loads, -1)
        self._loads.clear()
        self._queues.clear()
        self._merge_queues()

    def doubt(self) -> None:
        """Hide the other replicas' prefills and queues while Redis is slow or down.

        This replica would not hear when they end, so its requests would wait in vain. Decode loads stay,
        since they change slowly.
        """
        if self._hidden is None:
            self._hidden = {endpoint for endpoint, load in self._loads.items() if load.work}
            self._show(self._hidden, -1)
            self._merge_queues()

    def trust(self) -> None:
        if self._hidden is not None:
            self._show(self._hidden, 1)
            self._hidden = None
            self._merge_queues()

    def _show(self, endpoints: Iterable[str], sign: int) -> None:
        for endpoint in endpoints:
            if load := self._loads.get(endpoint):
                _add(self._mirror.loads[endpoint], sign * load.requests, sign * load.tokens, sign * load.work)
                self._mirror.changed.add(endpoint)

    def _merge_queues(self, endpoints: set[str] | None = None) -> None:
        """Sum the other replicas' queues for these endpoints, or for all."""
        merged = self._mirror.waiting_elsewhere
        if endpoints is None:
            endpoints = set(merged).union(*self._queues.values())
        replicas = self._queues.values() if self._hidden is None else ()
        for endpoint in endpoints:
            if queues := [each[endpoint] for each in replicas if endpoint in each]:
                requests, work, ranks = zip(*queues, strict=True)
                merged[endpoint] = Waiting(sum(requests), sum(work), min(ranks))
            else:
                merged.pop(endpoint, None)
        self._mirror.changed |= endpoints


def _add(load: Load, requests: int, tokens: int, work: int) -> None:
    load.requests += requests
    load.tokens += tokens
    load.work += work
