"""The other replicas' part of a mirror: their loads and their waiting lines."""

from collections.abc import Iterable

from pdproxy.ledger.wire import Delta, Line, Snapshot
from pdproxy.routing.claims import Load, Waiting
from pdproxy.routing.mirror import Mirror


class Peers:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._loads: dict[str, Load] = {}
        self._lines: dict[str, Line] = {}
        self._hidden: set[str] | None = None
        """While in doubt, the endpoints whose entry in `_loads` is left out of the mirror."""

    def add_loads(self, deltas: Iterable[Delta]) -> bool:
        """Return whether any load fell."""
        fell = False
        for endpoint, requests, tokens, work in deltas:
            load = self._loads.get(endpoint) or self._loads.setdefault(endpoint, Load())
            _add(load, requests, tokens, work)
            if not (load.requests or load.tokens or load.work):
                del self._loads[endpoint]
            if not self._hidden or endpoint not in self._hidden:
                _add(self._mirror.loads[endpoint], requests, tokens, work)
            fell = fell or requests < 0 or tokens < 0 or work < 0
        return fell

    def set_line(self, replica: str, line: Line) -> None:
        self._lines[replica] = line
        if not line:
            del self._lines[replica]
        self._merge_lines()

    def replace(self, snapshot: Snapshot) -> None:
        self.clear()
        self.add_loads(snapshot.loads)
        self._lines = dict(snapshot.lines)
        self._merge_lines()

    def clear(self) -> None:
        self.trust()
        self._show(self._loads, -1)
        self._loads.clear()
        self._lines.clear()
        self._merge_lines()

    def doubt(self) -> None:
        """Hide prefills and waiting lines, lest a request wait for news of their end that cannot come.

        Decode loads stay, since they change slowly.
        """
        if self._hidden is None:
            self._hidden = {endpoint for endpoint, load in self._loads.items() if load.work}
            self._show(self._hidden, -1)
            self._merge_lines()

    def trust(self) -> None:
        if self._hidden is not None:
            self._show(self._hidden, 1)
            self._hidden = None
            self._merge_lines()

    def _show(self, endpoints: Iterable[str], sign: int) -> None:
        for endpoint in endpoints:
            if load := self._loads.get(endpoint):
                _add(self._mirror.loads[endpoint], sign * load.requests, sign * load.tokens, sign * load.work)

    def _merge_lines(self) -> None:
        merged = self._mirror.waiting_elsewhere
        merged.clear()
        for line in self._lines.values() if self._hidden is None else ():
            for endpoint, requests, work, rank in line:
                sums = merged.get(endpoint) or Waiting(0, 0, rank)
                merged[endpoint] = Waiting(
                    sums.requests + requests, sums.work + work, min(sums.best_rank, rank)
                )


def _add(load: Load, requests: int, tokens: int, work: int) -> None:
    load.requests += requests
    load.tokens += tokens
    load.work += work
