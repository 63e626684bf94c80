"""The operator's routes."""

from collections.abc import Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from pydantic import ValidationError

from pdproxy.apis import Chat
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps
from pdproxy.fleet.settings import EndpointSettings
from pdproxy.flow.pools import Pools
from pdproxy.front.settings import FrontSettings, is_loopback
from pdproxy.tenants.keys import Keyring

_OPEN_PATHS = ("/metrics",)


def admin_app(
    settings: FrontSettings,
    pools: Pools,
    state: Callable[[], dict[str, Any]],
) -> web.Application:
    async def get_state(request: web.Request) -> web.Response:
        return json_response(state())

    async def drain(request: web.Request) -> web.Response:
        body = Body.parse(await request.read())
        try:
            name = EndpointSettings(url=body.text("url") or "").url
        except ValidationError:
            raise Refusal(400, "invalid_request", 'Name the endpoint: {"url": "http://host:8000"}.') from None
        draining = "drain" not in body.fields or body.flag("drain")
        holders = [flow.pool for flow in pools.flows.values() if name in flow.pool.endpoints]
        if not holders:
            raise Refusal(404, "unknown_endpoint", "No pool has that endpoint. /admin/state lists them.")
        for pool in holders:
            pool.set_draining(pool.endpoints[name], draining)
        return json_response({"url": name, "draining": draining})

    app = web.Application(middlewares=[_guard(settings)])
    app.router.add_get("/admin/state", get_state)
    app.router.add_post("/admin/drain", drain)
    return app


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=dumps(value), content_type="application/json")


def _guard(settings: FrontSettings) -> Middleware:
    keyring = Keyring([(settings.admin_token, "admin")] if settings.admin_token else [])

    def check(request: web.Request) -> None:
        if settings.admin_token:
            keyring.owner(request.headers)
        elif not is_loopback(settings.admin_host):
            raise Refusal(
                403, "admin_token_needed", "Off loopback, this route needs the setting admin_token."
            )
        elif not is_loopback(request.url.host or ""):
            # A web page can reach loopback under a DNS name of its own.
            raise Refusal(403, "wrong_host", "Call the admin listener as localhost, or set admin_token.")
        if request.method not in ("GET", "HEAD"):
            origin = request.headers.get("Origin")
            if origin is not None and origin.partition("://")[2] != request.host:
                raise Refusal(403, "cross_origin", "Web pages of other origins may not change anything here.")
            if request.body_exists and request.content_type != "application/json":
                raise Refusal(415, "not_json", "Send `Content-Type: application/json`.")

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _OPEN_PATHS:
                check(request)
            return await handler(request)
        except Refusal as refusal:
            body = Chat().error_body(refusal)
            return web.Response(
                status=refusal.status, body=body, content_type="application/json", headers=refusal.headers
            )

    return guard
