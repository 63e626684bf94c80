"""What it costs, in seconds, to compute a prompt on each endpoint: waiting, work and cache space."""

import math
from operator import attrgetter

from msgspec import Struct

from pdproxy.routing.claims import Role
from pdproxy.routing.decode import AT_EASE
from pdproxy.routing.endpoint import Endpoint
from pdproxy.routing.fleet import Fleet
from pdproxy.routing.homes import stays_on_prefill
from pdproxy.routing.index import Cache
from pdproxy.routing.jobs import Job, Reason
from pdproxy.routing.line import Line
from pdproxy.routing.settings import RoutingSettings

# Prices of a second:
WAIT_PRICE = 3.0
WORK_PRICE = 4.0
EVICTION_PRICE = 8.0  # of recomputing what is pushed out
FILL_PRICE = 0.4  # of work on a cache of average fullness; it spreads prompts before anything is evicted
STALL_PRICE = 0.1  # of work on a decode endpoint, for each stream that it stalls

# In TTFT targets:
AT_RISK = 0.6  # the predicted TTFT from which a session may leave its endpoint
IN_TIME = 0.9  # the predicted TTFT from which a request is taken to miss; the handover needs the rest
STUCK = 0.25  # how overdue an endpoint may be before it is expected to take as long again
MISS_PRICE = 3.0
REQUEST_PRICE = 0.01  # of each request booked there, since tiny prompts cost more than their tokens
HARM = 2.0  # the work that it counts as, to evict so much of a prompt that its next turn misses

EVICTION_GAPS = 3.5  # cached tokens lose their worth over this many mean gaps between turns
STORE_LOAD_COST = 0.1  # of loading a token from a shared store, against computing it
HANDOVER_COST = 0.02  # of a second leg, for each token of the prompt, against computing it
STALL_TOKENS = 40  # a prefill on a decode endpoint may take as long as this many tokens are allowed
_MAX_VICTIMS = 6


class Quote(Struct):
    endpoint: Endpoint
    cached: int
    work: int
    ttft_s: float
    cost_s: float


class Choice(Struct):
    quotes: list[Quote]
    """Best first."""
    reason: Reason
    hits: dict[str, int]
    """Cached blocks by endpoint."""


class Ask(Struct):
    """A job, and what the index knows of its prompt."""

    job: Job
    hits: dict[str, int]
    longest_hit: int
    """In tokens."""
    sharers: int = 1
    """How many prompts continue from the longest hit, and so would gain from another copy of it."""
    mean_fill: float = 1.0


class Pricing:
    def __init__(self, settings: RoutingSettings, fleet: Fleet, line: Line) -> None:
        self.settings = settings
        self.fleet = fleet
        self.mirror = fleet.mirror
        self.line = line

    def ask(self, job: Job) -> Ask:
        index, chain = self.mirror.index, job.prompt.chain
        hits = index.match(chain)
        # A store still has what the endpoints have evicted.
        blocks = index.known_blocks(chain) if self.settings.shared_store else max(hits.values(), default=0)
        return Ask(job, hits, job.prompt.tokens_in(blocks))

    def choose(self, job: Job, endpoints: list[Endpoint], now: float) -> Choice:
        ask = self.ask(job)
        pin = None if job.session is None else self.mirror.pins.get(endpoints[0].spec.role, job.session)
        home = self.fleet.endpoints.get(job.warmed[0] if job.warmed else pin or "")
        quotes = [self.quote(ask, home, now)] if home and home in endpoints else []
        if quotes and (job.warmed or self.is_safe(job, quotes[0], now)):
            reason = Reason.SESSION if quotes[0].endpoint.name == pin else Reason.CACHE
        else:
            # A conversation forks too, when a turn is retried or edited, but seldom often at one place.
            ask.sharers = max(1, self.mirror.index.forks(job.prompt.chain) - 2)
            ask.mean_fill = sum(_fill(each.cache) for each in endpoints) / len(endpoints)
            quotes = sorted((self.quote(ask, each, now) for each in endpoints), key=attrgetter("cost_s"))
            reason = _reason(quotes, pin if home else None)
        if job.split and self.settings.disaggregate == "auto" and not job.warmed:
            local = self._local(ask, now)
            if local and self._beats_split(job, local, quotes[0], now):
                return Choice([local], Reason.LOCAL, ask.hits)
        return Choice(quotes, reason, ask.hits)

    def _beats_split(self, job: Job, local: Quote, split: Quote, now: float) -> bool:
        gap_s = self.mirror.index.reuse_gap_s or 0.0
        if self.is_safe(job, split, now) and stays_on_prefill(split.endpoint, local.endpoint, gap_s, now):
            return False
        handover_s = HANDOVER_COST * job.prompt.tokens / split.endpoint.tokens_per_s
        return local.cost_s < split.cost_s + WORK_PRICE * handover_s

    def is_safe(self, job: Job, pinned: Quote, now: float) -> bool:
        """Whether a session can stay where it is without putting its target at risk."""
        return job.waited_s(now) + pinned.ttft_s <= AT_RISK * self.settings.ttft_target

    def quote(self, ask: Ask, endpoint: Endpoint, now: float) -> Quote:
        job, name, speed = ask.job, endpoint.name, endpoint.tokens_per_s
        cached = job.prompt.tokens_in(ask.hits.get(name, 0))
        if job.warmed and job.warmed[0] == name:
            cached = max(cached, job.warmed[1])
        work, elsewhere = max(1, job.prompt.tokens - cached), max(0, ask.longest_hit - cached)
        local_by_auto = job.split and endpoint.spec.role is Role.DECODE
        stored = self.settings.shared_store and not local_by_auto
        if stored:
            cached, work = cached + elsewhere, max(1, work - round(elsewhere * (1 - STORE_LOAD_COST)))
        charged = work if stored else work - elsewhere * (1 - 1 / ask.sharers)

        wait_s, coming = endpoint.backlog_s(now), endpoint.load.work
        if (overdue_s := endpoint.overdue_s(now)) > STUCK * self.settings.ttft_target:
            wait_s += overdue_s
        for waiting in (self.line.lanes.get(name), self.mirror.waiting_elsewhere.get(name)):
            if waiting:  # of two jobs, the shorter goes first and delays the other
                wait_s += min(waiting.work, waiting.requests * work) / speed
                coming += waiting.work
        ttft_s = wait_s + work / speed

        cost = WORK_PRICE * charged
        if endpoint.spec.caches and not stored:
            own = max(1, work - elsewhere)
            cost += FILL_PRICE * own * _fill(endpoint.cache) / (ask.mean_fill or 1.0)
            cost += EVICTION_PRICE * self._evicted(endpoint, coming, charged, now)
        if endpoint.spec.role is Role.DECODE:
            cost += STALL_PRICE * endpoint.load.requests * work
        cost_s = WAIT_PRICE * wait_s + cost / speed
        if not local_by_auto:
            cost_s += REQUEST_PRICE * self.settings.ttft_target * endpoint.load.requests
        if job.waited_s(now) + ttft_s > IN_TIME * self.settings.ttft_target:
            cost_s += MISS_PRICE * self.settings.ttft_target
        return Quote(endpoint, cached, work, ttft_s, cost_s / endpoint.weight)

    def _evicted(self, endpoint: Endpoint, coming: int, fresh: float, now: float) -> float:
        """The worth, in tokens to recompute, of what `fresh` new tokens push out after the `coming` ones.

        Old tokens are worth less. Those whose loss takes their next turn past the target are worth more.
        """
        cache, gap_s = endpoint.cache, self.mirror.index.reuse_gap_s
        start = cache.tokens + coming - cache.capacity_tokens
        if (end := start + fresh) <= 0 or not gap_s:
            return 0.0
        in_time = IN_TIME * self.settings.ttft_target * endpoint.tokens_per_s
        worth, low = 0.0, max(0.0, start)
        # The oldest spans stand for the rest, which bounds the walk when prompts are small.
        for at, span in enumerate(cache.held):
            high = end if at == _MAX_VICTIMS else min(span.tokens, end)
            if low < high:
                harm = (
                    min(1.0, high / in_time) ** 3 - min(1.0, low / in_time) ** 3 if at < _MAX_VICTIMS else 0
                )
                youth = math.exp(min(0.0, span.used_at - now) / (EVICTION_GAPS * gap_s))
                worth += youth * (high - low + HARM * in_time * harm)
            low, end = max(0.0, low - high), end - high
            if end <= 0:
                return worth
        return worth + end - low

    def _local(self, ask: Ask, now: float) -> Quote | None:
        """The best decode endpoint that has most of the prompt and can compute the rest without harm."""
        target_s, tokens = self.settings.tpot_target, ask.job.prompt.tokens
        quotes = [
            self.quote(ask, each, now)
            for each in self.fleet.wholes(ask.job)
            if each.name in ask.hits and each.tpot_s < AT_EASE * target_s and each.fits(tokens)
        ]
        short = [
            quote for quote in quotes if quote.ttft_s <= STALL_TOKENS * target_s and quote.cached > quote.work
        ]
        return min(short, key=attrgetter("cost_s"), default=None)


def _fill(cache: Cache) -> float:
    """From 0 to 1. A cache of unknown size only ever approaches 1."""
    return min(1.0, cache.tokens / min(cache.capacity_tokens, cache.tokens + 1e6))


def _reason(quotes: list[Quote], pin: str | None) -> Reason:
    best = quotes[0]
    if pin is not None:
        return Reason.SESSION if best.endpoint.name == pin else Reason.SPILL
    if best.cached < max(quote.cached for quote in quotes) / 2:
        return Reason.SPILL
    return Reason.CACHE if best.cached > min(quote.cached for quote in quotes) else Reason.LOAD
