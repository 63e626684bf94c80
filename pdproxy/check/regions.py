"""The other regions: whether each answers, and shares a key with this one."""

import asyncio

from pdproxy.app import App
from pdproxy.app.regions import make_router
from pdproxy.check.findings import Finding, ok, warn
from pdproxy.common.repeat import wait_until

_FIX = "Start pdproxy there, with the same `regions` and region_keys. Until then, the others serve its share."


async def examine(app: App) -> list[Finding]:
    """A region that is away is only a warning, since one of them has to start first."""
    regions = make_router(app)
    async with asyncio.TaskGroup() as group:
        watch = group.create_task(regions.watch(app.pool_manager.session), name="regions")
        await wait_until(lambda: regions.looked)
        watch.cancel()
    return [
        ok(each["name"], f"serves {', '.join(each['models']) or 'no model now'}.")
        if each["healthy"]
        else warn(each["name"], f"{each['url']}: {each['problem']}.", _FIX)
        for each in regions.describe()
    ]
