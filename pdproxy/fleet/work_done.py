"""What an engine had done for a call when its client left. Only its counters show that."""

import asyncio
import math
from time import monotonic
from typing import NamedTuple

from pdproxy.engines.vitals import Vitals, of_rank
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.health import State
from pdproxy.fleet.pool import Pool
from pdproxy.fleet.progress import Call

_PACE_WINDOW_S = 0.3
_STEP_TOKENS = 8192
"""The prompt tokens of one step, where the engine does not say."""
_LONGEST_STEP = 0.5
_LOOK_EVERY = 0.025
"""These two are shares of `hang_timeout_s`."""


class WorkDone(NamedTuple):
    began: bool = False
    most_tokens: int | None = None
    """The most of the prompt that it can have computed, if that is known."""
    output_tokens: int = 0


class Witness:
    """`look` must be awaited while the call is still open, and `look_again` after it has been closed."""

    def __init__(self, pool: Pool, endpoint: Endpoint, call: Call) -> None:
        self._settings = pool.settings
        self.endpoint = endpoint
        self._call = call
        self._open_s = monotonic() - call.opened_at
        prompt_s = call.uncached_tokens / (pool.prefill_tokens_per_s(endpoint) or math.inf)
        self._decoding_s = max(0.0, self._open_s - prompt_s)
        self._before_step: Vitals | None = None

    async def look(self, before: list[Vitals] | None) -> WorkDone | None:
        """None if the engine has no counters.

        With `before`, a reading that is older than the call, the output so far is worked out too.
        """
        endpoint, vitals = self.endpoint, await self._read()
        if vitals is None:
            return WorkDone() if endpoint.server.counters.exist else None
        place = self._place(vitals)
        if vitals.asleep or place >= vitals.running:
            self._before_step = vitals if place < 1 or not vitals.waiting else None
            return WorkDone()
        output = 0 if before is None else await self._output(vitals, of_rank(before, endpoint.rank))
        return WorkDone(True, self._most_tokens(vitals), output)

    async def look_again(self, prompt_tokens: int) -> WorkDone | None:
        """Engines publish nothing during a step, so a prompt in its first step shows only when that ends."""
        first, timeout_s = self._before_step, self._settings.hang_timeout_s
        if first is None or first.begun_tokens is None:
            return None
        until, has_moved = monotonic() + timeout_s * _LONGEST_STEP, False
        step_tokens = self.endpoint.facts.step_tokens or _STEP_TOKENS
        least_tokens = max(1, min(prompt_tokens, self._call.uncached_tokens, step_tokens) / 2)
        while monotonic() < until and (vitals := await self._read()) is not None:
            if (vitals.begun_tokens or 0) - first.begun_tokens >= least_tokens:
                return WorkDone(True, self._most_tokens(first))
            if has_moved:  # SGLang counts a step's tokens only in its next snapshot.
                break
            has_moved = vitals.work != first.work
            await asyncio.sleep(timeout_s * _LOOK_EVERY)
        return None

    def by_the_clock(self, free_s: float, *, decodes: bool) -> WorkDone:
        """For an engine without counters. It has begun unless it was known to stand still."""
        began = (decodes or self._open_s > free_s) and self.endpoint.health.overall.state is State.UP
        return WorkDone(began, None, self._output_at_target() if decodes else 0)

    def _output_at_target(self) -> int:
        return int(self._decoding_s / self._settings.tpot_target)

    def _place(self, vitals: Vitals) -> float:
        """Engines begin requests in the order of their arrival, and other replicas' lie among ours."""
        calls = [each for each in self.endpoint.progress.calls if not each.keeps_kv]
        ahead = sum(each.opened_at < self._call.opened_at for each in calls)
        return (ahead + 0.5) * max(1.0, vitals.requests / max(1, len(calls)))

    def _most_tokens(self, vitals: Vitals) -> int | None:
        """All the KV that is in use, and the step that is under way."""
        facts = self.endpoint.facts
        used = vitals.kv_used if vitals.kv_used > 1 else vitals.kv_used * (facts.capacity_tokens or 0)
        return int(used) + (facts.step_tokens or _STEP_TOKENS) if used or not vitals.kv_used else None

    async def _output(self, vitals: Vitals, before: Vitals | None) -> int:
        """The call's time at the engine's present pace, but no more than the engine has generated at all."""
        if vitals.generated is None:
            if not vitals.token_s:
                return self._output_at_target()
            in_all = vitals.timed_tokens - (before.timed_tokens if before else 0)
            return max(0, int(min(self._decoding_s / vitals.token_s, in_all)))
        read_at = monotonic()
        await asyncio.sleep(_PACE_WINDOW_S)
        later = await self._read() or vitals
        steps = ((later.generated or 0) - vitals.generated) / max(vitals.running, later.running)
        in_all = vitals.generated - (before.generated or 0 if before else 0)
        # A window holds only whole steps, and may have just missed one.
        at_this_pace = (steps + 1) * self._decoding_s / (monotonic() - read_at) if steps > 0 else 0
        return max(0, int(min(at_this_pace, in_all)))

    async def _read(self) -> Vitals | None:
        return of_rank(await self.endpoint.server.counters.read(), self.endpoint.rank)
