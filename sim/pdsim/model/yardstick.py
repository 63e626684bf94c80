"""The smallest policy that gets most of pdproxy's gain. Whatever pdproxy adds has to beat it.

A session stays on its endpoint. Short work is sent at once. Long work goes in slices, one at a time on each
endpoint, the least remaining work first, and ten seconds of waiting count as one second less work.
Like the rivals, it sees the caches perfectly and knows when a session ends.
"""

from collections import defaultdict
from dataclasses import dataclass

from pdsim.model.engine import Stream
from pdsim.model.flight import Flight
from pdsim.model.legs import send_slice, send_split
from pdsim.model.rivals import Rival, Seen
from pdsim.model.scenario import Scenario

_AGEING = 0.1
_SESSION_TOKENS = 20_000  # When a new session is placed, each live one counts as this much pending work.
_USUAL_STEP_TOKENS = 8192
_LOCKSTEP_STEPS = 3
_SHORT_SLICES = 1.5


@dataclass(slots=True, eq=False)
class _Job:
    flight: Flight
    prefill: Seen
    work: int
    left: int


class Yardstick(Rival):
    def __init__(self, scenario: Scenario, seed: int) -> None:
        super().__init__("sticky", scenario, seed)
        self._scenario = scenario
        self._waiting: defaultdict[Seen, list[_Job]] = defaultdict(list)
        self._running: dict[Seen, _Job] = {}

    def serve(self, flight: Flight) -> None:
        side, tokens = self._prefills, flight.request.input_tokens
        if not side.all:
            return super().serve(flight)

        def cost(each: Seen) -> float:
            return each.uncached - each.hit(flight) + _SESSION_TOKENS * each.sessions

        prefill = side.pinned(flight, lambda _: side.least(cost))
        work = tokens - prefill.hit(flight)
        job = _Job(flight, prefill, work, work)
        prefill.add(1, tokens, work)
        if self._scenario.long_prefill_tokens or self._is_short(job):
            return self._send(job)
        self._waiting[prefill].append(job)
        return self._go_on(prefill)

    def _slice_tokens(self, prefill: Seen) -> int:
        steps = _LOCKSTEP_STEPS if prefill.engine.hardware.ranks > 1 else 1
        return steps * (self._scenario.batch_tokens or _USUAL_STEP_TOKENS)

    def _is_short(self, job: _Job) -> bool:
        return job.left <= _SHORT_SLICES * self._slice_tokens(job.prefill)

    def _go_on(self, prefill: Seen) -> None:
        waiting, speed = self._waiting[prefill], prefill.engine.hardware.prefill_tokens_per_s
        if prefill in self._running or not waiting:
            return
        job = min(waiting, key=lambda each: each.left / speed + _AGEING * each.flight.arrived_at)
        self._running[prefill] = job
        if self._is_short(job):
            waiting.remove(job)
            self._send(job)
            return
        tokens, page, first = (
            job.flight.request.input_tokens,
            self._scenario.page_tokens,
            job.left == job.work,
        )
        end = (tokens - job.left + self._slice_tokens(prefill)) // page * page
        job.left = tokens - end
        end += self._scenario.drafts  # Or the slice would lose its last page.
        send_slice(prefill.engine, job.flight, end, lambda _: self._ended(job), first=first)

    def _ended(self, job: _Job) -> None:
        if self._running.get(job.prefill) is job:
            del self._running[job.prefill]
            self._go_on(job.prefill)

    def _send(self, job: _Job) -> None:
        decode, tokens = self._decodes.least_tokens(job.flight), job.flight.request.input_tokens

        def prefilled(_: int) -> None:
            job.prefill.add(-1, -tokens, -job.work)
            self._ended(job)

        decode.add(1, tokens, 0)
        stream = Stream(job.flight, lambda: None, lambda _: decode.add(-1, -tokens, 0))
        send_split(job.prefill.engine, decode.engine, stream, prefilled)
