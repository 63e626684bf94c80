"""The whole fleet's traffic and requests, put together from every replica's answers."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from msgspec import DecodeError, Struct, msgpack

from pdproxy.ledger.store import Ledgers
from pdproxy.observe.activity import Activity, Found, Handover
from pdproxy.observe.mailbox import Member
from pdproxy.observe.peers import Peers, Replies
from pdproxy.observe.rows import Row
from pdproxy.observe.search import Search
from pdproxy.observe.tally import total
from pdproxy.observe.timeline import FleetTimeline, Steps, step_at
from pdproxy.observe.verdict import Coverage, Replica, verdict

SHOWN_REQUESTS = 100
_LEAST_ROWS_EACH = 10


class _AskOverview(Struct, tag="overview"):
    now: float
    known_steps: dict[str, int]
    limit: int


class _AskSearch(Struct, tag="search"):
    search: Search
    limit: int


class _Overview(Struct):
    replica: Replica
    steps: dict[str, Steps]
    requests: list[Row]
    troubled: list[Row]
    open: list[Row]


Answer = TypeVar("Answer", _Overview, Found)
_QUESTIONS = msgpack.Decoder(_AskOverview | _AskSearch | Handover)


class FleetView:
    def __init__(self, activity: Activity, state: Callable[[], dict[str, Any]], ledgers: Ledgers) -> None:
        self._activity = activity
        self._state = state
        self._ledgers = ledgers
        self._peers: Peers | None = None
        self._timeline = FleetTimeline()
        self._started_at = time.monotonic()
        self._last_overview: tuple[float, dict[str, Any]] = (0.0, {})
        self._one_overview = asyncio.Lock()
        self._few_searches = asyncio.Semaphore(2)

    async def start(self, me: Member, folder: Path | None) -> None:
        """Join the fleet. Call it once the replica listens, since its name holds its port."""
        self._activity.name = me.name
        self._peers = Peers(me, self._ledgers, folder, self._answer)
        await self._peers.start()

    async def close(self) -> None:
        if self._peers is not None:
            await self._peers.close(lambda: msgpack.encode(self._activity.hand_over()))

    async def overview(self) -> dict[str, Any]:
        """The answer to /admin/activity. Callers that arrive during one round share the next."""
        asked_at = time.monotonic()
        async with self._one_overview:
            if self._last_overview[0] <= asked_at:
                self._last_overview = time.monotonic(), await self._gather_overview()
            return self._last_overview[1]

    async def find(self, search: Search) -> dict[str, Any]:
        """The answer to /admin/requests."""
        # One replica usually holds all of a session's requests, so it may send a full list.
        limit = SHOWN_REQUESTS if search.id or search.session else self._rows_each()
        async with self._few_searches:
            answers, coverage = await self._ask(_AskSearch(search, limit), Found)
        rows = [row for answer in answers for row in answer.rows]
        rows.sort(key=lambda row: (not search.is_exact(row), row.age_s, row.duration_s))
        spans = [answer.complete_for_s for answer in answers if answer.complete_for_s is not None]
        return {
            "requests": rows[:SHOWN_REQUESTS],
            "matches": sum(answer.matches for answer in answers),
            "searched": sum(answer.searched for answer in answers),
            "complete_for_s": min(spans, default=None),
            "coverage": coverage,
        }

    async def _gather_overview(self) -> dict[str, Any]:
        now = time.time()
        question = _AskOverview(now, self._timeline.newest_known(), self._rows_each())
        answers, coverage = await self._ask(question, _Overview)
        news = {origin: steps for answer in answers for origin, steps in answer.steps.items()}
        await self._timeline.update(news, step_at(now))
        replicas = sorted((answer.replica for answer in answers), key=lambda replica: replica.name)

        def first(rows: Callable[[_Overview], list[Row]], key: Callable[[Row], float]) -> list[Row]:
            return sorted((row for answer in answers for row in rows(answer)), key=key)[:SHOWN_REQUESTS]

        return {
            **verdict(self._state(), replicas, coverage, total(self._timeline.lately(now).values())),
            **self._timeline.describe(now, max(replica.uptime_s for replica in replicas)),
            "coverage": coverage,
            "replica": self._activity.name,
            "replicas": replicas,
            "open_requests": sum(replica.open_requests for replica in replicas),
            "open": first(lambda answer: answer.open, lambda row: -row.duration_s),
            "requests": first(lambda answer: answer.requests, lambda row: row.age_s),
            "troubled": first(lambda answer: answer.troubled, lambda row: row.age_s),
        }

    def _rows_each(self) -> int:
        """Twice a fair share of the rows that are shown, so that the work does not grow with the fleet."""
        return min(SHOWN_REQUESTS, max(_LEAST_ROWS_EACH, 2 * SHOWN_REQUESTS // self._ledgers.replicas))

    async def _ask(self, question: Struct, kind: type[Answer]) -> tuple[list[Answer], Coverage]:
        encoded = msgpack.encode(question)
        replies: Replies = await self._peers.ask(encoded) if self._peers else Replies()
        answers = []
        for body in (await self._answer(encoded), *replies.bodies.values()):
            try:
                answers.append(msgpack.decode(body, type=kind))
            except DecodeError:
                replies.silent.append("a replica of another version")
            await asyncio.sleep(0)
        expected = max(len(answers) + len(replies.silent), self._ledgers.replicas)
        return answers, Coverage.of(len(answers), expected, sorted(replies.silent), replies.redis_away)

    async def _answer(self, encoded: bytes) -> bytes:
        question, activity = _QUESTIONS.decode(encoded), self._activity
        if isinstance(question, Handover):
            activity.inherit(question)
            return b""
        limit = min(question.limit, SHOWN_REQUESTS)
        if isinstance(question, _AskSearch):
            return msgpack.encode(await activity.find(question.search, limit))
        replica = Replica.of(activity.name, time.monotonic() - self._started_at, self._state())
        steps = activity.steps(question.known_steps, question.now)
        rows = activity.latest(limit), activity.troubled(limit), activity.longest_open(limit)
        return msgpack.encode(_Overview(replica, steps, *rows))
