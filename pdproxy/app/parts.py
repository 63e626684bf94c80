"""What a replica is made of. The other files here each add a feature to it."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry

from pdproxy import __version__
from pdproxy.app.pool_manager import PoolManager
from pdproxy.billing.usage_file import UsageFile
from pdproxy.fleet.settings import PoolSettings
from pdproxy.flow.pools import Pools
from pdproxy.flow.settings import FlowSettings
from pdproxy.front import other_routers
from pdproxy.front.admin import AdminAccess, admin_app
from pdproxy.front.routes import Routes
from pdproxy.ledger.store import Ledgers
from pdproxy.migration.old_router import OldRouter
from pdproxy.observe.metrics import Metrics
from pdproxy.observe.state import fleet_state
from pdproxy.pipeline import Observer, Pipeline, Preparer
from pdproxy.settings import Settings


class Worker(NamedTuple):
    """One of several processes on the same ports."""

    number: int
    folder: Path
    """Where the workers meet to merge their metrics."""


class Parts:
    clients: Pipeline
    """Set once the pipeline has been built from the other parts."""

    def __init__(self, settings: Settings, worker: Worker | None = None) -> None:
        self.settings = settings
        self.ledgers = Ledgers(settings)
        self.pools = Pools(self.ledgers)
        self.metrics = Metrics(self.state, self.ledgers)
        self.observers: list[Observer] = []
        self.preparers: list[Preparer] = []
        self.usage_file: UsageFile | None = None
        self.old_router: OldRouter | None = None
        self.lost_records = False
        """It has stopped with usage records that neither the file nor the log would take."""
        self.routes = Routes()
        self.registry = CollectorRegistry()
        self.pool_manager = PoolManager(
            self.pools, self.ledgers, lambda *labels: self.metrics.kv_events.labels(*labels).inc()
        )
        self.admin_access = AdminAccess(settings)
        self.admin = admin_app(self.admin_access, self.pool_manager.edits, self.state)
        self.workers = other_routers.Workers(self.pool_manager.edits, self.state)
        other_routers.add_routes(self.admin, self.workers, self.state)
        self.before_listening: Callable[[], Awaitable[None]] | None = None
        self.on_listening: list[Callable[[], Awaitable[None]]] = []
        """Called once both listeners are open and their ports are known."""
        self.on_reload: list[Callable[[Settings], None]] = [self.admin_access.configure]
        self.live_settings = {*PoolSettings.model_fields, *FlowSettings.model_fields, "pools", "aliases"}
        """The settings that a reload applies. The rest need a restart."""
        self.live_settings.add("admin_token")
        self.config_state: dict[str, Any] = {"reloads": 0, "problem": None, "needs_restart": []}
        self.port = self.admin_port = 0
        self.worker = worker

    def state(self) -> dict[str, Any]:
        return {
            **fleet_state(self.pools, self.ledgers),
            "ready": self.clients.ready,
            "open_requests": len(self.clients.drain.open),
            "buffered_bytes": self.clients.memory.held_bytes,
            "region": self.settings.region,
            "regions": self.pools.regions.describe() if self.pools.regions else [],
            "old_router": self.old_router and self.old_router.describe(),
            "config": self.config_state,
            "version": __version__,
        }
