"""The changes to the fleet that replicas share: the admin API's, and which caches are spoiled."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import structlog
from pydantic import ValidationError

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.errors import Refusal
from pdproxy.common.values import canonical_url
from pdproxy.fleet.changes import Changes
from pdproxy.fleet.endpoint import Endpoint, EndpointSpec
from pdproxy.fleet.pool import Pool
from pdproxy.fleet.settings import DNS, ROLES, UNSPLIT, EndpointSettings
from pdproxy.ledger.store import Ledgers

log = structlog.get_logger()


class Edits:
    """Each answer's `shared` is false while Redis is away; the change then follows when it is back."""

    def __init__(self, ledgers: Ledgers) -> None:
        self.pools: Mapping[str, Pool] = {}
        self.retiring: set[Pool] = set()
        """Those that a reload has replaced. They still resume their streams, so changes reach them too."""
        self._ledgers = ledgers
        self._changes = Changes(ledgers, self._apply)
        self._drained: frozenset[str] = frozenset()
        self._values: dict[str, Any] = {}

    async def start(self) -> None:
        await self._changes.start()

    async def close(self) -> None:
        await self._changes.close()

    async def recall(self, pool: str) -> bool:
        """Whether we know which of this pool's caches are spoiled: replicas have served it lately, and knew.

        If not, Redis learns of the doubt before we join the ledger, which would be taken for such a history.
        """
        changes, was_served = self._changes, pool in self.pools
        if not (was_served or changes.is_cut_off):
            was_served = await self._ledgers.exists(pool) and await changes.sync()
        if was_served and [pool] not in (subject for subject, _ in changes.items("doubt")):
            return True
        self._share("doubt", [pool], True)
        if not changes.is_cut_off:
            await changes.sync()
        return False

    def attach(self, pool: Pool) -> None:
        pool.on_left, pool.caches.on_spoiled = self._endpoint_left, partial(self._share_salts, pool)
        pool.caches.on_late_reads = lambda url, count: self._share("late_reads", [pool.name, url], count)
        pool.caches.on_doubt_ended = partial(self._share, "doubt", [pool.name], None)
        self.apply_to(pool)

    def apply_to(self, pool: Pool) -> None:
        specs = []
        for subject, value in self._changes.items("endpoint"):
            with suppress(*SHAPE_ERRORS):
                if subject[0] == pool.name and value["role"] in ROLES:
                    # A newer replica may have stored settings that this one does not know.
                    known = {key: value[key] for key in value.keys() & EndpointSettings.model_fields}
                    specs.append(EndpointSpec(value["role"], EndpointSettings(**known), "admin"))
        pool.set_drained(self._drained)
        pool.set_source("admin", specs)
        for subject, count in self._changes.items("late_reads"):
            if subject[:-1] == [pool.name]:
                pool.caches.late_reads[str(subject[-1])] = count
        for subject, shared in list(self._changes.items("salts")):
            with suppress(*SHAPE_ERRORS):
                if subject == [pool.name]:
                    pool.salts.merge(shared)
                    if pool.salts.spoiled_at_ms != shared:  # Two replicas wrote at once, and ours lost.
                        self._share_salts(pool)

    def _share_salts(self, pool: Pool) -> None:
        self._share("salts", [pool.name], pool.salts.spoiled_at_ms)

    def _share(self, kind: str, subject: list[str], value: Any) -> None:
        with suppress(Refusal):
            self._changes.set(kind, subject, value)

    async def add(self, request: dict[str, Any]) -> dict[str, Any]:
        """`request` has an endpoint's settings, its `role` and, among several pools, its `pool`."""
        pool = self._pool(request.pop("pool", None))
        role = str(request.pop("role", UNSPLIT)).strip().lower()
        settings = _endpoint_settings(request)
        if role not in ROLES or not pool.takes(EndpointSpec(role, settings, "admin")):
            roles = "`unsplit`" if pool.unsplit else "`prefill` or `decode`"
            raise Refusal(400, "invalid_request", f"In this pool, `role` must be {roles}.")
        if settings.ranks and settings.ranks > 1 and not pool.handshake.pins_ranks:
            raise Refusal(400, "invalid_request", "This pool's handshake cannot address a rank.")
        if (known := pool.registry.listed.get(settings.url)) and known.source == "config":
            raise Refusal(409, "not_ours", "The config lists that endpoint. Change it there.")
        await self._changes.sync()
        value = {"role": role, **settings.model_dump(exclude_defaults=True)}
        self._changes.set("endpoint", [pool.name, settings.url], value)
        return await self.done("add", url=settings.url, pool=pool.name, role=role)

    async def remove(self, text: str) -> dict[str, Any]:
        await self._changes.sync()
        url = _url(text)
        added = [subject for subject, _ in self._changes.items("endpoint") if subject[1:] == [url]]
        if not added:
            source = self._find(url)[0].source
            raise Refusal(
                409, "not_ours", f"That endpoint comes from {source}. Remove it there, or drain it."
            )
        for subject in added:
            self._changes.set("endpoint", subject, None)
        self._undrain(url)
        return await self.done("remove", url=url)

    async def drain(self, text: str, draining: bool) -> dict[str, Any]:
        """`text` is a server's URL, or `URL@RANK`."""
        await self._changes.sync()
        url, at, rank = text.strip().rpartition("@")
        name = f"{_url(url)}@{rank}" if at and rank.isdecimal() else _url(text)
        if draining:
            self._find(name)
            self._changes.set("drain", [name], True)
        elif not self._undrain(name):
            self._find(name)
        # Something else may keep it drained: its config, or its pod's state.
        now_draining = any(each.draining for each in self._named(name))
        return await self.done("drain", url=name, draining=now_draining)

    def value(self, name: str) -> Any:
        """A setting that the admin API has changed for all replicas, or None."""
        return self._values.get(name)

    def set_value(self, name: str, value: Any) -> None:
        self._changes.set("value", [name], value)

    async def done(self, action: str, **what: Any) -> dict[str, Any]:
        """Share the change, log it, and give the API's answer."""
        what["shared"] = await self._changes.sync()
        log.info("fleet_changed", action=action, **what)
        return what

    def _apply(self) -> None:
        self._values = {str(subject[0]): value for subject, value in self._changes.items("value") if subject}
        self._drained = frozenset(str(subject[0]) for subject, _ in self._changes.items("drain") if subject)
        for pool in (*self.pools.values(), *self.retiring):
            self.apply_to(pool)

    def _endpoint_left(self, endpoint: Endpoint) -> None:
        """Lift the drain of a discovered address, or the next pod that gets it would start drained."""
        if endpoint.source in ("dns", "kubernetes") and not self._named(endpoint.server.url):
            self._undrain(endpoint.server.url)

    def _undrain(self, name: str) -> bool:
        drained = [each for each in self._drained if name in (each, each.rpartition("@")[0])]
        for each in drained:
            self._changes.set("drain", [each], None)
        return bool(drained)

    def _named(self, name: str) -> list[Endpoint]:
        endpoints = (each for pool in self.pools.values() for each in pool.endpoints.values())
        return [each for each in endpoints if name in (each.name, each.server.url)]

    def _find(self, name: str) -> list[Endpoint]:
        if found := self._named(name):
            return found
        raise Refusal(404, "unknown_endpoint", "No pool has that endpoint. /admin/state lists them.")

    def _pool(self, name: object) -> Pool:
        if name is None and len(self.pools) == 1:
            return next(iter(self.pools.values()))
        if isinstance(name, str) and name in self.pools:
            return self.pools[name]
        raise Refusal(400, "invalid_request", f"Set `pool` to one of: {', '.join(self.pools)}.")


def _endpoint_settings(request: dict[str, Any]) -> EndpointSettings:
    try:
        settings = EndpointSettings.model_validate(request)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        message = f"`{'.'.join(map(str, problem['loc']))}`: {problem['msg'].removeprefix('Value error, ')}."
        raise Refusal(400, "invalid_request", message) from None
    if settings.url.startswith(DNS):
        raise Refusal(400, "invalid_request", "`dns+` works in the config only.")
    return settings


def _url(text: str) -> str:
    try:
        return canonical_url(text)
    except ValueError:
        raise Refusal(400, "invalid_request", "Name the endpoint in `url`, as http://host:8000.") from None
