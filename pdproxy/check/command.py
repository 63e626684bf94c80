"""`pdproxy check`: checks the proxy's own needs, then each pool's servers, then a request on each pair."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

import uvloop

from pdproxy.app import App
from pdproxy.check import advice, makeup, names, pulls, regions, servers, surroundings
from pdproxy.check.findings import Level, Printout
from pdproxy.check.trials import Trials
from pdproxy.common.repeat import wait_until
from pdproxy.fleet.kv_events.settings import KvEventsSettings
from pdproxy.flow.pool_flow import Flow
from pdproxy.observe import logs
from pdproxy.routing.claims import Role
from pdproxy.settings import Settings

_TRIAL_TIMEOUT_S = 60.0
_FIRST_PROBES_S = 30.0


def run(settings: Settings) -> int:
    """0 if requests will be served, 1 if not. Raises ConfigError where `serve` would."""
    logs.configure_unbuffered("error")
    return uvloop.run(check(settings))


async def check(settings: Settings) -> int:
    printout, app = Printout(), App(_for_trials(settings))
    async with AsyncExitStack() as stack:
        await app.open_pools(stack)
        printout.heading("The proxy")
        for finding in (*surroundings.examine(settings), await surroundings.try_redis(settings)):
            printout.add(finding)
        for finding in await surroundings.try_response_store(settings):
            printout.add(finding)
        await wait_until(lambda: app.pools.started, _FIRST_PROBES_S)
        for flow in app.pools.flows.values():
            flow.pool.refresh()
            await _check_pool(flow, printout)
        served = {
            name: entry for flow in app.pools.flows.values() for name, entry in flow.pool.models.items()
        }
        if findings := list(names.examine(settings, served)):
            printout.heading("The model names")
            for finding in findings:
                printout.add(finding)
        if settings.regions:
            printout.heading("The other regions")
            for finding in await regions.examine(app):
                printout.add(finding)
    return printout.conclude()


async def _check_pool(flow: Flow, printout: Printout) -> None:
    pool = flow.pool
    printout.heading(f"Pool {pool.name} ({pool.settings.engine})")
    endpoints = sorted(pool.endpoints.values(), key=lambda each: each.role is Role.DECODE)
    by_url = {endpoint.server.url: endpoint for endpoint in endpoints if not endpoint.draining}
    found = await asyncio.gather(*(servers.vllm_config(pool, each) for each in by_url.values()))
    configs = dict(zip(by_url.values(), found, strict=True))
    verdicts = await asyncio.gather(*(servers.examine(pool, each, configs[each]) for each in configs))
    # A leg to a server that is known to be wrong would only hang, and might do harm.
    sound = {url for url, finding in zip(by_url, verdicts, strict=True) if finding.level is not Level.FAIL}
    working = {each: config for each, config in configs.items() if each.server.url in sound}
    doubts = [*servers.unverified_roles(pool, working), *servers.unpinned_ranks(pool, list(working))]
    for finding in (*verdicts, *doubts, *makeup.examine(pool, sound)):
        printout.add(finding)
    await Trials(flow, printout.add).run(sound)
    async for finding in pulls.examine(flow, working):
        printout.add(finding)
    prefills = [each for each in working if each.role is Role.PREFILL]
    for finding in (*await advice.on_lending(flow, prefills), *await advice.examine(pool, prefills)):
        printout.add(finding)


def _for_trials(settings: Settings) -> Settings:
    """One attempt at each request, always split, and nothing shared with replicas that are serving."""
    splitting = {"disaggregate": "always", "slicing": False}
    changes: dict[str, Any] = {
        "pools": {name: pool.model_copy(update=splitting) for name, pool in settings.pools.items()},
        "redis_url": None,
        "store_responses": False,
        "kv_events": KvEventsSettings(),
        "max_attempts": 1,
        "outage_wait_s": 0.0,
    }
    if "request_timeout_s" not in settings.model_fields_set:
        changes["request_timeout_s"] = _TRIAL_TIMEOUT_S
    return settings.model_copy(update=splitting | changes)
