"""An engine server, and the endpoints that it is: one, or one for each data-parallel rank."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from yarl import URL

from pdproxy.engines.base import Facts, Peer
from pdproxy.fleet.health import Health
from pdproxy.fleet.settings import ROLES, EndpointSettings
from pdproxy.upstream.origin import Origin


class Offer(NamedTuple):
    """A server as some source describes it."""

    role_name: str
    settings: EndpointSettings
    source: str
    """`config`, `dns`, `kubernetes`, `admin` or `header`."""


class Server:
    def __init__(self, offer: Offer, origin: Origin, health: Health) -> None:
        self.offer = offer
        self.url = offer.settings.url
        self.role = ROLES[offer.role_name]
        self.origin = origin
        self.health = health
        """By the probes alone. Each endpoint adds what its own requests show."""
        self.facts = Facts()
        self.models: dict[str, dict[str, Any]] = {}
        """The entries of its `/v1/models`, by id."""
        self.endpoints: dict[int | None, Endpoint] = {}
        """By rank."""
        host = URL(self.url).raw_host or ""
        self._host = f"[{host}]" if ":" in host else host

    def peer(self, rank: int | None, facts: Facts) -> Peer:
        return Peer(self._host, self.offer.settings.bootstrap_port, facts, rank, self.url)


class Endpoint:
    def __init__(self, server: Server, rank: int | None) -> None:
        self.server = server
        self.rank = rank
        self.name = server.url if rank is None else f"{server.url}@{rank}"
        """Its name in the ledger, in logs and in metrics."""
        self.role = server.role
        self.role_name = server.offer.role_name
        self.origin = server.origin
        self.health = copy.deepcopy(server.health)
        self.leaving = False
        """No source offers it any more. It stays until its open requests have ended."""
        self.draining = False
        self.pairing = ""
        """Its group, narrowed to the endpoints that it can exchange KV with."""
        self.on_silence: set[Callable[[Endpoint], None]] = set()
        """One for each attempt that depends on it now."""

    @property
    def settings(self) -> EndpointSettings:
        return self.server.offer.settings

    @property
    def source(self) -> str:
        return self.server.offer.source

    @property
    def group(self) -> str:
        return self.settings.group

    @property
    def facts(self) -> Facts:
        return self.server.facts

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        return self.server.models

    @property
    def peer(self) -> Peer:
        return self.server.peer(self.rank, self.server.facts)
