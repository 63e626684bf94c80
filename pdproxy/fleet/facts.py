"""Reading what a server says about itself: its models and its facts."""

from contextlib import suppress
from dataclasses import replace
from time import monotonic

import structlog

from pdproxy.apis.answer import SHAPE_ERRORS
from pdproxy.apis.rawjson import loads
from pdproxy.apis.usage import count
from pdproxy.engines.base import Facts, Handshake
from pdproxy.fleet.catalogue import Models, base_models
from pdproxy.fleet.checking import NO_SUCH_ROUTE, UNREADABLE, complaint, fetch
from pdproxy.fleet.endpoint import Server
from pdproxy.fleet.health import State
from pdproxy.routing.claims import Role

_EXTRA_FACTS_EVERY_S = 120.0

log = structlog.get_logger()


class FactReader:
    def __init__(self, server: Server, handshake: Handshake) -> None:
        self.is_settled = False
        """Since it was last down, the server has given its facts or shown that it has none."""
        self._server = server
        self._handshake = handshake
        self._has_logged_a_bug = False
        self.restarted()

    def restarted(self) -> None:
        self._first_names: Models = {}
        self._extra_facts: bytes | None = None
        self._extra_facts_due_at = 0.0

    async def read(self) -> str | None:
        """Refresh its models and facts. Returns the reason if it cannot be used."""
        server, handshake, access = self._server, self._handshake, self._server.routes.access
        with suppress(*UNREADABLE):
            status, raw = await server.routes.get("/v1/models")
            if status in (401, 403):
                return complaint("/v1/models", status)
            server.models = self._with_first_names({str(model["id"]): model for model in loads(raw)["data"]})
        facts = server.facts
        try:
            facts = await self._read_facts()
        except UNREADABLE:
            pass
        except Exception:  # A bug in a handshake. Facts are optional, so it must not cost the endpoint.
            if not self._has_logged_a_bug:
                log.exception("facts_unreadable", endpoint=server.url)
            self._has_logged_a_bug = True
        prefill = server.role is Role.PREFILL
        if not self.is_settled and handshake.needs_facts(server.peer(None, facts), prefill=prefill):
            return f"cannot read {handshake.facts_path}; set its bootstrap port"
        if prefill and (url := handshake.bootstrap_url(server.peer(None, facts))):
            try:
                status, raw, _ = await fetch(access.session, url, {}, access.tls, access.timeout_s)
                facts = handshake.read_bootstrap(raw if status == 200 else b"", facts)
            except UNREADABLE:
                # What it said last holds for as long as it stays up.
                return None if server.health.state is State.UP else f"cannot read {url}; check bootstrap_port"
        limits = filter(None, (count(model, "max_model_len") for model in server.models.values()))
        context_tokens = facts.context_tokens or max(limits, default=None)
        server.update(server.spec, replace(facts, context_tokens=context_tokens))
        return None

    def _with_first_names(self, listed: Models) -> Models:
        """Clients go on using a name that the engine has dropped, and its partners have that in common."""
        if self._handshake.renames_model and not (
            self._first_names and self._server.health.state is State.UP
        ):
            self._first_names = base_models(listed)
        return self._first_names | listed

    async def _read_facts(self) -> Facts:
        """The facts that it gave last, unless it gives new ones."""
        server, handshake, path = self._server, self._handshake, self._handshake.facts_path
        if path is None:
            return Facts()
        status, raw = await server.routes.get(path)
        self.is_settled |= status in NO_SUCH_ROUTE
        if status != 200:
            return server.facts
        server.counters.take(path, raw)
        facts = handshake.read_facts(raw, prefill=server.role is Role.PREFILL)
        self.is_settled = True
        await self._renew_extra_facts()
        with suppress(*SHAPE_ERRORS):
            if self._extra_facts is not None:
                return handshake.read_extra_facts(self._extra_facts, facts)
        return facts

    async def _renew_extra_facts(self) -> None:
        path, routes = self._handshake.extra_facts_path, self._server.routes
        if path and path not in routes.lacking and monotonic() >= self._extra_facts_due_at:
            self._extra_facts_due_at = monotonic() + _EXTRA_FACTS_EVERY_S
            with suppress(*UNREADABLE):
                status, raw = await routes.get(path)
                self._extra_facts = raw if status == 200 else self._extra_facts
