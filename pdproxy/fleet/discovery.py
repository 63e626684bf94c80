"""The tasks that find one pool's endpoints in DNS and Kubernetes."""

from collections.abc import Callable, Coroutine
from functools import partial

import aiohttp
import structlog

from pdproxy.common.tasks import Tasks
from pdproxy.fleet.dns import watch_dns
from pdproxy.fleet.endpoint import EndpointSpec
from pdproxy.fleet.kubernetes import Cluster, PodWatch
from pdproxy.fleet.settings import DNS, PoolSettings

log = structlog.get_logger()


class Discovery:
    def __init__(
        self,
        pool: str,
        settings: PoolSettings,
        session: aiohttp.ClientSession,
        set_source: Callable[[str, list[EndpointSpec]], None],
    ) -> None:
        """Raises a ValueError if the settings cannot work here."""
        self._pool = pool
        self._set_source = set_source
        self._tasks = Tasks()
        self._problems: dict[str, str | None] = {}
        """By source, once it has reported."""
        if selectors := settings.selectors():
            cluster = Cluster(settings, session)
            for role in selectors:
                source = f"pods {role}"
                self._start(source, PodWatch(cluster, settings, role, partial(self._report, source)).run)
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

    def _start(self, source: str, watch: Callable[[], Coroutine[None, None, None]]) -> None:
        self._tasks.keep_running(watch, f"discover {source}")

    def _report(self, source: str, specs: list[EndpointSpec] | None, problem: str | None) -> None:
        if problem and problem != self._problems.get(source):
            log.warning("discovery_failed", pool=self._pool, problem=problem)
        self._problems[source] = problem
        if specs is not None:
            self._set_source(source, specs)
