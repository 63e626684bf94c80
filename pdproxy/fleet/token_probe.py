"""The one-token probe: a request that any working engine can answer, sent only to an endpoint in doubt."""

import asyncio
import heapq
from collections.abc import Callable, Sequence
from enum import IntEnum
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pdproxy.apis import APIS
from pdproxy.apis.answer import SHAPE_ERRORS, read_answer
from pdproxy.apis.body import Body
from pdproxy.apis.events import EngineError
from pdproxy.common.ids import random_id
from pdproxy.engines.base import Handshake, Leg, Request
from pdproxy.fleet.catalogue import base_models
from pdproxy.fleet.checking import Access
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.health import LONG_AGO, State
from pdproxy.fleet.roster import Roster
from pdproxy.routing.claims import Role
from pdproxy.upstream.exchange import Exchange

_WAIT_IN_HANG_TIMEOUTS = 2.0
_REST_IN_HANG_TIMEOUTS = 0.1
_MOST_PARTNERS = 3
_PROMPTS: dict[str, dict[str, Any]] = {
    # A base model has no chat template, and some servers have only chat.
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
}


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


class _Ended(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


class TokenProber:
    """Sends one pool's probes. Those who ask for a probe while it is on its way share it."""

    def __init__(self, roster: Roster, access: Access, on_result: Callable[[Endpoint, Result], None]) -> None:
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
            model = next(iter(base_models(endpoint.models) or self._roster.settings.models), "")
            wait_s = self._roster.settings.hang_timeout_s * _WAIT_IN_HANG_TIMEOUTS
            partners = [partner] if partner else self.partners(endpoint)
            result = await _probe_with(self._handshake, endpoint, partners, model, wait_s)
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
    handshake: Handshake, endpoint: Endpoint, partners: Sequence[Endpoint], model: str, timeout_s: float
) -> Result:
    """With `partners`, the probe is a split request with each of them at once. One success is enough, so
    that a sick partner cannot make this endpoint look sick."""
    results = [Result(Outcome.UNKNOWN)]
    alone: Sequence[Endpoint | None] = [None] if handshake.serves_whole else []
    try:
        async with asyncio.timeout(timeout_s), asyncio.TaskGroup() as group:
            tries = [
                group.create_task(_Probe(handshake, endpoint, partner).run(model))
                for partner in partners or alone
            ]
            for first in asyncio.as_completed(tries):
                results.append(await first)
                if results[-1].outcome is Outcome.PASSED:
                    break
            for each in tries:
                each.cancel()
    except TimeoutError:
        results.append(Result(Outcome.TIMED_OUT, "got no answer"))
    return max(results)


class _Probe:
    def __init__(self, handshake: Handshake, endpoint: Endpoint, partner: Endpoint | None) -> None:
        self._handshake = handshake
        self._endpoint = endpoint
        self._partner = partner
        self._sent: dict[Exchange, Endpoint] = {}
        self._done: asyncio.Queue[Exchange] = asyncio.Queue()

    async def run(self, model: str) -> Result:
        result = Result(Outcome.UNKNOWN)
        for path in (path for path in _PROMPTS if path in self._handshake.paths):
            body = Body({}).edited({"model": model, "max_tokens": 1, **_PROMPTS[path]})
            try:
                await self._carry_out(Request(APIS[path], body, random_id()))
                return Result(Outcome.PASSED)
            except _Ended as ended:
                result = ended.result
            except SHAPE_ERRORS:  # Prefill's answer is not what the handshake expects.
                return Result(Outcome.UNKNOWN)
            finally:
                for exchange in self._sent:
                    exchange.on_done = None
                    exchange.abort()
                self._done = asyncio.Queue()
            if result.outcome not in (Outcome.REFUSED, Outcome.UNKNOWN):
                break
        return result

    async def _carry_out(self, request: Request) -> None:
        handshake, endpoint, partner = self._handshake, self._endpoint, self._partner
        if partner is None:
            self._send(endpoint, handshake.whole_leg(request, endpoint.peer))
            await self._next_answer(request)
            return
        prefill, decode = (endpoint, partner) if endpoint.role is Role.PREFILL else (partner, endpoint)
        self._send(prefill, handshake.prefill_leg(request, prefill.peer, decode.peer))
        answer = None if handshake.concurrent else await self._next_answer(request)
        if not handshake.concurrent and handshake.final_answer(request, answer) is not None:
            leg = None
        else:
            leg = handshake.decode_leg(request, prefill.peer, decode.peer, answer)
        if leg is not None:
            self._send(decode, leg)
            for _ in range(2 if handshake.concurrent else 1):
                await self._next_answer(request)
        elif endpoint is decode:
            raise _Ended(Result(Outcome.UNKNOWN))

    def _send(self, endpoint: Endpoint, leg: Leg) -> None:
        exchange = endpoint.origin.post(leg.path, leg.headers, leg.body.parts(), fresh=True)
        exchange.on_done = lambda: self._done.put_nowait(exchange)
        self._sent[exchange] = endpoint

    async def _next_answer(self, request: Request) -> Any:
        exchange = await self._done.get()
        if exchange.error is not None:
            result = Result(Outcome.FAILED, "lost its connection")
        elif exchange.status != 200:
            result = Result(_by_status(exchange.status), f"got status {exchange.status}")
        else:
            try:
                return read_answer(request.api, exchange.body)[0]
            except EngineError:
                result = Result(Outcome.FAILED, "got status 200 with no answer in it")
        raise _Ended(result if self._sent[exchange] is self._endpoint else Result(Outcome.UNKNOWN))


def _by_status(status: int) -> Outcome:
    if status in (429, 503):
        return Outcome.BUSY
    return Outcome.REFUSED if 400 <= status < 500 or status == 501 else Outcome.FAILED
