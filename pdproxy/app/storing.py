"""Wires up stored Responses."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from pdproxy.app.parts import Parts
from pdproxy.common.repeat import repeat
from pdproxy.common.tasks import Tasks
from pdproxy.flow.context import RequestContext
from pdproxy.regions.router import RegionRouter
from pdproxy.settings import Settings
from pdproxy.stored import in_region, routes
from pdproxy.stored.in_memory import MemoryStore
from pdproxy.stored.in_redis import RedisStore
from pdproxy.stored.store import Limits, Store
from pdproxy.stored.turn import StoredResponses, prepare_without_storing

_SWEEP_INTERVAL_S = 60.0


def start_storing(
    app: Parts,
    regions: RegionRouter | None,
    check_limits: Callable[[RequestContext], None],
    stack: AsyncExitStack,
) -> None:
    if not app.settings.store_responses:
        app.preparers.append(prepare_without_storing)
        app.routes[routes.PREFIX] = routes.responses_route(None)
        return
    store, body_reader = _open_store(app.settings, stack), app.clients.body_reader
    others: dict[str, Store] = {}
    if regions is not None:
        others = {name: in_region.RegionStore(peer) for name, peer in regions.peers.items()}
        app.routes[in_region.PATH] = in_region.regions_route(store, body_reader)
    stored = StoredResponses(store, others, regions, app.clients.memory.hold, check_limits)
    app.preparers.append(stored.prepare)
    app.routes[routes.PREFIX] = routes.responses_route(stored)


def _open_store(settings: Settings, stack: AsyncExitStack) -> Store:
    tenant_bytes = settings.responses_max_bytes
    limits = Limits(settings.responses_ttl_s, tenant_bytes, min(tenant_bytes, settings.max_body_bytes))
    if url := settings.responses_redis_url or settings.redis_url:
        in_redis = RedisStore(url.get_secret_value(), settings.redis_prefix, limits)
        stack.push_async_callback(in_redis.close)
        return in_redis
    in_memory, tasks = MemoryStore(limits), Tasks()
    tasks.keep_running(lambda: repeat(in_memory.drop_expired, _SWEEP_INTERVAL_S), "stored responses")
    stack.push_async_callback(tasks.close)
    return in_memory
