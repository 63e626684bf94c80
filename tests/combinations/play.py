"""Sends a case's request through its deployment, and notes everything that a user could see of it."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import aiohttp

from tests.combinations import answers
from tests.combinations.answers import Counts, Said
from tests.combinations.deployment import KEY, PATIENCE_S, Deployment, Saboteur, eventually
from tests.sim.legs import COMPLETIONS, body_for, post

_SETTLING_S = 25
"""A fault can also strike a one-token probe, which the proxy gives up after 20 s."""


@dataclass
class Seen:
    right: Said
    """What one engine answers when it is called directly."""
    right_counts: Counts
    status: int | None = None
    raw: bytes = b""
    ending: str = "complete"
    """Or `hung_up` by the client, `hung`, or `cut` if the connection failed."""
    strikes: list = field(default_factory=list)
    """Those that a call came to."""
    computed_tokens: int = 0
    """The prompt tokens that the engines computed for the request."""
    records: list = field(default_factory=list)
    held: set = field(default_factory=set)
    features: set = field(default_factory=set)


async def play(case):
    async with Deployment(case) as site:
        await site.open()
        seen = Seen(*await _ask_directly(site))
        await _lead_up(site)
        if case.stalls:
            await site.shorten_deadlines()
        computed_before, tasks = _computed(site), []
        saboteur = Saboteur(case, site.serving, tasks)
        try:
            await _ask_until(saboteur.hang_up, site, seen)
        finally:
            for task in tasks:
                task.cancel()
        with contextlib.suppress(TimeoutError):
            await eventually(site.is_idle, _SETTLING_S)
            await eventually(lambda: site.records("case"), _SETTLING_S)
        seen.strikes = [
            strike
            for strike, fault in saboteur.struck
            if fault.reached.is_set() or strike.kind == "misreport"
        ]
        seen.computed_tokens = _computed(site) - computed_before
        seen.held, seen.records, seen.features = (
            await site.held(),
            await site.records("case"),
            await site.features(),
        )
        if case.region == "home" and any(each.requests for each in site.engines if each not in site.serving):
            seen.features.add("spilled")
        return seen


def _computed(site):
    return sum(engine.counters["computed_tokens"] for engine in site.engines)


async def _ask_directly(site):
    case, engine = site.case, await site.engine("whole")
    body = case.body()
    right = answers.read(case.path, (await post(engine, case.path, body)).raw, stream=case.stream)
    body = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    return right, answers.read(case.path, (await post(engine, case.path, body)).raw, stream=False).counts


async def _lead_up(site):
    """A warm case needs its earlier turn, and only a pool with other traffic slices."""
    case = site.case
    earlier = [(case.path, case.body(earlier=True))] if case.warm else []
    if case.mode == "sliced":
        earlier += [(COMPLETIONS, body_for(COMPLETIONS, f"Aside {number}.", 1)) for number in range(6)]
    for number, (path, body) in enumerate(earlier):
        session = "case" if case.warm and not number else f"aside-{number}"
        async with site.http.post(
            site.entry + path, json=body, headers=_headers(session, "earlier")
        ) as response:
            assert response.status == 200, await response.read()
            await response.read()
    await eventually(site.is_idle)


def _headers(session, request_id):
    return {"authorization": f"Bearer {KEY}", "x-session-affinity": session, "x-request-id": request_id}


async def _ask_until(hang_up, site, seen):
    asking, leaving = asyncio.create_task(_ask(site, seen)), asyncio.create_task(hang_up.wait())
    await asyncio.wait([asking, leaving], timeout=PATIENCE_S, return_when=asyncio.FIRST_COMPLETED)
    if not asking.done():
        seen.ending = "hung_up" if leaving.done() else "hung"
    asking.cancel()
    leaving.cancel()
    await asyncio.wait([asking, leaving])
    if not asking.cancelled():
        asking.result()


async def _ask(site, seen):
    url, headers = site.entry + site.case.path, _headers("case", "case")
    try:
        async with site.http.post(url, json=site.case.body(), headers=headers) as response:
            seen.status = response.status
            async for data in response.content.iter_any():
                seen.raw += data
    except aiohttp.ClientError:
        seen.ending = "cut"
