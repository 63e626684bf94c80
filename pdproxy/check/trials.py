"""Chooses the pairs that get a trial request, and reads the engines' metrics before and after each."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import AsyncExitStack, suppress

from pdproxy.check import verdicts
from pdproxy.check.findings import Finding, Level, warn
from pdproxy.check.trial import CHAT, COMPLETIONS, Trial, fresh_prompt, send
from pdproxy.engines.vllm_facts import loaded_tokens
from pdproxy.fleet.checking import UNREADABLE
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.pool_flow import Flow

METRIC_LAG_S = 2.0
_LOOK_S = 0.1
_FAILURES_TO_STOP = 3

Pair = tuple[Endpoint | None, Endpoint]


class Trials:
    """Every endpoint takes part in at least one request. Pairs that share no server go side by side."""

    def __init__(self, flow: Flow, say: Callable[[Finding], None]) -> None:
        self._flow = flow
        self._pool = flow.pool
        self._say = say
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._cache_tried: set[str] = set()
        self._failures = self._skipped = 0

    async def run(self, sound_urls: Collection[str]) -> None:
        await asyncio.gather(*(self._in_turn(*pair) for pair in self._pairs(sound_urls)))
        if self._skipped:
            self._say(
                warn(
                    "pairs",
                    f"{self._skipped} more were not tried.",
                    "Fix the problems above, and check again.",
                )
            )

    def _pairs(self, sound_urls: Collection[str]) -> Iterator[Pair]:
        pool = self._pool
        for pairing in pool.pairings:
            prefills, decodes = (
                [
                    each
                    for name, each in pool.endpoints.items()
                    if name in names and each.server.url in sound_urls
                ]
                for names in (pairing.prefills, pairing.decodes)
            )
            if pool.unsplit or (
                pool.settings.allowed_prefills and pool.can_fall_back and not pairing.prefills
            ):
                yield from ((None, decode) for decode in decodes)
            elif prefills and decodes:
                for at in range(max(len(prefills), len(decodes))):
                    yield prefills[at % len(prefills)], decodes[at % len(decodes)]

    async def _in_turn(self, prefill: Endpoint | None, decode: Endpoint) -> None:
        async with AsyncExitStack() as held:
            for endpoint in filter(None, (prefill, decode)):
                await held.enter_async_context(self._locks[endpoint.server.url])
            if self._failures >= _FAILURES_TO_STOP:
                self._skipped += 1
            else:
                await self._try(prefill, decode)

    async def _try(self, prefill: Endpoint | None, decode: Endpoint) -> None:
        prompt, loaded_before = fresh_prompt(), await self._loaded_tokens(decode)
        trial = await send(self._flow, prefill, decode, prompt, CHAT)
        if trial.lacks_route:
            trial = await send(self._flow, prefill, decode, prompt, COMPLETIONS)
        if trial.lacks_route and self._pool.unsplit:
            text = "it serves neither chat nor completions, so it was not tried."
            self._say(warn(decode.name, text, "That is right for embeddings. Otherwise check its URL."))
            return
        finding = verdicts.on_failure(trial, self._pool) or verdicts.on_transfer(
            trial, self._pool, await self._loaded_since(loaded_before, trial)
        )
        self._say(finding)
        self._failures += finding.level is Level.FAIL
        computer = (prefill or decode).server.url
        if finding.level is not Level.FAIL and computer not in self._cache_tried:
            self._cache_tried.add(computer)
            again = await send(self._flow, prefill, decode, prompt, trial.report.route)
            self._say(verdicts.on_failure(again, self._pool) or verdicts.on_cache(again, self._pool))

    async def _loaded_since(self, before: int | None, trial: Trial) -> int | None:
        if before is None or trial.prefill is None:
            return None
        for _ in range(round(METRIC_LAG_S / _LOOK_S)):
            after = await self._loaded_tokens(trial.decode)
            if after is None or after > before:
                return after and after - before
            await asyncio.sleep(_LOOK_S)
        return 0

    async def _loaded_tokens(self, decode: Endpoint) -> int | None:
        with suppress(*UNREADABLE, OverflowError):
            _, raw = await decode.server.routes.get("/metrics")
            return None if (tokens := loaded_tokens(raw)) is None else round(tokens)
        return None
