"""The operator's routes."""

from collections.abc import Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from pdproxy.apis import Chat
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.fleet.edits import Edits
from pdproxy.front.keys import Keyring
from pdproxy.front.settings import FrontSettings, is_loopback

_OPEN_PATHS = ("/", "/metrics", "/liveness", "/readiness")


def admin_app(settings: FrontSettings, edits: Edits, state: Callable[[], dict[str, Any]]) -> web.Application:
    async def get_state(request: web.Request) -> web.Response:
        return json_response(state())

    async def drain(request: web.Request) -> web.Response:
        body = Body.parse(await request.read())
        draining = "drain" not in body.fields or body.flag("drain")
        return json_response(await edits.drain(body.text("url") or "", draining))

    async def add(request: web.Request) -> web.Response:
        return json_response(await edits.add(await read_object(request)))

    async def remove(request: web.Request) -> web.Response:
        return json_response(await edits.remove(request.query.get("url", "")))

    app = web.Application(middlewares=[_guard(settings)])
    app.router.add_get("/admin/state", get_state)
    app.router.add_post("/admin/drain", drain)
    app.router.add_post("/admin/endpoints", add)
    app.router.add_delete("/admin/endpoints", remove)
    return app


async def read_object(request: web.Request) -> dict[str, Any]:
    return {key: loads(raw) for key, raw in Body.parse(await request.read()).fields.items()}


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
