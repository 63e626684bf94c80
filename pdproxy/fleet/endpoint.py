"""An engine server, and its endpoints: one, or one for each data-parallel rank."""

from typing import NamedTuple

from yarl import URL

from pdproxy.engines.base import Facts, Handshake, Peer
from pdproxy.fleet.catalogue import Models, base_models
from pdproxy.fleet.checking import Access, ServerRoutes
from pdproxy.fleet.counters import Counters
from pdproxy.fleet.health import EndpointHealth, ServerHealth
from pdproxy.fleet.progress import Progress
from pdproxy.fleet.settings import ROLES, EndpointSettings
from pdproxy.fleet.versions import Version, Versions
from pdproxy.upstream.origin import Origin


class EndpointSpec(NamedTuple):
    """A server as a source describes it."""

    role_name: str
    settings: EndpointSettings
    source: str
    """`config`, `dns`, `kubernetes`, `admin` or `header`."""


class Server:
    def __init__(self, spec: EndpointSpec, handshake: Handshake, access: Access, *, slow_start: bool) -> None:
        self.spec = spec
        self.url = spec.settings.url
        self.role = ROLES[spec.role_name]
        self.origin = Origin(self.url, access.headers, access.tls, access.connect_timeout_s)
        self.routes = ServerRoutes(self.url, access)
        self.health = ServerHealth(slow_start=slow_start)
        """What its health checks show. Each endpoint adds what its own requests show."""
        self.counters = Counters(self.routes, handshake.vitals_paths)
        self.versions = Versions(self.routes, handshake)
        self.facts = Facts()
        self.models: Models = {}
        self.endpoints: dict[int | None, Endpoint] = {}
        """By rank."""
        host = URL(self.url).raw_host or ""
        self._host = f"[{host}]" if ":" in host else host

    def update(self, spec: EndpointSpec, facts: Facts) -> None:
        self.spec, self.facts = spec, facts
        for endpoint in self.endpoints.values():
            endpoint.follow_server()

    def peer(self, rank: int | None, facts: Facts) -> Peer:
        return Peer(self._host, self.spec.settings.bootstrap_port, facts, rank, self.url)


class Endpoint:
    def __init__(self, server: Server, rank: int | None) -> None:
        self.server = server
        self.rank = rank
        self.name = server.url if rank is None else f"{server.url}@{rank}"
        """Its name in the ledger, in logs and in metrics."""
        self.role = server.role
        self.role_name = server.spec.role_name
        self.origin = server.origin
        self.health = EndpointHealth(server.health)
        self.progress = Progress()
        self.leaving = False
        """No source lists it any more. It stays until its open requests have ended."""
        self.draining = False
        self.awaits_version = False
        """Its drain has been lifted, and it has yet to say which weights it has now."""
        self.pairing = ""
        """Its group, narrowed to the endpoints that it can exchange KV with."""
        self.follow_server()

    def follow_server(self) -> None:
        """Every request reads these several times, so they are copied when they change."""
        self.settings, self.facts = self.server.spec.settings, self.server.facts
        self.peer = self.server.peer(self.rank, self.facts)

    @property
    def source(self) -> str:
        return self.server.spec.source

    @property
    def group(self) -> str:
        return self.settings.group

    @property
    def capacity_tokens(self) -> int | None:
        return self.settings.capacity_tokens or self.facts.capacity_tokens

    @property
    def version(self) -> Version:
        return self.server.versions.current

    @property
    def models(self) -> Models:
        return self.server.models

    @property
    def steps_with(self) -> str:
        """Names the ranks that may have to wait for each other at every step."""
        return self.settings.lockstep_group or (
            self.name if self.facts.lockstep is False else self.server.url
        )

    def has_other_weights_than(self, other: "Endpoint") -> bool:
        """As far as `/v1/models` tells, where `root` is what a model was loaded from."""
        ours, theirs = (
            {str(model.get("root") or name) for name, model in base_models(each.models).items()}
            for each in (self, other)
        )
        return bool(ours and theirs) and ours.isdisjoint(theirs)

    @property
    def open_calls(self) -> int:
        """This replica's."""
        return len(self.progress.calls)
