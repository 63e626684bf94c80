"""Wires up what an operator sees: the request log, the metrics, the status page and the spans."""

import socket
import time
from contextlib import AsyncExitStack

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, ProcessCollector, generate_latest

from pdproxy import __version__
from pdproxy.app.parts import Parts
from pdproxy.front.admin import json_response
from pdproxy.observe import page
from pdproxy.observe.activity import Activity
from pdproxy.observe.fleet_view import FleetView
from pdproxy.observe.gauges import FLEET_WIDE
from pdproxy.observe.merge import MergedMetrics
from pdproxy.observe.reports import Replica
from pdproxy.observe.request_log import log_request
from pdproxy.observe.search import Search
from pdproxy.observe.waits import open_waits


async def start_observing(app: Parts, stack: AsyncExitStack) -> None:
    _serve_page(app, stack)  # Its observer comes first, since it fills in the causes of cache misses.
    app.observers.append(log_request)
    await _serve_metrics(app, stack)
    if app.settings.otel_url:
        _trace(app, stack, app.settings.otel_url)


async def _serve_metrics(app: Parts, stack: AsyncExitStack) -> None:
    app.observers.append(app.metrics.observe)
    app.on_reload.append(lambda settings: app.metrics.keep_tenants(settings.tenants))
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


def _serve_page(app: Parts, stack: AsyncExitStack) -> None:
    started_at = time.monotonic()

    def condition(name: str) -> Replica:
        now = time.monotonic()
        endpoints = [each for flow in app.pools.flows.values() for each in flow.pool.endpoints.values()]
        return Replica(
            name,
            __version__,
            now - started_at,
            app.clients.ready,
            len(app.clients.drain.open),
            app.config_state["problem"],
            app.config_state["needs_restart"],
            [each.name for each in endpoints if not each.health.is_healthy],
            [each.name for each in endpoints if each.draining],
            waits=open_waits(app.clients.drain.open.values(), app.pools, app.settings, app.ledgers.replicas),
        )

    activity = Activity(app.pools, has_old_router=app.settings.old_router is not None)
    view = FleetView(app.ledgers, activity, app.state, condition, lambda: app.clients.drain.open.values())
    app.observers.append(activity.observe)

    async def join_fleet() -> None:
        worker = f" worker {app.worker.number}" if app.worker else ""
        view.start(f"{socket.gethostname()}:{app.port}{worker}")

    async def get_page(request: web.Request) -> web.Response:
        body, headers = page.document()
        return web.Response(body=body, headers=headers)

    async def get_activity(request: web.Request) -> web.Response:
        return json_response(await view.overview())

    async def get_requests(request: web.Request) -> web.Response:
        return json_response(await view.find(Search.of(request.query)))

    stack.push_async_callback(view.close)
    app.on_listening.append(join_fleet)
    app.admin.router.add_get("/", get_page)
    app.admin.router.add_get("/admin/activity", get_activity)
    app.admin.router.add_get("/admin/requests", get_requests)


def _trace(app: Parts, stack: AsyncExitStack, url: str) -> None:
    from pdproxy.observe.tracing import Tracing  # It needs the `otel` extra.

    tracing = Tracing(url)
    app.preparers.insert(0, tracing.begin)
    stack.push_async_callback(tracing.close)
