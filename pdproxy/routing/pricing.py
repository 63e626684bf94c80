"""What it costs, in seconds, to compute a prompt on each endpoint: waiting, work and cache space."""

import math
from dataclasses import dataclass
from operator import attrgetter

from pdproxy.routing.claims import Role
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.fleet import Fleet
from pdproxy.routing.jobs import Job, Reason
from pdproxy.routing.line import Line
from pdproxy.routing.settings import RoutingSettings

WORK_PRICE = 4.0
EVICTION_PRICE = 8.0
EVICTION_GAPS = 2.5
AT_RISK = 0.5
STORE_LOAD_COST = 0.1
STALL_TOKENS = 40
STALL_PRICE = 0.1


@dataclass(slots=True)
class Quote:
    endpoint: Endpoint
    cached: int
    work: int
    ttft_s: float
    cost_s: float


@dataclass(slots=True)
class Choice:
    quotes: list[Quote]
    """Best first."""
    reason: Reason
    hits: dict[str, int]
    """Cached blocks by endpoint."""


class Pricing:
    def __init__(self, settings: RoutingSettings, fleet: Fleet, line: Line) -> None:
        self.settings = settings
        self.fleet = fleet
        self.mirror = fleet.mirror
        self.line = line

    def choose(self, job: Job, endpoints: list[Endpoint], now: float) -> Choice:
        hits = self.mirror.index.match(job.prompt.chain)
        stored = max(hits.values(), default=0) if self.settings.shared_store else 0
        quotes = [self.quote(job, each, hits.get(each.name, 0), stored, now) for each in endpoints]
        quotes.sort(key=attrgetter("cost_s"))
        best, reason = quotes[0], Reason.LOAD
        role = best.endpoint.target.role
        pin = self.mirror.pins.get(role, job.session) if job.session is not None else None
        pinned = next((quote for quote in quotes if quote.endpoint.name == pin), None) if pin else None
        if pinned and (pinned is best or self.is_safe(job, pinned, best, now)):
            quotes, best, reason = [pinned], pinned, Reason.SESSION
        elif pinned or best.cached < max(quote.cached for quote in quotes) / 2:
            reason = Reason.SPILL
        elif best.cached > min(quote.cached for quote in quotes):
            reason = Reason.CACHE
        if job.split and self.settings.disaggregate == "auto" and not job.warmed:
            local = self._local(job, hits, now)
            if local and local.cost_s < best.cost_s:
                return Choice([local], Reason.LOCAL, hits)
        return Choice(quotes, reason, hits)

    def is_safe(self, job: Job, pinned: Quote, best: Quote, now: float) -> bool:
        """Whether a session can stay where it is without putting its target at risk."""
        return job.waited_s(now) + pinned.ttft_s <= AT_RISK * self.settings.ttft_target

    def quote(self, job: Job, endpoint: Endpoint, blocks: int, stored: int, now: float) -> Quote:
        prompt, speed = job.prompt, endpoint.tokens_per_s
        cached = prompt.tokens_in(blocks) if endpoint.target.caches else 0
        if job.warmed and job.warmed[0] == endpoint.name:
            cached = max(cached, job.warmed[1])
        work = fresh = max(1, prompt.tokens - cached)
        if stored > blocks:
            loaded = max(0, prompt.tokens_in(stored) - cached)
            work, cached = max(1, work - round(loaded * (1 - STORE_LOAD_COST))), cached + loaded
        work_s = work / speed
        wait_s = endpoint.backlog_s(now) + endpoint.overdue_s(now)
        for waiting in (self.line.lanes.get(endpoint.name), self.mirror.waiting_elsewhere.get(endpoint.name)):
            if waiting:  # of two jobs, the shorter goes first and delays the other
                wait_s += min(waiting.work, waiting.requests * work) / speed
        cost_s = wait_s + work_s * WORK_PRICE
        if not self.settings.shared_store:
            cost_s += work_s * EVICTION_PRICE * self._pressure(endpoint, fresh, now)
        if endpoint.target.role is Role.DECODE:
            cost_s += STALL_PRICE * endpoint.load.requests * work_s
        return Quote(endpoint, cached, work, wait_s + work_s, cost_s / endpoint.weight)

    def _pressure(self, endpoint: Endpoint, tokens: int, now: float) -> float:
        """From 0 to 1: how likely it is that what new tokens push out would have been used again."""
        cache, gap_s = endpoint.cache, self.mirror.index.reuse_gap_s
        if not cache.held:
            return 0.0
        if not gap_s or cache.capacity_tokens == math.inf:
            return 0.1 * cache.tokens / (cache.tokens + 1e6)
        age_s = (now - next(iter(cache.held)).used_at) * max(
            1.0, cache.capacity_tokens / max(1, cache.tokens)
        )
        return math.exp(-age_s / (EVICTION_GAPS * gap_s))

    def _local(self, job: Job, hits: dict[str, int], now: float) -> Quote | None:
        """The best decode endpoint that can compute the prompt and keep its streams in target."""
        target_s = self.settings.tpot_target
        quotes = [
            self.quote(job, each, hits[each.name], 0, now)
            for each in self.fleet.wholes(job)
            if each.name in hits and each.tpot_s < 0.8 * target_s and each.fits(job.prompt.tokens)
        ]
        short = [quote for quote in quotes if quote.ttft_s <= STALL_TOKENS * target_s]
        return min(short, key=attrgetter("cost_s"), default=None)
