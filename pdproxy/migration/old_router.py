"""The router that pdproxy stands in front of: whether it answers, and which requests it gets."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.errors import Refusal
from pdproxy.apis.outline import outline
from pdproxy.apis.rawjson import loads
from pdproxy.common.rendezvous import rank_by_hash
from pdproxy.fleet.checking import FETCH_ERRORS, Fetched, fetch
from pdproxy.fleet.edits import Edits
from pdproxy.flow.adapters import listed_name
from pdproxy.flow.context import RequestContext
from pdproxy.flow.pools import Pools
from pdproxy.front.trainers import FINISH_SESSION
from pdproxy.migration.settings import MigrationSettings
from pdproxy.routing.settings import RoutingSettings

LOOK_EVERY_S = 2.0
_LOOK_TIMEOUT_S = 5.0
_ROLES = {"prefill": "prefill", "decode": "decode", "regular": "unsplit"}
_PERCENT = "pool_percent"


class OldRouter:
    def __init__(
        self,
        url: str,
        pools: Pools,
        edits: Edits,
        session: aiohttp.ClientSession,
        stores: Callable[[RequestContext], bool | None],
    ) -> None:
        """`stores` says whether pdproxy has the response that a request needs. None if it needs none."""
        self.url = url
        self.session = session
        self.servers: Counter[str] = Counter()
        """By role, as it lists them."""
        self.models: set[str] = set()
        self.reports_hits = False
        self._pools = pools
        self._edits = edits
        self._stores = stores
        self._settings = MigrationSettings()
        self._targets = RoutingSettings()
        self._configured_at = time.time()
        self._has_keys = False
        self._wants_a_key: bool | None = None
        self._problem: str | None = None

    def configure(self, settings: MigrationSettings, targets: RoutingSettings, *, has_keys: bool) -> None:
        if settings.pool_percent != self._settings.pool_percent:
            self._configured_at = time.time()
        self._settings, self._targets, self._has_keys = settings, targets, has_keys

    def end_outdated_share(self) -> None:
        """A new `pool_percent` ends what the admin API has set, so that either is a way back."""
        if self._edits.value(_PERCENT) and not self._chosen():
            self._edits.set_value(_PERCENT, None)

    @property
    def percent(self) -> float:
        return float(self._chosen().get("percent", self._settings.pool_percent))

    async def set_percent(self, percent: Any) -> dict[str, Any]:
        if type(percent) not in (int, float) or not 0 <= percent <= 100:
            raise Refusal(400, "invalid_request", "`percent` must be a number from 0 to 100.")
        if percent and (obstacle := self._obstacle()):
            raise Refusal(409, "pool_not_ready", obstacle)
        chosen = {"percent": percent, "at": time.time(), "over": self._settings.pool_percent}
        self._edits.set_value(_PERCENT, chosen)
        return await self._edits.done(_PERCENT, percent=percent)

    def takes(self, context: RequestContext) -> bool:
        """It keeps whatever the pools cannot serve. A higher percentage takes no session from the pools."""
        percent, body = self.percent, context.body
        if (is_ours := self._stores(context)) is not None:
            return not is_ours
        if not percent or context.route == "other" or self._obstacle():
            return True
        if context.client.method != "POST" or context.route == FINISH_SESSION:
            return percent < 100
        asked_for = body.text("model") or ""
        model = self._pools.aliases.get(asked_for, asked_for)
        flow = self._pools.flow_for(context, model)
        if not (body.fields and flow and flow.pool.can_serve):
            return True
        if model and not listed_name(model, flow.pool.models):
            return True
        opening = None if context.session else outline(context.api, body).opening
        conversation = context.session or (str(opening) if opening else None)
        return rank_by_hash({"pool": percent, "old router": 100 - percent}, conversation)[0] != "pool"

    def describe(self) -> dict[str, Any]:
        return {
            "url": self.url,
            "problem": self._problem,
            "servers": self._settings.old_router_servers or self.servers.total() or None,
            "pool_percent": self.percent,
            "pool_percent_for_s": max(0.0, time.time() - self._chosen().get("at", self._configured_at)),
            "ttft_target_s": self._targets.ttft_target,
            "tpot_target_s": self._targets.tpot_target,
            "obstacle": self._obstacle() if self.percent else None,
        }

    async def look(self) -> None:
        try:
            status, models, _ = await self._get("/v1/models")
            self._problem = f"it answers {status} on /v1/models" if status >= 500 else None
            if status < 500:
                self._wants_a_key = status in (401, 403)
            with suppress(*SHAPE_ERRORS):
                self.models = {str(each["id"]) for each in loads(models)["data"]}
            with suppress(*SHAPE_ERRORS):
                workers = loads((await self._get("/workers")).body)["workers"]
                self.servers = Counter(_ROLES[str(each["worker_type"]).lower()] for each in workers)
        except FETCH_ERRORS:
            self._problem = "it does not answer"

    async def _get(self, path: str) -> Fetched:
        return await fetch(self.session, self.url + path, {}, None, _LOOK_TIMEOUT_S)

    def _chosen(self) -> dict[str, Any]:
        """What the admin API has set, unless the setting has changed since."""
        chosen: dict[str, Any] = self._edits.value(_PERCENT) or {}
        return chosen if chosen.get("over") == self._settings.pool_percent else {}

    def _obstacle(self) -> str | None:
        """Why the pools must get nothing."""
        if self._wants_a_key is not False and not self._has_keys:
            wants = "wants" if self._wants_a_key else "has not answered, so it may want"
            return f"The old router {wants} a key, and pdproxy would serve anybody. Set api_keys or tenants."
        if not any(flow.pool.can_serve for flow in self._pools.flows.values()):
            return "No pool of pdproxy's can serve. Give it engines of its own, and run pdproxy check."
        return None
