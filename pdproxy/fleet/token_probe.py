"""The one-token probe: a request that any working engine can answer, sent only to an endpoint in doubt.

This file says when it is sent, and with which partners. `flow/probe.py` sends it.
"""

import asyncio
import heapq
from collections.abc import Callable, Coroutine, Sequence
from enum import IntEnum
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pdproxy.fleet.checking import Access
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.health import LONG_AGO, State
from pdproxy.fleet.roster import Roster
from pdproxy.routing.claims import Role

_WAIT_IN_HANG_TIMEOUTS = 2.0
_REST_IN_HANG_TIMEOUTS = 0.1
_MOST_PARTNERS = 3


class Outcome(IntEnum):
    """Where probes with several partners differ, the highest counts."""

    UNKNOWN = 0
    """A partner failed, or there was none."""
    TIMED_OUT = 1
    REFUSED = 2
    """A 4xx. The engine may only dislike the probe."""
    BUSY = 3
    FAILED = 4
    PASSED = 5


_NEVER_PROBED = LONG_AGO, Outcome.UNKNOWN


class Result(NamedTuple):
    outcome: Outcome
    detail: str = ""
    """What the endpoint did, as the end of a sentence."""


Send = Callable[[Endpoint, Endpoint | None], Coroutine[Any, Any, Result]]
"""Sends one probe, whole or split with a partner."""


class TokenProber:
    """Sends one pool's probes. Those who ask for a probe while it is on its way share it."""

    def __init__(self, roster: Roster, access: Access, on_result: Callable[[Endpoint, Result], None]) -> None:
        self.send: Send | None = None
        """Set once the pool serves requests. Until then no endpoint can be in doubt."""
        self._roster = roster
        self._endpoints = roster.endpoints
        self._handshake = roster.handshake
        self._access = access
        self._on_result = on_result
        self._rest_s = roster.settings.hang_timeout_s * _REST_IN_HANG_TIMEOUTS
        self._sent: dict[tuple[Endpoint, Endpoint | None], asyncio.Task[Result]] = {}
        self._last: WeakKeyDictionary[Endpoint, tuple[float, Outcome]] = WeakKeyDictionary()
        self._partners: dict[tuple[Role, str], list[Endpoint]] = {}
        self._partners_chosen_at = LONG_AGO

    def probe_if_rested(self, endpoint: Endpoint, now: float) -> bool:
        if rested := now - self._last.get(endpoint, _NEVER_PROBED)[0] >= self._rest_s:
            self._probe(endpoint, None)
        return rested

    def has_just_passed(self, endpoint: Endpoint) -> bool:
        at, outcome = self._last.get(endpoint, _NEVER_PROBED)
        return outcome is Outcome.PASSED and monotonic() - at < self._rest_s

    async def outcome(self, endpoint: Endpoint, partner: Endpoint | None, wait_s: float | None) -> Outcome:
        """With `partner`, the probe tests the transfer between the two as well."""
        task = self._probe(endpoint, None if self._handshake.uses_slots else partner)
        await asyncio.wait([task], timeout=wait_s)
        return task.result().outcome if task.done() and not task.cancelled() else Outcome.TIMED_OUT

    def partners(self, endpoint: Endpoint) -> list[Endpoint]:
        """For a probe that must be split: an endpoint on each of the servers that last showed progress."""
        if self._handshake.serves_whole:
            return []
        if monotonic() - self._partners_chosen_at > self._rest_s / 2:  # A whole fleet may ask at once.
            self._partners, self._partners_chosen_at = {}, monotonic()
        if (key := (endpoint.role, endpoint.pairing)) not in self._partners:
            others = [
                each
                for each in self._endpoints.values()
                if each.role is not endpoint.role
                and each.pairing == endpoint.pairing
                and each.server.health.state is State.UP
                and each.server.versions.paused_since is None
            ]
            best = {each.server: each for each in sorted(others, key=_promise)}
            self._partners[key] = heapq.nlargest(_MOST_PARTNERS, best.values(), key=_promise)
        return self._partners[key]

    def _probe(self, endpoint: Endpoint, partner: Endpoint | None) -> asyncio.Task[Result]:
        if (key := (endpoint, partner)) not in self._sent:
            self._sent[key] = self._access.tasks.spawn(self._run(*key), f"token {endpoint.name}")
        return self._sent[key]

    async def _run(self, endpoint: Endpoint, partner: Endpoint | None) -> Result:
        try:
            await self._access.take_turn()
            wait_s = self._roster.settings.hang_timeout_s * _WAIT_IN_HANG_TIMEOUTS
            alone = [None] if self._handshake.serves_whole else []
            partners = [partner] if partner else self.partners(endpoint) or alone
            assert self.send is not None
            result = await _probe_with(self.send, endpoint, partners, wait_s)
        finally:
            del self._sent[endpoint, partner]
        if partner is None:
            self._last[endpoint] = monotonic(), result.outcome
        # If the probe of one pair fails, that does not say which of the two is at fault.
        is_conclusive = partner is None or result.outcome is Outcome.PASSED
        if is_conclusive and self._endpoints.get(endpoint.name) is endpoint:
            self._on_result(endpoint, result)
        return result


def _promise(endpoint: Endpoint) -> tuple[bool, float]:
    return endpoint.health.in_service, endpoint.progress.made_at


async def _probe_with(
    send: Send, endpoint: Endpoint, partners: Sequence[Endpoint | None], timeout_s: float
) -> Result:
    """With each partner at once. One success is enough, so that a sick one cannot make it look sick."""
    results = [Result(Outcome.UNKNOWN)]
    try:
        async with asyncio.timeout(timeout_s), asyncio.TaskGroup() as group:
            tries = [group.create_task(send(endpoint, partner)) for partner in partners]
            for first in asyncio.as_completed(tries):
                results.append(await first)
                if results[-1].outcome is Outcome.PASSED:
                    break
            for each in tries:
                each.cancel()
    except TimeoutError:
        results.append(Result(Outcome.TIMED_OUT, "got no answer"))
    return max(results)
