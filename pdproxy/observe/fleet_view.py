"""The whole fleet's traffic and requests. Without Redis, this replica is the whole fleet."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from time import monotonic
from typing import Any, NamedTuple

from msgspec.structs import replace

from pdproxy.common.repeat import repeat
from pdproxy.common.tasks import Tasks
from pdproxy.flow.context import RequestContext
from pdproxy.flow.ending import build_record
from pdproxy.ledger.guard import Guard, RedisAway
from pdproxy.ledger.side_loop import SideLoop
from pdproxy.ledger.store import Ledgers
from pdproxy.observe.activity import Activity
from pdproxy.observe.redis_record import REPORT_EVERY_S, RedisRecord
from pdproxy.observe.reports import Replica, Report, Request
from pdproxy.observe.rows import REPLICA_SILENT, Row, make_row
from pdproxy.observe.search import Search
from pdproxy.observe.sides import compare
from pdproxy.observe.timeline import KEPT_S
from pdproxy.observe.verdict import Coverage, find_problems, verdict
from pdproxy.observe.waits import sent_so_far

SHOWN_REQUESTS = 100
_TIMEOUT_S = 4.0
"""For a read or a write of the record. It is under the page's and the commands' own timeouts."""
_SEARCHED_PER_TURN = 500
_JUDGE_EVERY_S = 2.0
_GAP_S = 10.0
"""A problem that is back within this time has never been away."""


class _Fleet(NamedTuple):
    replicas: list[Replica]
    coverage: Coverage
    open: list[Request]
    cut_off: list[Request]
    """Those that were open when their replica fell silent."""


class FleetView:
    def __init__(
        self,
        ledgers: Ledgers,
        activity: Activity,
        state: Callable[[], dict[str, Any]],
        condition: Callable[[str], Replica],
        open_requests: Callable[[], Iterable[RequestContext]],
    ) -> None:
        """`condition` describes this replica under a name. `open_requests` begins with the oldest."""
        self.activity = activity
        self._ledgers = ledgers
        self._state = state
        self._condition = condition
        self._open_requests = open_requests
        self._record = RedisRecord(ledgers, self.activity.streams) if ledgers.client is not None else None
        self._writing = SideLoop("fleet view", self._write, timeout_s=_TIMEOUT_S)
        self._judging = Tasks()
        self._problems: dict[str, tuple[float, float]] = {}
        """When this replica first and last saw each, whether or not anybody looked."""
        self._leaving = False
        self._reading = Guard(_TIMEOUT_S)
        self._few_searches = asyncio.Semaphore(2)

    def start(self, name: str) -> None:
        self.activity.name = name
        self._writing.start(REPORT_EVERY_S)
        self._judging.keep_running(lambda: repeat(self._judge, _JUDGE_EVERY_S), "headline")

    async def close(self) -> None:
        """Write the last requests, and leave the list of replicas."""
        await self._judging.close()
        await self._writing.close()
        self._leaving = True
        if self.activity.name and not self._writing.failing:
            await self._writing.exchange()

    async def overview(self) -> dict[str, Any]:
        """The answer to /admin/activity."""
        fleet, activity = await self._read(searching=False), self.activity
        self._close_counts()
        now, timeline, state = monotonic(), activity.timeline, self._state()
        heard = [replica for replica in fleet.replicas if replica.silent_s is None]
        troubled = activity.troubled.newest(SHOWN_REQUESTS) + fleet.cut_off
        uptime_s = max(replica.uptime_s for replica in heard)
        unchanged_s = state["old_router"]["pool_percent_for_s"] if state["old_router"] else KEPT_S
        compared_s = min(KEPT_S, uptime_s, unchanged_s)
        return {
            **verdict(find_problems(state, fleet.replicas, fleet.coverage, timeline), heard),
            **timeline.describe(now, uptime_s),
            "comparison": compare(state, activity.sides.last(compared_s, now), max(1.0, compared_s)),
            "coverage": fleet.coverage,
            "replica": activity.name,
            "replicas": fleet.replicas,
            "open_requests": sum(replica.open_requests for replica in heard),
            "open": _rows(sorted(fleet.open, key=lambda each: each.record.arrived_at + each.clock_s)),
            "requests": _rows(activity.latest.newest(SHOWN_REQUESTS)),
            "troubled": _rows(sorted(troubled, key=lambda each: -each.ended_at)),
        }

    async def find(self, search: Search) -> dict[str, Any]:
        """The answer to /admin/requests. It gives other tasks a turn as it goes."""
        async with self._few_searches:
            fleet, activity = await self._read(searching=True), self.activity
            complete_since = activity.latest.complete_since()
            # A request can be in several of these lists. The later ones know more of it.
            listed = [*chain(fleet.cut_off, fleet.open, activity.troubled, activity.latest)]
            requests: dict[object, Request | None] = {}
            for number, each in enumerate(listed, 1):
                key = each.replica, each.record.id, each.record.arrived_at
                requests[key] = each if search.matches(each.record) else None
                if number % _SEARCHED_PER_TURN == 0:
                    await asyncio.sleep(0)
        found = [each for each in requests.values() if each is not None]
        found.sort(key=lambda each: (search.is_exact(each.record), each.ended_at), reverse=True)
        return {
            "requests": _rows(found),
            "matches": len(found),
            "searched": len(requests),
            "complete_for_s": None if complete_since is None else monotonic() - complete_since,
            "coverage": fleet.coverage,
        }

    async def _judge(self) -> None:
        """Keep the age of each problem that this replica can see by itself."""
        now, replica = monotonic(), self._condition(self.activity.name)
        coverage = Coverage.of([replica], 1, self._writing.failing)
        seen = {key: times for key, times in self._problems.items() if now - times[1] < _GAP_S}
        for problem in find_problems(self._state(), [replica], coverage, self.activity.timeline):
            seen[problem.key] = seen.get(problem.key, (now - problem.for_s,))[0], now
        self._problems = seen

    def _close_counts(self) -> None:
        self.activity.close_counts(
            sum(sent_so_far(each) for each in self._open_requests() if not each.writer.answered)
        )

    async def _write(self) -> None:
        self._close_counts()
        if self._record is None:
            for stream in self.activity.streams:
                stream.unsent.clear()
            return
        await self._record.write(None if self._leaving else self._report)
        if self._ledgers.replicas > 1 and not self._reading.is_busy:
            await self._reading.call(partial(self._record.follow, self.activity.turns))

    def _report(self, most_open: int | None) -> Report:
        now, replica = monotonic(), self._condition(self.activity.name)
        replica.problems_for_s = {key: now - first for key, (first, _) in self._problems.items()}
        still_open = map(build_record, islice(self._open_requests(), most_open))
        return Report(replica, list(map(self.activity.request_of, still_open)))

    async def _read(self, *, searching: bool) -> _Fleet:
        asked_at, others, redis_away = monotonic(), [], self._record is not None
        if self._record is not None and not self._writing.failing:
            with suppress(RedisAway):
                others = await self._reading.call(partial(self._record.read, asked_at, searching=searching))
                redis_away = False
        reports = [self._report(None if searching else SHOWN_REQUESTS), *others]
        everyone = sorted((report.replica for report in reports), key=lambda replica: replica.name)
        replicas = [each for each in everyone if not _was_restarted(each, everyone)]
        fleet = _Fleet(replicas, Coverage.of(replicas, self._ledgers.replicas, redis_away), [], [])
        for replica, requests in reports:
            if replica.silent_s is None:
                fleet.open.extend(requests)
            else:
                fleet.cut_off.extend(
                    replace(each, record=replace(each.record, outcome=REPLICA_SILENT)) for each in requests
                )
        return fleet


def _was_restarted(replica: Replica, everyone: list[Replica]) -> bool:
    """Whether it is silent, and a process of the same name has been heard of since."""
    return any(
        other.name == replica.name and (other.silent_s or 0) < (replica.silent_s or 0) for other in everyone
    )


def _rows(requests: list[Request]) -> list[Row]:
    now = monotonic()
    return [make_row(each.record, each.replica, now - each.clock_s) for each in requests[:SHOWN_REQUESTS]]
