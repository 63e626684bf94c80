"""Carries out the verdicts on a pool's endpoints: changes their standing, logs it, and tells the pool."""

from collections import Counter
from collections.abc import Callable

import structlog

from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.outliers import OUT, Event, Standing

log = structlog.get_logger()


class Verdicts:
    def __init__(self, pool: str, refresh: Callable[[], None]) -> None:
        self.ejections: Counter[str] = Counter()
        """By cause: `peers`, `probe`, `hung` or `asleep`."""
        self._pool = pool
        self._refresh = refresh

    def apply(
        self, endpoint: Endpoint, event: Event, now: float, problem: str | None = None, cause: str = ""
    ) -> bool:
        """True if the event changed the endpoint's standing."""
        results = endpoint.health.results
        if not results.on(event, now, problem):
            return False
        where = {"pool": self._pool, "endpoint": endpoint.name}
        if results.standing in OUT:
            self.ejections[cause] += 1
            log.warning("endpoint_ejected", **where, cause=cause, problem=problem)
        elif results.standing is Standing.FAILING:
            log.warning("endpoint_failing", **where, problem=problem)
        elif results.standing is Standing.SUSPECT:
            log.info("endpoint_suspect", **where, problem=problem)
        else:
            log.info("endpoint_restored", **where)
        self._refresh()
        return True

    def progressed(self, endpoint: Endpoint, now: float) -> None:
        endpoint.health.progress.made(now)
        self.apply(endpoint, Event.PROGRESSED, now)
