"""The admin listener: the routes that read and change the fleet, and who may call them."""

from collections.abc import Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from pdproxy.apis import Chat
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps, loads
from pdproxy.fleet.edits import Edits
from pdproxy.flow.context import RequestContext, replace
from pdproxy.front.keys import Keyring
from pdproxy.front.request import HttpRequest
from pdproxy.front.settings import FrontSettings, is_loopback

GROUP_HEADER, TOKEN_HEADER = "X-Pdproxy-Group", "X-Pdproxy-Admin-Token"
_OPEN_PATHS = ("/", "/metrics", "/liveness", "/readiness")

EitherPort = web.Request | HttpRequest
"""Some admin routes are offered to trainers on the client port too."""


class AdminAccess:
    """Decides who may call the admin listener."""

    def __init__(self, settings: FrontSettings) -> None:
        self._on_loopback = is_loopback(settings.admin_host)
        self._keyring: Keyring | None = None
        self.configure(settings)

    def configure(self, settings: FrontSettings) -> None:
        """A reload can change the token. One that removes it locks everybody out until a restart."""
        if settings.admin_token or self._keyring is not None:
            tokens = [(settings.admin_token, "admin")] if settings.admin_token else []
            self._keyring = Keyring(tokens, open_if_empty=False)

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _OPEN_PATHS:
                self._check(request)
            return await handler(request)
        except Refusal as refusal:
            body = Chat().error_body(refusal)
            return web.Response(
                status=refusal.status, body=body, content_type="application/json", headers=refusal.headers
            )

    def _check(self, request: web.Request) -> None:
        if self._keyring is not None:
            self._keyring.owner(request.headers)
        elif not self._on_loopback:
            raise Refusal(
                403, "admin_token_needed", "Off loopback, this route needs the setting admin_token."
            )
        elif not is_loopback(request.url.host or ""):
            # A web page can reach loopback under a DNS name of its own.
            raise Refusal(403, "wrong_host", "Call the admin listener as localhost, or set admin_token.")
        _check_not_forged(request)

    def check_trainer(self, request: HttpRequest) -> None:
        """For an admin route on the client listener, once the caller's address has been allowed."""
        if self._keyring is not None:
            self._keyring.owner(request.headers)
        elif "Origin" in request.headers:  # A web page can reach any address under a DNS name of its own.
            raise Refusal(403, "cross_origin", "Web pages may not change anything here.")
        _check_not_forged(request)

    async def steer(self, context: RequestContext) -> RequestContext:
        """Keep a request to the group that an operator names."""
        headers = context.client.headers
        if (group := headers.get(GROUP_HEADER)) is None:
            return context
        if self._keyring is None or not self._keyring.knows(headers.get(TOKEN_HEADER, "")):
            raise Refusal(403, "admin_token_needed", f"{GROUP_HEADER} needs admin_token, in {TOKEN_HEADER}.")
        return replace(context, group=group)


def _check_not_forged(request: EitherPort) -> None:
    """A web page must not be able to change anything."""
    if request.method not in ("GET", "HEAD"):
        headers = request.headers
        if "Origin" in headers and headers["Origin"].partition("://")[2] != headers.get("Host"):
            raise Refusal(403, "cross_origin", "Web pages of other origins may not change anything here.")
        has_body = "Transfer-Encoding" in headers or headers.get("Content-Length", "0") != "0"
        content_type = headers.get("Content-Type", "").partition(";")[0].strip().lower()
        if has_body and content_type != "application/json":
            raise Refusal(415, "not_json", "Send `Content-Type: application/json`.")


def admin_app(access: AdminAccess, edits: Edits, state: Callable[[], dict[str, Any]]) -> web.Application:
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

    app = web.Application(middlewares=[access.guard])
    app.router.add_get("/admin/state", get_state)
    app.router.add_post("/admin/drain", drain)
    app.router.add_post("/admin/endpoints", add)
    app.router.add_delete("/admin/endpoints", remove)
    return app


async def read_object(request: EitherPort) -> dict[str, Any]:
    return {key: loads(raw) for key, raw in Body.parse(await request.read()).fields.items()}


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=dumps(value), content_type="application/json")
