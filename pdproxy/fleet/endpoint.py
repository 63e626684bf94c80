"""One engine server: its settings, its health, what it says of itself, and the way to it."""

from collections.abc import Callable
from typing import Any

from yarl import URL

from pdproxy.engines.base import Facts, Peer
from pdproxy.fleet.health import Health
from pdproxy.fleet.settings import EndpointSettings
from pdproxy.routing.claims import Role
from pdproxy.upstream.origin import Origin


class Endpoint:
    def __init__(self, settings: EndpointSettings, role: Role, origin: Origin, health: Health) -> None:
        self.settings = settings
        self.name = settings.url
        """Its name in the ledger, in logs and in metrics."""
        self.role = role
        self.origin = origin
        self.health = health
        self.draining = settings.drain
        self.facts = Facts()
        self.models: dict[str, dict[str, Any]] = {}
        """The entries of its `/v1/models`, by id."""
        self.on_silence: set[Callable[[Endpoint], None]] = set()
        """One for each attempt that depends on it now."""
        host = URL(settings.url).raw_host or ""
        self._host = f"[{host}]" if ":" in host else host

    @property
    def peer(self) -> Peer:
        return Peer(self._host, self.settings.bootstrap_port, self.facts)
