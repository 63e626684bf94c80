"""Wires up what an operator sees: the request log, the metrics, the status page and the spans."""

from contextlib import AsyncExitStack
from time import monotonic
from typing import TYPE_CHECKING

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, ProcessCollector, generate_latest

from pdproxy.apis.rawjson import dumps
from pdproxy.common.tasks import Tasks
from pdproxy.config import ConfigError
from pdproxy.observe import page
from pdproxy.observe.activity import Activity
from pdproxy.observe.gauges import FLEET_WIDE
from pdproxy.observe.logs import log_request
from pdproxy.observe.merge import MergedMetrics

if TYPE_CHECKING:
    from pdproxy.app.replica import App


async def start_observing(app: "App", stack: AsyncExitStack) -> None:
    app.observers.append(log_request)
    await _serve_metrics(app, stack)
    _serve_page(app, stack)
    if app.settings.otel_url:
        _trace(app, stack, app.settings.otel_url)


async def _serve_metrics(app: "App", stack: AsyncExitStack) -> None:
    app.observers.append(app.metrics.observe)
    registry = app.registry
    merged = None
    if app.worker is not None:
        merged = MergedMetrics(app.worker.folder, app.worker.number, registry, fleet_wide=FLEET_WIDE)
        await merged.start()
        stack.push_async_callback(merged.close)
    registry.register(app.metrics)  # After `merged.start`, which collects: the replica has no state yet.
    ProcessCollector(registry=registry)

    async def get_metrics(request: web.Request) -> web.Response:
        body = await merged.render() if merged else generate_latest(registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    app.admin.router.add_get("/metrics", get_metrics)


def _serve_page(app: "App", stack: AsyncExitStack) -> None:
    activity = Activity()
    app.observers.append(activity.observe)
    tasks = Tasks()
    tasks.keep_running(activity.run, "activity")
    stack.push_async_callback(tasks.close)

    async def get_page(request: web.Request) -> web.Response:
        body, headers = page.document()
        return web.Response(body=body, headers=headers)

    async def get_activity(request: web.Request) -> web.Response:
        return web.Response(body=dumps(activity.describe(monotonic())), content_type="application/json")

    app.admin.router.add_get("/", get_page)
    app.admin.router.add_get("/admin/activity", get_activity)


def _trace(app: "App", stack: AsyncExitStack, url: str) -> None:
    try:
        from pdproxy.observe.tracing import Tracing
    except ImportError:
        raise ConfigError("otel_url needs OpenTelemetry: pip install 'pdproxy[otel]'") from None
    tracing = Tracing(url)
    app.pools.on_call = tracing.begin
    app.observers.append(tracing.end)
    stack.push_async_callback(tracing.close)
