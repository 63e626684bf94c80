"""The client listener's routes: which API a path belongs to, and the routes that need no engine."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiohttp import web

from pdproxy.apis import APIS, Api
from pdproxy.apis.errors import Refusal
from pdproxy.flow.attempts import count_input, forward
from pdproxy.flow.context import RequestContext

Handler = Callable[[RequestContext, web.BaseRequest], Awaitable[bytes]]
"""Answers an authenticated request with JSON, or raises a Refusal."""


class Route(NamedTuple):
    label: str
    """Its name in logs and metrics."""
    api: Api
    """Gives errors their shape."""
    methods: tuple[str, ...] = ("POST",)
    handler: Handler | None = None
    """None for a route that engines serve."""


class Routes:
    def __init__(self) -> None:
        self.exact = {path: Route(path, _api_of(path)) for path in (*APIS, *forward.PATHS, count_input.PATH)}
        self.by_prefix: dict[str, Route] = {}
        """Each prefix ends in a slash, and also stands for the path without it."""

    def find(self, request: web.BaseRequest) -> Route:
        path = request.path.rstrip("/")
        if (route := self.exact.get(path)) is not None:
            return route
        found = (route for prefix, route in self.by_prefix.items() if f"{path}/".startswith(prefix))
        route = next(found, None) or Route("other", _api_of(path), ())
        if route.api.name == "chat" and "anthropic-version" in request.headers:
            return route._replace(api=APIS["/v1/messages"])  # Both SDKs call /v1/models.
        return route


def check_method(route: Route, request: web.BaseRequest) -> None:
    if request.method in route.methods:
        return
    if not route.methods:
        raise Refusal(404, "unknown_route", f"No such route. The routes that generate are {', '.join(APIS)}.")
    if request.headers.get("upgrade", "").lower() == "websocket":
        # At this status Codex changes to HTTP at once. At any other it tries six more times.
        raise Refusal(426, "upgrade_unsupported", f"WebSockets are not served. Use POST on {route.label}.")
    allow = {"Allow": ", ".join(route.methods)}
    raise Refusal(405, "wrong_method", f"Use {route.methods[0]} on {route.label}.", headers=allow)


def _api_of(path: str) -> Api:
    return next((api for start, api in APIS.items() if path.startswith(start)), APIS["/v1/chat/completions"])
