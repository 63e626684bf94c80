"""Wires up the old router."""

from contextlib import AsyncExitStack

from aiohttp import web

from pdproxy.apis.errors import Refusal
from pdproxy.app.parts import Parts
from pdproxy.common.repeat import repeat
from pdproxy.common.tasks import Tasks
from pdproxy.front.admin import json_response, read_object
from pdproxy.migration.old_router import LOOK_EVERY_S, OldRouter
from pdproxy.migration.passing import open_session
from pdproxy.settings import Settings
from pdproxy.stored.chain import tag_of


async def start_migrating(app: Parts, stack: AsyncExitStack) -> None:
    async def set_percent(request: web.Request) -> web.Response:
        if app.old_router is None:
            raise Refusal(409, "no_old_router", "Without old_router, the pools serve everything already.")
        return json_response(await app.old_router.set_percent((await read_object(request)).get("percent")))

    def stores(response_id: str) -> bool:
        return app.settings.store_responses and tag_of(response_id) is not None

    def configure(settings: Settings) -> None:
        router.configure(settings, settings, has_keys=bool(settings.api_keys or settings.tenants))

    app.admin.router.add_post("/admin/pool_percent", set_percent)
    if app.settings.old_router is None:
        return
    session = await stack.enter_async_context(open_session())
    router = OldRouter(app.settings.old_router, app.pools, app.pool_manager.edits, session, stores)
    app.old_router = router
    configure(app.settings)
    app.on_reload.append(configure)
    app.live_settings |= {"pool_percent", "old_router_servers"}
    await router.look()  # Whether it wants a key must be known before the pools get a request.
    tasks = Tasks()
    tasks.keep_running(lambda: repeat(router.look, LOOK_EVERY_S), "old router")
    stack.push_async_callback(tasks.close)
