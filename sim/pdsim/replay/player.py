"""Plays a workload's users against a router, and times each request as its client would."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

import aiohttp
import orjson

from pdsim.model.flight import Flight
from pdsim.replay.bodies import chat_body
from pdsim.workloads import Turn

GRACE_S = 600.0
"""A counted request still open this long after the end counts as a miss."""
_TICK_S = 0.02


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    headers: dict[str, str]
    session_headers: tuple[str, ...]


class Failed(Exception):
    """A request got no whole answer. The message is general, so that failures can be tallied."""


class Refused(Failed):
    """The router asks the client to send the request again later."""

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Player:
    """All times are the workload's: wall-clock seconds multiplied by `speed`."""

    def __init__(self, client: aiohttp.ClientSession, target: Target, speed: float, retries: int = 0) -> None:
        self.retries = retries
        self.client = client
        self.target = target
        self.speed = speed
        self.flights: list[Flight] = []
        self.failures: Counter[str] = Counter()
        self.lags_s: list[float] = []
        """How late this process's own timers ran. It adds to every time that is measured."""
        self._started_at = monotonic()
        self._next_user_at = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def now(self) -> float:
        return (monotonic() - self._started_at) * self.speed

    async def play(self, users: Iterator[Iterator[Turn]], start_s: float, end_s: float) -> list[Flight]:
        """The requests that were sent between the two times."""
        self._started_at = monotonic()
        async with asyncio.TaskGroup() as group:
            self._own(group.create_task(self._admit(group, users)))
            while min(self.now, self._next_user_at) < end_s:
                await self._tick()
            counted = unfinished = [flight for flight in self.flights if start_s <= flight.arrived_at < end_s]
            # Traffic goes on meanwhile, or the last requests would have the fleet to themselves.
            while unfinished and self.now < end_s + GRACE_S:
                await self._tick()
                unfinished = [f for f in unfinished if not f.ended]
            for task in self._tasks:
                task.cancel()
        return counted

    def _own(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _tick(self) -> None:
        due = self.now + _TICK_S * self.speed
        await asyncio.sleep(_TICK_S)
        self.lags_s.append(max(0, self.now - due))

    async def _admit(self, group: asyncio.TaskGroup, users: Iterator[Iterator[Turn]]) -> None:
        for user in users:
            first = next(user)
            self._next_user_at = first.think_s
            await asyncio.sleep(max(0, first.think_s - self.now) / self.speed)
            # Timed from when it was due, so that a late client cannot flatter the router.
            flight = self._arrive(first, min(first.think_s, self.now))
            self._own(group.create_task(self._user(flight, user)))
        self._next_user_at = math.inf

    def _arrive(self, turn: Turn, at_s: float) -> Flight:
        self.flights.append(Flight(turn.request, at_s, turn.request.session or len(self.flights)))
        return self.flights[-1]

    async def _user(self, first: Flight, rest: Iterator[Turn]) -> None:
        await self._turn(first)
        await self._converse(rest)

    async def _converse(self, turns: Iterable[Turn]) -> None:
        for turn in turns:
            await asyncio.sleep(turn.think_s / self.speed)
            await self._turn(self._arrive(turn, self.now))

    async def _turn(self, flight: Flight) -> None:
        """Send a request, again if it is refused, and then play the sub-agents that its answer starts."""
        while True:
            try:
                await self._send(flight)
            except Refused as refusal:
                flight.refusals += 1
                if flight.refusals <= self.retries:
                    await asyncio.sleep(refusal.retry_after_s)
                    continue
                self._fail(flight, str(refusal))
            except Failed as problem:
                self._fail(flight, str(problem))
            except (aiohttp.ClientError, ValueError) as problem:
                self._fail(flight, type(problem).__name__)
            break
        flight.end(self.now)
        async with asyncio.TaskGroup() as group:
            for turns in flight.request.sub_agents:
                group.create_task(self._converse(turns))

    def _fail(self, flight: Flight, cause: str) -> None:
        self.failures[cause] += 1
        flight.refused, flight.ttft_s = True, math.inf

    async def _send(self, flight: Flight) -> None:
        request = flight.request
        body = chat_body(request, self.target.model, unique=f"sent at {flight.arrived_at}")
        session = dict.fromkeys(self.target.session_headers, request.session) if request.session else {}
        headers = {"content-type": "application/json"} | self.target.headers | session
        url = f"{self.target.url}/v1/chat/completions"
        async with self.client.post(url, data=body, headers=headers) as response:
            if response.status in (429, 503):
                wait = response.headers.get("retry-after", "")
                raise Refused(f"status {response.status}", int(wait) if wait.isdecimal() else 1)
            if response.status != 200:
                raise Failed(f"status {response.status}")
            await self._read(response, flight)

    async def _read(self, response: aiohttp.ClientResponse, flight: Flight) -> None:
        usage: dict[str, Any] = {}
        finished, last_token_at = False, math.inf
        async for line in response.content:
            if not line.startswith(b"data:") or b"[DONE]" in line[:13]:
                continue
            event = orjson.loads(line[5:])
            if "error" in event:
                if flight.ttft_s == math.inf:  # This is how a refusal comes once keep-alives have been sent.
                    raise Refused("an error event", 1)
                raise Failed("an error event")
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                finished |= choice.get("finish_reason") in ("length", "stop")
                if finished or _has_token(choice):
                    now = self.now
                    flight.ttft_s = min(flight.ttft_s, now - flight.arrived_at)
                    flight.longest_gap_s, last_token_at = max(flight.longest_gap_s, now - last_token_at), now
        if not finished:
            raise Failed("a stream without a finish")
        # The engine's own counts, which differ from the workload's when its tokenizer is real.
        prompt = usage.get("prompt_tokens") or flight.request.input_tokens
        output = usage.get("completion_tokens") or flight.request.output_tokens
        flight.request = flight.request._replace(input_tokens=prompt, output_tokens=output)
        flight.computed_tokens = prompt - (
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        )


def _has_token(choice: dict[str, Any]) -> bool:
    return any(value for key, value in (choice.get("delta") or {}).items() if key != "role")
