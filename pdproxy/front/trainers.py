"""What RL trainers ask of the router itself: the end of a session, and the list of workers."""

import ipaddress
from collections.abc import Awaitable, Callable

from pdproxy.apis import Chat
from pdproxy.apis.body import Body
from pdproxy.apis.errors import Refusal
from pdproxy.apis.rawjson import dumps
from pdproxy.flow.context import RequestContext
from pdproxy.flow.pools import Pools
from pdproxy.flow.sessions import end_session
from pdproxy.front import headers
from pdproxy.front.admin import AdminAccess
from pdproxy.front.other_routers import Workers
from pdproxy.front.request import HttpRequest
from pdproxy.front.routes import Probe, Route
from pdproxy.front.settings import FrontSettings
from pdproxy.front.socket_writer import SocketWriter

FINISH_SESSION = "/finish_session"
WORKERS = "/workers/"

ReadBody = Callable[[HttpRequest, RequestContext], Awaitable[bytes]]


def finish_session_route(pools: Pools, read_body: ReadBody) -> Route:
    async def finish(context: RequestContext, request: HttpRequest) -> bytes:
        # In front of an old router, every body has been read by now.
        body = context.body if context.body.fields else Body.parse(await read_body(request, context) or b"{}")
        name = request.query.get("session_id") or body.text("session_id")
        if not (name := name or headers.session_name(request.headers, body)):
            raise Refusal(400, "invalid_request", "Name the session, as in /finish_session?session_id=NAME.")
        # A session belongs to a model too, which the trainer does not name here.
        for flow in pools.flows.values():
            for model in ("", *flow.pool.models, *pools.aliases):
                end_session(flow.dispatcher, headers.session(name, request.headers, context.tenant, model))
        return b'{"status":"ok"}'

    return Route(FINISH_SESSION, Chat(), handler=finish)


def workers_route(workers: Workers, access: AdminAccess, settings: FrontSettings) -> Probe:
    """slime knows only the client port. It calls each worker's URL itself, so ranks are not listed apart."""

    async def answer(request: HttpRequest, writer: SocketWriter) -> None:
        address = ipaddress.ip_address(request.address)
        if not any(address in network for network in settings.trainer_networks):
            raise Refusal(403, "not_a_trainer", "This address is not in the setting trainer_networks.")
        access.check_trainer(request)
        status, value = await workers.answer(request, by_server=True)
        writer.reply(status, dumps(value))

    return answer
