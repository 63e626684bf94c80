"""Wires up the other regions."""

from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from pdproxy.common.tasks import Tasks
from pdproxy.config import ConfigError
from pdproxy.front.clients import Gate
from pdproxy.regions.border import Border
from pdproxy.regions.neighbour import STATUS_PATH
from pdproxy.regions.regions import Regions
from pdproxy.regions.visits import Visits

if TYPE_CHECKING:
    from pdproxy.app.replica import App


def start_regions(app: "App", gate: Gate, stack: AsyncExitStack) -> Border:
    settings = app.settings
    visits = Visits(settings.region or "", settings.region_warm_s, app.ledgers)
    try:
        regions = app.pools.abroad = Regions(settings, settings, app.keeper.limits, app.pools, visits)
    except OSError:
        raise ConfigError(f"region_ca_file: {settings.region_ca_file} holds no PEM certificate") from None
    tasks = Tasks()
    tasks.keep_running(lambda: regions.watch(app.keeper.session), "regions")
    stack.push_async_callback(tasks.close)
    border = Border(gate, regions, app.pools)
    app.routes[STATUS_PATH] = border.tell_status
    return border
