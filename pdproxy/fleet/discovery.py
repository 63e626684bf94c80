"""The tasks that find one pool's endpoints in DNS and Kubernetes."""

from collections.abc import Callable, Coroutine
from functools import partial

import aiohttp
import structlog

from pdproxy.common.tasks import Tasks
from pdproxy.fleet.dns import watch_dns
from pdproxy.fleet.endpoint import Offer
from pdproxy.fleet.kubernetes import Cluster, PodWatch
from pdproxy.fleet.settings import DNS, PoolSettings

log = structlog.get_logger()


class Discovery:
    def __init__(
        self,
        pool: str,
        settings: PoolSettings,
        session: aiohttp.ClientSession,
        offer: Callable[[str, list[Offer]], None],
    ) -> None:
        """Raises a ValueError if the settings cannot work here."""
        self._pool = pool
        self._offer = offer
        self._tasks = Tasks()
        self._problems: dict[str, str | None] = {}
        """By giver, once it has reported."""
        if selectors := settings.selectors():
            cluster = Cluster(settings, session)
            for role in selectors:
                giver = f"pods {role}"
                self._start(giver, PodWatch(cluster, settings, role, partial(self._report, giver)).run)
        for role, endpoint in settings.listed():
            if endpoint.url.startswith(DNS):
                self._start(
                    endpoint.url, partial(watch_dns, role, endpoint, partial(self._report, endpoint.url))
                )

    @property
    def looked(self) -> bool:
        """Every source has been tried once."""
        return len(self._problems) == len(self._tasks)

    @property
    def problem(self) -> str | None:
        return next(filter(None, self._problems.values()), None)

    async def close(self) -> None:
        await self._tasks.close()

    def _start(self, giver: str, watch: Callable[[], Coroutine[None, None, None]]) -> None:
        self._tasks.keep_running(watch, f"discover {giver}")

    def _report(self, giver: str, offers: list[Offer] | None, problem: str | None) -> None:
        if problem and problem != self._problems.get(giver):
            log.warning("discovery_failed", pool=self._pool, problem=problem)
        self._problems[giver] = problem
        if offers is not None:
            self._offer(giver, offers)
