"""The one-token probe: a request that any working engine can answer, sent only to an endpoint in doubt."""

import asyncio
import os
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from pdproxy.apis import APIS
from pdproxy.apis.answer import SHAPE_ERRORS, read_answer
from pdproxy.apis.body import Body
from pdproxy.apis.events import EngineError
from pdproxy.engines.base import Handshake, Leg, Request
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.routing.claims import Role
from pdproxy.upstream.exchange import Exchange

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


class Result(NamedTuple):
    outcome: Outcome
    detail: str = ""
    """What the endpoint did, as the end of a sentence."""


class _Ended(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


async def probe(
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
                await self._carry_out(Request(APIS[path], body, os.urandom(16).hex()))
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
