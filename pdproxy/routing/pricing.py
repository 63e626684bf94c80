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

WAIT_PRICE = 3.0
IN_TIME = 0.9
MISS_PRICE = 3.0
HARM = 2.0
FILL_PRICE = 0.05
WORK_PRICE = 4.0
EVICTION_PRICE = 8.0
EVICTION_GAPS = 3.5
AT_RISK = 0.6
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
        pin = None if job.session is None else self.mirror.pins.get(endpoints[0].target.role, job.session)
        home = self.fleet.endpoints.get(job.warmed[0] if job.warmed else pin or "")
        quotes = (
            [self.quote(job, home, hits.get(home.name, 0), stored, now)] if home in endpoints and home else []
        )
        if quotes and (job.warmed or self.is_safe(job, quotes[0], now)):
            reason = Reason.SESSION if home and home.name == pin else Reason.CACHE
        else:
            quotes = [self.quote(job, each, hits.get(each.name, 0), stored, now) for each in endpoints]
            quotes.sort(key=attrgetter("cost_s"))
            reason = _reason(quotes, pin if home else None)
        best = quotes[0]
        if job.split and self.settings.disaggregate == "auto" and not job.warmed:
            local = self._local(job, hits, now)
            if local and local.cost_s < best.cost_s:
                return Choice([local], Reason.LOCAL, hits)
        return Choice(quotes, reason, hits)

    def is_safe(self, job: Job, pinned: Quote, now: float) -> bool:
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
        coming = endpoint.load.work
        for waiting in (self.line.lanes.get(endpoint.name), self.mirror.waiting_elsewhere.get(endpoint.name)):
            if waiting:  # of two jobs, the shorter goes first and delays the other
                coming += waiting.work
                wait_s += min(waiting.work, waiting.requests * work) / speed
        ttft_s = wait_s + work_s
        cost_s = WAIT_PRICE * wait_s + WORK_PRICE * work_s
        if not self.settings.shared_store:
            cost_s += EVICTION_PRICE * self._evicted(endpoint, coming, fresh, now) / speed
        if job.waited_s(now) + ttft_s > IN_TIME * self.settings.ttft_target:
            cost_s += MISS_PRICE * self.settings.ttft_target
        if endpoint.target.role is Role.DECODE:
            cost_s += STALL_PRICE * endpoint.load.requests * work_s
        return Quote(endpoint, cached, work, ttft_s, cost_s / endpoint.weight)

    def _evicted(self, endpoint: Endpoint, coming: int, fresh: int, now: float) -> float:
        """The worth, in tokens to recompute, of what `fresh` new tokens push out after the `coming` ones.

        Old tokens are worth less. Those whose loss takes their next turn past the target are worth more.
        """
        cache = endpoint.cache
        if not endpoint.target.caches:
            return 0.0
        start = cache.tokens + coming - cache.capacity_tokens
        if start + fresh <= 0 or not (gap_s := self.mirror.index.reuse_gap_s):
            used = cache.tokens + coming
            return FILL_PRICE * fresh * used / min(cache.capacity_tokens, used + 1e6)
        in_time = IN_TIME * self.settings.ttft_target * endpoint.tokens_per_s
        worth, end = FILL_PRICE * fresh, start + fresh
        for span in cache.held:
            low, high = max(0.0, start), min(span.tokens, end)
            if low < high:
                harm = min(1.0, high / in_time) ** 3 - min(1.0, low / in_time) ** 3
                worth += (high - low + HARM * in_time * harm) * math.exp(
                    (span.used_at - now) / (EVICTION_GAPS * gap_s)
                )
            start, end = start - span.tokens, end - span.tokens
            if end <= 0:
                break
        return worth + max(0.0, end - max(0.0, start))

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


def _reason(quotes: list[Quote], pin: str | None) -> Reason:
    best = quotes[0]
    if pin is not None:
        return Reason.SESSION if best.endpoint.name == pin else Reason.SPILL
    if best.cached < max(quote.cached for quote in quotes) / 2:
        return Reason.SPILL
    return Reason.CACHE if best.cached > min(quote.cached for quote in quotes) else Reason.LOAD
