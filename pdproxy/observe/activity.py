"""What this process remembers of its requests. Every part of it has a fixed size."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice

from msgspec import Struct
from msgspec.structs import replace

from pdproxy.flow.record import AccessRecord
from pdproxy.observe.rows import Row, make_row
from pdproxy.observe.search import Search, is_troubled
from pdproxy.observe.tally import Tally
from pdproxy.observe.timeline import STEP_S, Step, Steps, step_at, without_old

KEPT_REQUESTS = 5000
KEPT_TROUBLED = 1000
"""Errors and retries are also kept apart, or a busy replica would forget them before anybody looked."""
_HANDED_OVER = 2000
_SEARCHED_PER_TURN = 500
_NOT_TRAFFIC = ("/v1/models", "other")


class Found(Struct):
    rows: list[Row]
    matches: int
    searched: int
    complete_for_s: float | None
    """Every request that ended this recently was searched. None if nothing has been forgotten yet."""


class Handover(Struct, tag="handover"):
    """What a replica that is shutting down leaves with another, so that its requests can still be found."""

    now: float
    steps: dict[str, Steps]
    rows: list[Row]


class Activity:
    def __init__(self, process_id: str, open_records: Callable[[], Iterable[AccessRecord]]) -> None:
        """`open_records` makes a record for each open request as it is iterated, oldest first."""
        self.name = ""
        self._id = process_id
        self._open_records = open_records
        self._latest: deque[AccessRecord] = deque(maxlen=KEPT_REQUESTS)
        self._troubled: deque[AccessRecord] = deque(maxlen=KEPT_TROUBLED)
        self._steps: Steps = {}
        self._step: Step = {}
        self._step_number = 0
        self._inherited_steps: dict[str, Steps] = {}
        self._inherited: list[tuple[float, Row]] = []
        """The requests of replicas that have shut down, each with the time of its end, newest first."""

    def observe(self, record: AccessRecord) -> None:
        if is_troubled(record):
            self._troubled.append(record)
        if record.route in _NOT_TRAFFIC:
            return
        self._latest.append(record)
        if (number := step_at(time.time())) != self._step_number:
            self._steps = without_old(self._steps, number)
            self._step_number, self._step = number, self._steps.setdefault(number, {})
        if (tally := self._step.get(record.pool)) is None:
            tally = self._step[record.pool] = Tally()
        tally.count(record)

    def steps(self, known: dict[str, int], their_now: float) -> dict[str, Steps]:
        """The steps that the asker lacks, by the process that counted them, and numbered by its clock."""
        now = time.time()
        return {
            origin: {
                number: step
                for number, step in _shifted(without_old(steps, step_at(now)), their_now - now).items()
                if number >= known.get(origin, 0)
            }
            for origin, steps in {self._id: self._steps, **self._inherited_steps}.items()
        }

    def latest(self, limit: int) -> list[Row]:
        return self._newest(self._latest, self._inherited, limit)

    def troubled(self, limit: int) -> list[Row]:
        return self._newest(self._troubled, (each for each in self._inherited if is_troubled(each[1])), limit)

    def longest_open(self, limit: int) -> list[Row]:
        return [make_row(record, self.name, 0.0) for record in islice(self._open_records(), limit)]

    async def find(self, search: Search, limit: int) -> Found:
        """It gives other tasks a turn as it goes."""
        now, full = time.monotonic(), len(self._latest) == KEPT_REQUESTS
        complete_for_s = now - self._latest[0].ended_at if full else None
        kept = {id(each): each for each in chain(self._troubled, self._latest)}.values()
        ended_at = {id(row): at for at, row in self._inherited}
        requests = chain[AccessRecord | Row](self._open_records(), kept, [row for _, row in self._inherited])
        found, searched = [], 0
        for searched, request in enumerate(requests, 1):
            if search.matches(request):
                at = ended_at[id(request)] if isinstance(request, Row) else request.ended_at
                found.append((search.is_exact(request), at, request))
            if searched % _SEARCHED_PER_TURN == 0:
                await asyncio.sleep(0)
        found.sort(key=lambda each: each[:2], reverse=True)
        rows = [self._row(request, at, now) for _, at, request in found[:limit]]
        return Found(rows, len(found), searched, complete_for_s)

    def hand_over(self) -> Handover:
        rows = self.latest(_HANDED_OVER)
        listed = {row.key for row in rows}
        rows += (row for row in self.troubled(KEPT_TROUBLED) if row.key not in listed)
        return Handover(time.time(), self.steps({}, time.time()), rows)

    def inherit(self, handover: Handover) -> None:
        now, wall_now = time.monotonic(), time.time()
        theirs = {origin: _shifted(each, wall_now - handover.now) for origin, each in handover.steps.items()}
        self._inherited_steps = {
            origin: recent
            for origin, steps in (self._inherited_steps | theirs).items()
            if (recent := without_old(steps, step_at(wall_now)))
        }
        rows = self._inherited + [(now - row.age_s, row) for row in handover.rows]
        self._inherited = sorted(rows, key=lambda each: each[0], reverse=True)[:KEPT_REQUESTS]

    def _newest(
        self, own: deque[AccessRecord], inherited: Iterable[tuple[float, Row]], limit: int
    ) -> list[Row]:
        now = time.monotonic()
        both: list[tuple[float, AccessRecord | Row]] = [*islice(inherited, limit)]
        both += ((record.ended_at, record) for record in islice(reversed(own), limit))
        both.sort(key=lambda each: each[0], reverse=True)
        return [self._row(request, at, now) for at, request in both[:limit]]

    def _row(self, request: AccessRecord | Row, ended_at: float, now: float) -> Row:
        if isinstance(request, Row):
            return replace(request, age_s=now - ended_at)
        return make_row(request, self.name, now)


def _shifted(steps: Steps, seconds: float) -> Steps:
    """The steps as a clock that is this far ahead numbers them. A few seconds are a message's delay."""
    shift = int(seconds / STEP_S)
    return {number + shift: step for number, step in steps.items()}
