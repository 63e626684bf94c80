"""Wires up the old router."""

from contextlib import AsyncExitStack

from aiohttp import web

from pdproxy.apis.errors import Refusal
from pdproxy.app.parts import Parts
from pdproxy.common.repeat import repeat
from pdproxy.common.tasks import Tasks
from pdproxy.flow.context import RequestContext
from pdproxy.front.admin import json_response, read_object
from pdproxy.migration.old_router import LOOK_EVERY_S, OldRouter
from pdproxy.migration.passing import open_session
from pdproxy.settings import Settings
from pdproxy.stored.chain import tag_of
from pdproxy.stored.items import references


async def start_migrating(app: Parts, stack: AsyncExitStack) -> None:
    async def set_percent(request: web.Request) -> web.Response:
        if app.old_router is None:
            raise Refusal(409, "no_old_router", "Without old_router, the pools serve everything already.")
        return json_response(await app.old_router.set_percent((await read_object(request)).get("percent")))

    def stores(context: RequestContext) -> bool | None:
        if (response_id := _needed_response(context)) is None:
            return None
        return app.settings.store_responses and tag_of(response_id) is not None

    async def end_outdated_share() -> None:
        router.end_outdated_share()

    def configure(settings: Settings) -> None:
        router.configure(settings, settings, has_keys=bool(settings.api_keys or settings.tenants))

    app.admin.router.add_post("/admin/pool_percent", set_percent)
    if app.settings.old_router is None:
        return
    session = await stack.enter_async_context(open_session())
    router = OldRouter(app.settings.old_router, app.pools, app.pool_manager.edits, session, stores)
    app.old_router = router
    configure(app.settings)
    app.on_reload += configure, lambda _: router.end_outdated_share()
    app.on_listening.append(end_outdated_share)  # Until then, a restarted worker has the start's settings.
    app.live_settings |= {"pool_percent", "old_router_servers"}
    await router.look()  # Whether it wants a key must be known before the pools get a request.
    tasks = Tasks()
    tasks.keep_running(lambda: repeat(router.look, LOOK_EVERY_S), "old router")
    stack.push_async_callback(tasks.close)


def _needed_response(context: RequestContext) -> str | None:
    """The id of the response that a request fetches, continues or refers to. Only one side has it."""
    if context.api.name != "responses":
        return None
    if context.route.endswith("{id}"):
        return context.client.path.removeprefix("/v1/responses/").partition("/")[0]
    if previous := context.body.text("previous_response_id"):
        return previous
    return found[-1].response_id if (found := references(context.body.raw("input") or b"")) else None
