"""Wires up the other regions."""

from contextlib import AsyncExitStack

from pdproxy.app.parts import Parts
from pdproxy.common.tasks import Tasks
from pdproxy.config import ConfigError
from pdproxy.regions.charges import CHARGE_PATH, Charges
from pdproxy.regions.peer import STATUS_PATH
from pdproxy.regions.peer_auth import PeerAuth
from pdproxy.regions.router import RegionRouter
from pdproxy.regions.tokens import UsedTokens


def make_router(app: Parts) -> RegionRouter:
    settings = app.settings
    try:
        return RegionRouter(settings, settings, app.pools, app.ledgers)
    except OSError:
        raise ConfigError(f"region_ca_file: {settings.region_ca_file} holds no PEM certificate") from None


def start_regions(app: Parts, stack: AsyncExitStack) -> tuple[RegionRouter, PeerAuth]:
    router = app.pools.regions = make_router(app)
    tasks = Tasks()
    tasks.keep_running(lambda: router.watch(app.pool_manager.session), "regions")
    stack.push_async_callback(tasks.close)
    used = UsedTokens(app.ledgers)
    auth = PeerAuth(router, app.pools, used, Charges(app.ledgers, used, tasks), app.settings.keep_alive_s)
    app.routes.add_probe(auth.tell_charge, CHARGE_PATH)
    app.routes.add_probe(auth.tell_status, STATUS_PATH)
    return router, auth
