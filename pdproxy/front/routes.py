"""The client listener's routes: which API a path belongs to, and the routes that need no engine."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from pdproxy.apis import APIS, Api
from pdproxy.apis.errors import Refusal
from pdproxy.flow.attempts import count_input, forward
from pdproxy.flow.context import RequestContext
from pdproxy.front.request import HttpRequest
from pdproxy.front.socket_writer import SocketWriter

Handler = Callable[[RequestContext, HttpRequest], Awaitable[bytes]]
"""Answers an authenticated request with JSON, or raises a Refusal."""
Probe = Callable[[HttpRequest, SocketWriter], Awaitable[None]]
"""Answers a request that needs no client's key and gets no access record, such as a health check.
It may raise a Refusal."""


class Route(NamedTuple):
    label: str
    """Its name in logs and metrics."""
    api: Api
    """Gives errors their shape."""
    methods: tuple[str, ...] = ("POST",)
    handler: Handler | None = None
    """None for a route that engines serve."""
    probe: Probe | None = None


class Routes(dict[str, Route]):
    """By path. One that ends in a slash stands for all the paths under it, and for itself without it."""

    def __init__(self) -> None:
        super().__init__(
            {path: Route(path, _api_of(path)) for path in (*APIS, *forward.PATHS, count_input.PATH)}
        )

    def add_probe(self, probe: Probe, *paths: str) -> None:
        self.update({path: Route(path, _api_of(path), probe=probe) for path in paths})

    def find(self, request: HttpRequest) -> Route:
        path = request.path.rstrip("/")
        if (route := self.get(path)) is not None:
            return route
        found = (route for start, route in self.items() if start[-1] == "/" and f"{path}/".startswith(start))
        route = next(found, None) or Route("other", _api_of(path), ())
        if route.api.name == "chat" and "anthropic-version" in request.headers:
            return route._replace(api=APIS["/v1/messages"])  # Both SDKs call /v1/models.
        return route


def health_probe(passes: Callable[[], bool]) -> Probe:
    async def answer(request: HttpRequest, writer: SocketWriter) -> None:
        good = passes()
        writer.reply(200 if good else 503, b'{"status":"ok"}' if good else b'{"status":"not ready"}')

    return answer


def check_method(route: Route, request: HttpRequest) -> None:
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
