"""The other regions: whether each answers, and shares a key with this one."""

import asyncio

from pdproxy.app import App
from pdproxy.check.findings import Finding, ok, warn
from pdproxy.config import ConfigError
from pdproxy.regions.regions import Regions
from pdproxy.regions.visits import Visits

_LOOK_S = 0.02
_FIX = "Start pdproxy there, with the same `regions` and region_keys. Until then, the others serve its share."


async def examine(app: App) -> list[Finding]:
    """A region that is away is only a warning, since one of them has to start first."""
    settings = app.settings
    visits = Visits(settings.region or "", settings.region_warm_s, app.ledgers)
    try:
        regions = Regions(settings, settings, app.keeper.limits, app.pools, visits)
    except OSError:
        raise ConfigError(f"region_ca_file: {settings.region_ca_file} holds no PEM certificate") from None
    async with asyncio.TaskGroup() as group:
        watch = group.create_task(regions.watch(app.keeper.session), name="regions")
        while not regions.looked:
            await asyncio.sleep(_LOOK_S)
        watch.cancel()
    return [
        ok(each["name"], f"serves {', '.join(each['models']) or 'no model now'}.")
        if each["healthy"]
        else warn(each["name"], f"{each['url']}: {each['problem']}.", _FIX)
        for each in regions.describe()
    ]
