"""Wires up what an operator sees: the request log and the metrics."""

from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from pdproxy.observe.logs import log_request
from pdproxy.observe.merge import MergedMetrics
from pdproxy.observe.metrics import FLEET_WIDE

if TYPE_CHECKING:
    from pdproxy.app.replica import App


async def start_observing(app: "App", stack: AsyncExitStack) -> None:
    app.observers += (app.metrics.observe, log_request)
    registry = CollectorRegistry()
    registry.register(app.metrics)
    ProcessCollector(registry=registry)
    merged = None
    if app.worker is not None:
        once = FLEET_WIDE | {"process_start_time_seconds", "process_max_fds"}
        merged = MergedMetrics(app.worker.folder, app.worker.number, registry, fleet_wide=once)
        await merged.start()
        stack.push_async_callback(merged.close)

    async def get_metrics(request: web.Request) -> web.Response:
        body = await merged.render() if merged else generate_latest(registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    app.admin.router.add_get("/metrics", get_metrics)
