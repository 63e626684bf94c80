"""Obeying an upstream scheduler that names a request's prefill endpoint, as llm-d's does."""

from time import monotonic

from pdproxy.apis.errors import Refusal
from pdproxy.common.repeat import wait_until
from pdproxy.fleet.allow_list import AllowList
from pdproxy.fleet.endpoint import EndpointSpec
from pdproxy.fleet.health import State
from pdproxy.fleet.pool import Pool
from pdproxy.fleet.settings import EndpointSettings
from pdproxy.flow.context import RequestContext
from pdproxy.routing.claims import Role

HEADER = "x-prefiller-host-port"
MAX_NAMED = 256
KEPT_S = 600.0


class Sidecar:
    """An endpoint that a header names joins the pool, and leaves it when none has named it for a while."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._allowed = AllowList(pool.settings.allowed_prefills)
        self._named: dict[str, float] = {}
        """When each URL was last named, the oldest first."""

    async def steer(self, context: RequestContext) -> None:
        """Without the header, the pool's own prefill endpoints serve; with none of those, decode alone."""
        url = self._read(context.client.headers.get(HEADER, ""))
        self._note(url, monotonic())
        if url is not None:
            await self._first_probe(url)
        prefills = [each for each in self._pool.endpoints.values() if each.role is Role.PREFILL]
        chosen = [each for each in prefills if (each.server.url == url if url else each.source != "header")]
        context.progress.avoid.update(each.name for each in prefills if each not in chosen)
        context.progress.decode_only = not chosen

    def _read(self, header: str) -> str | None:
        """A scheduler may list several, its best first."""
        if not header.strip():
            return None
        if url := self._allowed.url_of(header.partition(",")[0]):
            return EndpointSettings(url=url).url
        raise Refusal(403, "prefill_not_allowed", f"{HEADER} is not a HOST:PORT within allowed_prefills.")

    def _note(self, url: str | None, now: float) -> None:
        named = self._named
        changed = url is not None and named.pop(url, None) is None
        if url is not None:
            named[url] = now
        while named and (len(named) > MAX_NAMED or next(iter(named.values())) < now - KEPT_S):
            del named[next(iter(named))]
            changed = True
        if changed:
            self._pool.set_source(
                "header", [EndpointSpec("prefill", EndpointSettings(url=u), "header") for u in named]
            )

    async def _first_probe(self, url: str) -> None:
        pool, checks = self._pool, self._pool.registry.checks

        def is_known() -> bool:
            return url not in checks or checks[url].server.health.state is not State.UNKNOWN

        if not is_known() and await wait_until(is_known, pool.settings.probe_timeout_s):
            pool.refresh()  # The pool may have put that off, and would not use the endpoint yet.
